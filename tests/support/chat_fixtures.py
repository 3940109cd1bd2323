"""A small vocabulary, and one small chat template for each format of tool calls."""

import json
import re

from callboard.engine.chat import ChatFormatter
from callboard.protocols.replies import join_tool_calls
from callboard.protocols.requests import Chat

CONTROL = [
    "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|python_tag|>", "<|end_header_id|>", "[TOOL_CALLS]",
    "[ARGS]", "[THINK]", "[/THINK]", "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>",
    "<|tool_call_start|>", "<|tool_call_end|>", "<｜tool▁sep｜>", '<|"|>', "</arg_value>",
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
    "GLM": template("<tool_call>{{ f.name }}\n<arg_key>"),
    "GLM 4.7": template("<tool_call>{{ f.name }}<arg_key>"),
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


def written(form, name, arguments):
    """A turn of one call."""
    before, between, after = form.delimiters
    return before + name + between + spelt(form, arguments) + after + form.ending


def spelt(form, arguments):
    """Arguments in the family's own notation, written here without the help of its grammar."""

    def gemma(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{gemma(value[key])}" for key in value) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(gemma, value))}]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)

    def python(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(key)}: {python(each)}" for key, each in value.items()) + "}"
        if isinstance(value, list):
            return f"[{', '.join(map(python, value))}]"
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

    if form.name in _TAGS:
        texts = {key: each if isinstance(each, str) else json.dumps(each) for key, each in arguments.items()}
        flags = {key: json.dumps(isinstance(each, str)) for key, each in arguments.items()}
        body = "".join(_TAGS[form.name].format(key, texts[key], flags[key]) for key in arguments)
    elif form.name in ("LFM2", "Llama 4"):
        body = ", ".join(f"{key}={python(each)}" for key, each in arguments.items())
    else:
        body = gemma(arguments) if form.name == "Gemma 4" else json.dumps(arguments, ensure_ascii=False)
    return body


_DSML = '<｜DSML｜parameter name="{0}" string="{2}">{1}</｜DSML｜parameter>\n'
_TAGS = {
    "Qwen XML": "<parameter={}>\n{}\n</parameter>\n",
    "Seed-OSS": "<parameter={}>{}</parameter>\n",
    "GLM": "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n",
    "GLM 4.7": "<arg_key>{}</arg_key><arg_value>{}</arg_value>",
    "MiniMax M2": '<parameter name="{}">{}</parameter>\n',
    "DeepSeek V3.2": _DSML,
    "DeepSeek V4": _DSML,
}
NOT_JSON = [*_TAGS, "Gemma 4", "LFM2", "Llama 4"]
