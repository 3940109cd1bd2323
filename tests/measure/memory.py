"""Each case fills the default limits in one costly way. The last does so in all ways at once."""

import asyncio
import json

from .cases import run_cases
from .crowd import BLOCK, crowd_at

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
LARGE = 15 * 2**20
LONG_ANSWER = {"max_tokens": 30_000, "ignore_eos": True}
UPGRADE = (
    b"GET /ws HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)
_HELLO = b'{"type": "hello"}\n'


def saying(text, **more):
    return {"messages": [{"role": "user", "content": text, **more}]}


def many_objects(count, number=0):
    return saying("a", extra=[{"a": [number]} for _ in range(count)])


def text_frame_head(length):
    """With a mask of zeros, the text follows as it is."""
    return b"\x81" + (bytes([0x80 | length]) if length < 126 else b"\xff" + length.to_bytes(8)) + bytes(4)


async def block(crowd):
    await crowd.post(COMPLETIONS, {"prompt": BLOCK})
    await crowd.settle()


async def long_prompts(crowd):
    await block(crowd)
    await crowd.fill(
        COMPLETIONS, lambda number: {"prompt": [f"{number} {n} " + "a" * 30_000 for n in range(8)]}
    )
    await crowd.fill(
        COMPLETIONS, lambda number: {"prompt": [f"{number} {n} " + "a" * 30_000 for n in range(3)]}
    )


async def token_ids(crowd):
    await block(crowd)
    await crowd.fill(COMPLETIONS, lambda number: {"prompt": [[257 + number % 2] * 30_000] * 8})


async def heavy_messages(crowd):
    await block(crowd)
    await crowd.fill(CHAT, lambda number: many_objects(30_000, number))


async def constraints(crowd):
    await block(crowd)
    labels = [f"label {each}" for each in range(10_000)]
    await crowd.fill(COMPLETIONS, lambda number: {"prompt": "a", "choice": [str(number), *labels]}, most=700)


async def one_choice(crowd):
    await block(crowd)
    await crowd.talk([{"prompt": "a", "choice": [f"label {each}" for each in range(2000)]}] * 2000)


async def dry_breakers(crowd):
    breakers = [f"{each:040}" for each in range(32)]
    request = {"prompt": "a", "max_tokens": 1, "dry_multiplier": 1, "dry_sequence_breakers": breakers}
    await crowd.talk([request] * 1000)


async def ignored_fields(crowd):
    await block(crowd)
    junk = {"junk": "a" * LARGE}
    for path, body in (
        (CHAT, saying("a") | junk),
        ("/v1/messages", saying("a") | junk | {"max_tokens": 1}),
        ("/v1/responses", {"input": "a", "metadata": junk}),
    ):
        await crowd.fill(path, lambda number, body=body: body, most=40)


async def wide_text(crowd):
    """One character outside the basic plane makes Python keep four bytes for each."""
    for number in range(48):
        await crowd.post(CHAT, saying("\U0001f600" + "a" * LARGE) | {"priority": -number})
        await crowd.settle(0.02)


async def long_text(crowd):
    """It is in a field that the template shows, and no check of the contents' length sees."""
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": "\x7f" * LARGE}}}
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "a"})
    for number in range(32):
        body = {"messages": messages, "priority": -number}
        await crowd.post(CHAT, json.dumps(body, ensure_ascii=False).encode())
        await asyncio.sleep(0.1)


async def bodies_at_once(crowd):
    for count, objects in ((200, 60_000), (8, 99_000), (600, 4000)):
        body = json.dumps(many_objects(objects) | {"n": 0}).encode()
        for _ in range(count):
            await crowd.post(CHAT, body)


async def unfinished_frames(crowd):
    start = b'{"type": "complete", "prompt": "' + b"a" * LARGE
    for _ in range(40):
        await crowd.send(crowd.protocol_port, _HELLO + start)
        reader, writer = await crowd.send(crowd.port, UPGRADE)
        await reader.readuntil(b"\r\n\r\n")
        writer.write(text_frame_head(len(_HELLO)) + _HELLO + text_frame_head(len(start) + 1) + start)
        await writer.drain()


async def scored_prompts(crowd):
    request = {"prompt": "a" * 6000, "echo": True, "logprobs": 100, "max_tokens": 0}
    await crowd.talk([request])
    await crowd.fill(COMPLETIONS, lambda number: request | {"stream": number % 2 == 0}, at_once=1)


async def unread_logprobs(crowd):
    request = saying("a") | {"logprobs": True, "top_logprobs": 100, "ignore_eos": True}
    await crowd.post("/v1/responses", {"input": "a", "top_logprobs": 100, "stream": True} | LONG_ANSWER)
    await crowd.fill(CHAT, lambda number: request | {"n": 16, "max_tokens": 500}, at_once=1)


async def unread_tokens(crowd):
    await crowd.fill("/tokenize", lambda number: {"content": "\x7f" * 2**20, "with_pieces": True}, at_once=16)


async def unread_streams(crowd):
    for number in range(300):
        request = {"prompt": f"{number} " + "a" * 2000, "regex": "a*", "min_tokens": 30_000, "n": 8}
        await crowd.talk([request | {"logprobs": 20}] * 8)


async def explosive_patterns(crowd):
    """It needs a real model, which writes varied text."""
    for number in range(4):
        request = {"prompt": "Once", "regex": f".*[aeiou ].{{{300 + number}}}", "n": 2, "temperature": 1.5}
        await crowd.post(COMPLETIONS, request | {"min_tokens": 1000, "max_tokens": 1000})


async def everything(crowd):
    await unread_logprobs(crowd)
    await crowd.settle()
    await constraints(crowd)
    await long_prompts(crowd)
    await bodies_at_once(crowd)
    await crowd.settle()
    await wide_text(crowd)
    await long_text(crowd)
    await unfinished_frames(crowd)


CASES = {
    case.__name__: case
    for case in (
        *(long_prompts, token_ids, heavy_messages, constraints, one_choice, dry_breakers),
        *(ignored_fields, wide_text, long_text, bodies_at_once, unfinished_frames),
        *(scored_prompts, unread_logprobs, unread_tokens, unread_streams, explosive_patterns, everything),
    )
}


async def measure(name, model):
    async with crowd_at(model) as crowd:
        await CASES[name](crowd)
        await crowd.settle()
        print(f"{name}: {crowd.rise_mib()} MiB more, with {dict(+crowd.outcomes)}", flush=True)


if __name__ == "__main__":
    run_cases(measure, CASES, __doc__)
