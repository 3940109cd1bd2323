"""llama.cpp knows how a byte-level vocabulary splits text only by name. This finds the name."""

from .tokenizer_files import Pipeline, Step, flatten

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _CONTRACTIONS + "|" + _WORD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_CASED = (
    f"{_WORD}{_UPPER}*{_LOWER}+%s|{_WORD}{_UPPER}+{_LOWER}*%s" + r"|%s| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)
_DIGIT = r"\p{N}"

_NAMES: dict[tuple[str, ...], str] = {
    (_GPT2,): "gpt-2",
    (_DIGIT, _GPT2): "smollm",
    (_LLAMA3,): "llama-bpe",
    (_LLAMA3.replace("{1,3}", ""),): "qwen2",
    (_CASED % ("", "", _DIGIT),): "tekken",
    (_CASED % (_CONTRACTIONS + "?", _CONTRACTIONS + "?", r"\p{N}{1,3}"),): "gpt-4o",
    ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT): (
        "deepseek-coder"
    ),
}


def pretokenizer_name(pipeline: Pipeline) -> str | None:
    steps = flatten(pipeline.pre_tokenizer)
    if not any(step.type == "ByteLevel" for step in steps) or any(step.add_prefix_space for step in steps):
        return None
    name = _NAMES.get(tuple(pattern for step in steps if (pattern := _pattern(step))))
    # The same splitting, without Llama 3's shortcut for words that are in the vocabulary whole.
    return "dbrx" if name == "llama-bpe" and not pipeline.model.ignore_merges else name


def _pattern(step: Step) -> str | None:
    if step.type == "ByteLevel":
        return _GPT2 if step.use_regex else None
    if step.type == "Digits" and step.individual_digits:
        return _DIGIT
    return step.pattern.get("Regex", step.type)
