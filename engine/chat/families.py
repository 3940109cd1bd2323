"""The native formats of tool calls, each written from its family's real template. The first that fits is used."""

import re
from dataclasses import replace

from .formats import GPT_OSS, HERMES_DELIMITERS, JSON, RAW_QUOTE, CallFormat, Notation, Tags

_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR = (
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
_DSML = "｜DSML｜"
_MINIMAX = "]<]minimax[>["
_PYTHON_CONSTANTS = ("True", "False", "None")
_KEYWORDS = Notation(
    braces=("", ""),
    around_key=("", "="),
    bare_key="[A-Za-z_][A-Za-z0-9_-]*",
    constants=(_PYTHON_CONSTANTS,),
    inner=Notation(constants=(_PYTHON_CONSTANTS,)),
    before_json="**",
)
_GEMMA_WORD = r"[^\x00-\x20\x22\x27,:<()\[\]{}]+"
_GEMMA = Notation(
    comma=",",
    around_key=("", ":"),
    bare_key=f"{_GEMMA_WORD}( {_GEMMA_WORD})*",
    around_text=(RAW_QUOTE, RAW_QUOTE),
    not_in_text=(RAW_QUOTE,),
    # Its template writes a null as Python does.
    constants=(*JSON.constants, ("true", "false", "None")),
    sorts_keys=True,
)


def _tagged(
    tags: Tags, closers: tuple[str, ...], before_value: str, after_value: str, key_quote: str = ""
) -> Notation:
    """Strings stand bare between the tags, and any other value is JSON. `closers` are those of the call."""
    element = "<" + tags.value_end.strip("</>")
    around = ("", f"{tags.padding}{tags.value_end}{after_value}")
    return Notation(
        braces=("", ""),
        comma="",
        around_key=(tags.key_start + key_quote, key_quote + before_value),
        bare_key=r"[^\x00-\x20\x22\x27<=>]+( [^\x00-\x20\x22\x27<=>]+)*",
        around_text=around,
        # The parser takes each of these for a sign that a value has lost its closing tag.
        not_in_text=(tags.key_start, tags.value_end, f"{element}=", f"{element} name=", *closers),
        around_other=around,
        inner=JSON,
    )


def _json_list(
    name: str, opener: str, closer: str, keys: tuple[str, str] = ("name", "arguments")
) -> CallFormat:
    return CallFormat(
        name,
        signature=rf'{re.escape(opener)}\s*\[\s*\{{[^{{}}]*"{keys[0]}": "probe"',
        delimiters=(f'{opener}[{{"{keys[0]}": "', f'", "{keys[1]}": ', "}"),
        separator=", ",
        ending=f"]{closer}",
        first_only=f"{opener}[",
        openers=(opener,),
        closers=(closer,) if closer else (),
    )


def _invocations(name: str, opener: str, closer: str, start: str, end: str, tags: Tags | None) -> CallFormat:
    """A section that holds an `<invoke name="f">` element for each call."""
    return CallFormat(
        name,
        signature=rf'{re.escape(opener)}\s*{re.escape(start)}"probe"',
        delimiters=(f'{opener}\n{start}"', '">\n', end if tags else f"\n{end}"),
        notation=_tagged(tags, (end, closer), ">", "\n", key_quote='"') if tags else JSON,
        ending=f"\n{closer}",
        first_only=f"{opener}\n",
        openers=(opener,),
        fallback_openers=(start,),
        closers=(end, closer),
        name_start=start,
        name_ends=(">",),
        tags=tags,
    )


def _dsml(name: str, section: str) -> CallFormat:
    tags = Tags(f"<{_DSML}parameter name=", ">", "", f"</{_DSML}parameter>")
    invoke = f"<{_DSML}invoke name=", f"</{_DSML}invoke>"
    form = _invocations(name, f"<{_DSML}{section}>", f"</{_DSML}{section}>", *invoke, tags)
    notation = _tagged(tags, form.closers, " string=", "\n", key_quote='"')
    after = notation.around_other[1]
    return replace(
        form, notation=replace(notation, around_text=('"true">', after), around_other=('"false">', after))
    )


def _python(name: str, signature: str, opener: str, closer: str, *, bare: bool = False) -> CallFormat:
    start, end = ("[", "]") if bare else (f"{opener}[", f"]{closer}")
    return CallFormat(
        name,
        signature=signature,
        delimiters=(start, "(", ")"),
        notation=_KEYWORDS,
        separator=", ",
        ending=end,
        first_only=start,
        openers=(opener,),
        closers=(closer,),
        bare=bare,
        python=True,
    )


_QWEN_TAGS = Tags("<parameter=", ">", "", "</parameter>", padding="\n")
_SEED_TAGS = replace(_QWEN_TAGS, padding="")
_GLM_TAGS = Tags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_QWEN_XML = CallFormat(
    "Qwen XML",
    signature=r"<tool_call>\s*<function=probe>",
    delimiters=("<tool_call>\n<function=", ">\n", "</function>\n</tool_call>"),
    # Some of the family's templates write a constant as Python does, and some as JSON.
    notation=replace(
        _tagged(_QWEN_TAGS, ("</function>", "</tool_call>"), ">\n", "\n"),
        constants=(*JSON.constants, _PYTHON_CONSTANTS),
    ),
    openers=("<tool_call>",),
    fallback_openers=("<function=",),
    closers=("</function>", "</tool_call>"),
    name_start="<function=",
    name_ends=(">",),
    tags=_QWEN_TAGS,
)
_GLM = CallFormat(
    "GLM",
    signature=r"<tool_call>probe\s+<arg_key>",
    delimiters=("<tool_call>", "\n", "</tool_call>"),
    notation=_tagged(_GLM_TAGS, ("</tool_call>",), "</arg_key>\n<arg_value>", "\n"),
    openers=("<tool_call>",),
    closers=("</tool_call>",),
    name_start="",
    tags=_GLM_TAGS,
)
_DEEPSEEK = CallFormat(
    "DeepSeek V3.1",
    signature=f"{_CALL_BEGIN}probe{_SEPARATOR}",
    delimiters=(_CALLS_BEGIN + _CALL_BEGIN, _SEPARATOR, _CALL_END),
    separator="",
    ending=_CALLS_END,
    first_only=_CALLS_BEGIN,
    openers=(_CALLS_BEGIN,),
    fallback_openers=(_CALL_BEGIN,),
    closers=(_CALL_END, _CALLS_END),
    name_start=_CALL_BEGIN,
    arguments_start=_SEPARATOR,
    needs_listing=True,
)
_LLAMA_4 = _python(
    "Llama 4", r"<\|header_end\|>\s*\[probe\(", "<|python_start|>", "<|python_end|>", bare=True
)

CALL_FORMATS = (
    GPT_OSS,
    CallFormat(
        "Hermes",
        signature=r'<tool_call>\s*\{"name": ?"probe"',
        delimiters=HERMES_DELIMITERS,
        openers=("<tool_call>",),
        closers=("</tool_call>",),
    ),
    _QWEN_XML,
    replace(
        _QWEN_XML,
        name="Seed-OSS",
        signature=r"<seed:tool_call>\s*<function=probe>",
        delimiters=("<seed:tool_call>\n<function=", ">\n", "</function>\n</seed:tool_call>"),
        notation=replace(
            _tagged(_SEED_TAGS, ("</function>", "</seed:tool_call>"), ">", "\n"),
            constants=_QWEN_XML.notation.constants,
        ),
        openers=("<seed:tool_call>",),
        closers=("</function>", "</seed:tool_call>"),
        tags=_SEED_TAGS,
    ),
    _GLM,
    replace(
        _GLM,
        name="GLM 4.7",
        signature="<tool_call>probe<arg_key>",
        delimiters=("<tool_call>", "", "</tool_call>"),
        notation=_tagged(_GLM_TAGS, ("</tool_call>",), "</arg_key><arg_value>", ""),
        separator="",
    ),
    CallFormat(
        "Llama 3",
        signature=r'<\|end_header_id\|>\s*\{"name": "probe", "parameters"',
        delimiters=('{"name": "', '", "parameters": ', "}"),
        separator=None,
        openers=("<|python_tag|>",),
        bare=True,
    ),
    CallFormat(
        "Mistral",
        signature=r"\[TOOL_CALLS\]probe\[",
        delimiters=("[TOOL_CALLS]", "[ARGS]", ""),
        separator="",
        openers=("[TOOL_CALLS]",),
        name_start="",
        name_ends=("[CALL_ID]",),
        arguments_start="[ARGS]",
        short_ids=True,
    ),
    CallFormat(
        "Gemma 4",
        signature=r"<\|tool_call>call:probe\{",
        delimiters=("<|tool_call>call:", "", "<tool_call|>"),
        notation=_GEMMA,
        separator="",
        openers=("<|tool_call>",),
        closers=("<tool_call|>",),
        name_start="call:",
        other_markers=(RAW_QUOTE,),
    ),
    replace(_json_list("Mistral list", "[TOOL_CALLS]", ""), short_ids=True),
    _DEEPSEEK,
    replace(
        _DEEPSEEK,
        name="DeepSeek R1",
        signature=f"{_CALL_BEGIN}function{_SEPARATOR}probe",
        delimiters=(f"{_CALLS_BEGIN}{_CALL_BEGIN}function{_SEPARATOR}", "\n```json\n", f"\n```{_CALL_END}"),
        separator="\n",
        name_start=f"{_CALL_BEGIN}function{_SEPARATOR}",
        arguments_start="",
        needs_listing=False,
    ),
    _dsml("DeepSeek V3.2", "function_calls"),
    _dsml("DeepSeek V4", "tool_calls"),
    CallFormat(
        "Kimi K2",
        signature=r"<\|tool_calls_section_begin\|>\s*<\|tool_call_begin\|>",
        delimiters=(
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.",
            ":0<|tool_call_argument_begin|>",
            "<|tool_call_end|>",
        ),
        separator="",
        ending="<|tool_calls_section_end|>",
        first_only="<|tool_calls_section_begin|>",
        openers=("<|tool_calls_section_begin|>",),
        fallback_openers=("<|tool_call_begin|>",),
        closers=("<|tool_call_end|>", "<|tool_calls_section_end|>"),
        name_start="<|tool_call_begin|>",
        arguments_start="<|tool_call_argument_begin|>",
        numbered_ids=True,
    ),
    CallFormat(
        "MiniMax M1",
        signature=r'<tool_calls>\s*\{"name": "probe"',
        delimiters=('<tool_calls>\n{"name": "', '", "arguments": ', "}"),
        ending="\n</tool_calls>",
        first_only="<tool_calls>\n",
        openers=("<tool_calls>",),
        closers=("</tool_calls>",),
    ),
    _invocations(
        "MiniMax M2",
        "<minimax:tool_call>",
        "</minimax:tool_call>",
        "<invoke name=",
        "</invoke>",
        Tags("<parameter name=", ">", "", "</parameter>"),
    ),
    replace(
        _invocations(
            "MiniMax M3",
            f"{_MINIMAX}<tool_call>",
            f"{_MINIMAX}</tool_call>",
            f"{_MINIMAX}<invoke name=",
            f"{_MINIMAX}</invoke>",
            None,
        ),
        tag_prefix=_MINIMAX,
    ),
    # The early templates list the tools, but leave it to the caller to write a call into a message.
    _python(
        "LFM2",
        r"<\|tool_call_start\|>\[probe\(|List of tools: (<\|tool_list_start\|>)?\[\{",
        "<|tool_call_start|>",
        "<|tool_call_end|>",
    ),
    _LLAMA_4,
    # Meta's own template asks for JSON, and the models answer in either style.
    replace(
        _LLAMA_4,
        name="Llama 4 JSON",
        signature=r'(<\|header_end\|>|<\|python_end\|>)\s*\{"name": "probe", "parameters"',
        delimiters=('{"name": "', '", "parameters": ', "}"),
        notation=JSON,
        separator=None,
        ending="",
        first_only="",
    ),
    _json_list("Nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    _json_list("Apriel", "<tool_calls>", "</tool_calls>"),
    _json_list("Command", "<|START_ACTION|>", "<|END_ACTION|>", ("tool_name", "parameters")),
)
