"""A small vocabulary, and one small chat template for each format of tool calls."""

import json
import re

from callboard.engine.chat import ChatFormatter
from callboard.protocols.replies import join_tool_calls
from callboard.protocols.requests import Chat

CONTROL = [
    "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|python_tag|>", "<|end_header_id|>", "[TOOL_CALLS]",
    "[ARGS]", "[THINK]", "[/THINK]", "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>",
    "<|tool_call_start|>", "<|tool_call_end|>", "<｜tool▁sep｜>",
]  # fmt: skip
WORDS = ["<think>", "</think>", "<tool_call>", '{"', '":', ' "', '",', '"}', "name", "city", " the", "\n\n"]


class SmallVocabulary:
    """Every byte, a few words and some control tokens. `<|user|>` swallows the spaces after it."""

    def __init__(self, *, adds_space=False, adds_bos=False):
        self.pieces = [bytes([byte]) for byte in range(256)] + [word.encode() for word in WORDS + CONTROL]
        self.ids = {piece: token for token, piece in enumerate(self.pieces)}
        self.control = frozenset(self.ids[name.encode()] for name in CONTROL)
        self.end_of_generation = frozenset({self.ids[b"</s>"], self.ids[b"<|im_end|>"]})
        self.roles = {"bos": self.ids[b"<s>"], "eos": self.ids[b"</s>"]}
        self.adds = frozenset({"bos"} if adds_bos else ())
        self.adds_space = adds_space

    def tokenize(self, text, *, add_special=False, parse_special=False):
        parts = re.split(f"({'|'.join(map(re.escape, CONTROL))})", text) if parse_special else [text]
        tokens = [self.roles["bos"]] if add_special and self.adds else []
        for index, part in enumerate(parts):
            if index % 2:
                tokens.append(self.ids[part.encode()])
            elif part := part.lstrip(" \n") if index and parts[index - 1] == "<|user|>" else part:
                tokens += self.spell(" " * self.adds_space + part)
        return tokens

    def spell(self, text, *, control=False):
        """Tokens for exactly this text, as a model would write it."""
        words = "|".join(map(re.escape, WORDS + CONTROL * control)).encode()
        return [self.ids[piece] for piece in re.findall(words + b"|.", text.encode(), re.DOTALL)]

    def detokenize(self, tokens):
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")


def template(call, prompt="", note=""):
    return (
        "{# " + note + " #}{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
        "{{ m.tool_call_id }}{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n" + prompt + "{% endif %}"
    )


TEMPLATES = {
    "Hermes": template("<tool_call>{{ f | tojson }}</tool_call>", note="</think>"),
    "Qwen XML": template("<tool_call><function={{ f.name }}>", prompt="<think>\n"),
    "GLM": template("<tool_call>{{ f.name }}<arg_key>"),
    "Llama 3": template(
        '<|end_header_id|>{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    ),
    "Mistral": template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]", note="[/THINK]"),
    "Mistral list": template("[TOOL_CALLS][{{ f | tojson }}]"),
    "Gemma 4": template("<|tool_call>call:{{ f.name }}{}", note="<|channel>thought"),
    "gpt-oss": template("to=functions.{{ f.name }}<|message|>"),
    "Seed-OSS": template("<seed:tool_call><function={{ f.name }}>"),
    "DeepSeek R1": template("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}"),
    "DeepSeek V3.1": template("<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>").replace(
        "if tools", "if false"
    ),
    "DeepSeek V3.2": template('<｜DSML｜function_calls><｜DSML｜invoke name="{{ f.name }}">'),
    "DeepSeek V4": template('<｜DSML｜tool_calls><｜DSML｜invoke name="{{ f.name }}">'),
    "Kimi K2": template(
        "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}{% set _ = [].append(1) %}"
    ),
    "MiniMax M1": template("<tool_calls>{{ f | tojson }}"),
    "MiniMax M2": template('<minimax:tool_call><invoke name="{{ f.name }}">'),
    "MiniMax M3": template(
        ']<]minimax[>[<tool_call>]<]minimax[>[<invoke name="{{ f.name }}">', note="<mm:think>"
    ),
    "LFM2": template("").replace("tools\n", "List of tools: "),
    "Llama 4": template("<|header_end|>[{{ f.name }}({{ f.arguments }})]"),
    "Llama 4 JSON": template(
        '<|python_end|>{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    ),
    "Nemotron": template("<TOOLCALL>[{{ f | tojson }}]"),
    "Apriel": template("<tool_calls>[{{ f | tojson }}]"),
    "Command": template('<|START_ACTION|>[{"tool_name": "{{ f.name }}"}]'),
    "generic": None,
}

USER = {"role": "user", "content": "Hi"}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Tells the weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"enum": [1, 2, 3]}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
VOCABULARY = SmallVocabulary()


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def request(messages=(USER,), **options):
    return Chat(id="test", messages=list(messages), **options)


def prompt_for(source, messages=(USER,), vocabulary=VOCABULARY, **options):
    return ChatFormatter(vocabulary, source).format(request(messages, **options))


def parse(prompt, pieces, cut_off=False):
    """The text, the reasoning, and each call's name and arguments."""
    if prompt.new_parser is None:
        return "".join(pieces), "", []
    parser = prompt.new_parser()
    results = [*map(parser.feed, pieces), parser.finish(cut_off=cut_off)]
    calls = join_tool_calls(call for result in results for call in result.tool_calls)
    assert parser.called_tools == bool(calls)
    assert [call.index for call in calls] == list(range(len(calls)))
    assert len({call.id for call in calls if re.fullmatch(r"call_[0-9a-f]{24}", call.id)}) == len(calls)
    text, reasoning = (
        "".join(getattr(result, field) for result in results) for field in ("text", "reasoning")
    )
    return text, reasoning, [(call.name, call.arguments) for call in calls]


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
