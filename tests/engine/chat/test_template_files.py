"""What people give as a chat template is used or refused, and never wraps the prompt in something else."""

import json

import pytest

from callboard import Engine, InvalidRequestError, ModelError
from tests.support.probes import exact_engine

pytestmark = pytest.mark.anyio
TEMPLATE = '{% for m in messages %}<"{{ m.content }}">\n{% endfor %}{{ mood }}'
ASK = [{"role": "user", "content": "Hi"}]
NAMED = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": TEMPLATE}]


@pytest.mark.parametrize(
    "text",
    [
        TEMPLATE,
        json.dumps({"chat_template": TEMPLATE}, indent=2).replace("\n", "\r\n"),
        "\ufeff" + json.dumps({"bos_token": "<s>", "chat_template": NAMED}),
        json.dumps(TEMPLATE),
    ],
)
async def test_a_template_is_found_in_a_repositorys_json(tiny, text):
    async with exact_engine(tiny(), chat_template=text) as engine:
        assert (await engine.apply_template(ASK), engine.model.chat_template) == ('<"Hi">\n', TEMPLATE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "trial message"),
        ("chatml", "trial message"),
        ("Entry not found", "trial message"),
        (f"\n<!DOCTYPE html>\n<html><pre>{TEMPLATE}</pre></html>", "web page"),
        (f"```jinja\n{TEMPLATE}\n```", "code fence"),
        (json.dumps({"chat_template": TEMPLATE})[:-1] + ",}", "cannot be read"),
        (json.dumps({"chat_template": TEMPLATE})[1:-1], "cannot be read"),
        (json.dumps({"template": TEMPLATE}), "is JSON"),
        (json.dumps({"chat_template": NAMED[:1]}), "is JSON"),
    ],
)
async def test_what_is_no_template_stops_the_start(tiny, text, cause):
    with pytest.raises(ModelError, match=cause):
        await exact_engine(tiny(), chat_template=text).start()


async def test_the_engines_variables_are_defaults(tiny):
    async with exact_engine(tiny(), chat_template=TEMPLATE, chat_template_kwargs={"mood": "calm"}) as engine:
        for given, ending in (({}, "\ncalm"), ({"mood": "loud"}, "\nloud"), ({"mood": None}, ">\n")):
            assert (await engine.apply_template(ASK, chat_template_kwargs=given)).endswith(ending)
        reply = await engine.chat(ASK, max_tokens=1)
        assert reply.usage.prompt_tokens == len(await engine.tokenize('<"Hi">\ncalm'))
    with pytest.raises(InvalidRequestError, match="must not set 'messages'"):
        await exact_engine(tiny(), chat_template_kwargs={"messages": []}).start()
    with pytest.raises(ValueError, match="JSON values"):
        Engine(chat_template_kwargs={"mood": object()})
