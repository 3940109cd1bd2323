"""Where to cut a long text so that the library's tokenizer stays quick and does not crash.

| Cut | Why | Changes tokens |
|---|---|---|
| Before a special token | Splitting at many takes the library quadratic time | No |
| Between words | A call cannot be interrupted, and takes memory for its whole text | No |
| Inside a run | std::regex overflows the stack on a long match | It can |
"""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from string import whitespace

_WINDOW = 1024
_LONGEST_MARKER = 64
_SEGMENT = 8 * _WINDOW
_NAME = rf"[^<>\[\]\s]{{1,{_LONGEST_MARKER}}}"
_BRACKETED = re.compile(rf"<{_NAME}>|\[{_NAME}\]")

_LONGEST_PIECE = 64 * _WINDOW
_LONGEST_WORD = 1024 * _WINDOW
_WORD_END = re.compile(r'(?<=[^\W\d_]) (?=[^\W\d_])|(?<=[^\W_])[",，。、\n]')
_WORD_ENDS_TRIED = 8
# More characters than any token has.
_CONTEXT = 256

# Any ASCII character other than a letter or a space.
_PHRASE_END = re.compile(r"[\0-\x1f!-@\[-`{-\x7f]")
_SEPARATOR = re.compile("[.,!?，。、]")
# Python's own classes may follow a newer Unicode than the library's, to which a new letter is punctuation.
_LETTER = re.compile("[A-Za-z\u0410-\u044f\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5\uac00-\ud7a3]")
_DIGIT = re.compile("[0-9]")
# No match holds two of these kinds of character, save as its first. A few splitters draw fewer lines.
_KINDS = (_SEPARATOR, _LETTER, _DIGIT)
_FEWER_KINDS: Mapping[str | None, tuple[re.Pattern[str], ...]] = {
    **dict.fromkeys(("bloom", "poro-chat", "gpt3-finnish", "viking"), (_SEPARATOR, _LETTER)),
    "whitespace": (),
}

# The values of `tokenizer.ggml.pre` whose patterns all have a hand-written splitter (`unicode_regex_split_custom` in
# llama.cpp), or match three digits at most. A name that is missing here is cut in runs, which is always safe.
_ITERATIVE_SPLITTERS = frozenset(
    {
        *("gpt-2", "phi-2", "jina-es", "jina-de", "jina-v1-en", "jina-v2-es", "jina-v2-de", "jina-v2-code"),
        *("gigachat", "a.x-4.0", "mellum", "modern-bert", "roberta-bpe", "exaone4", "mpt", "olmo", "jais"),
        *("trillion", "granite-docling"),
        *("starcoder", "refact", "command-r", "smollm", "codeshell", "exaone", "minerva-7b", "mellum2"),
        *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano", "lfm2"),
        *("dbrx", "smaug-bpe", "chatglm-bpe", "glm4", "glm5", "k2-horizon", "kimi-k2"),
        *("qwen2", "deepseek-r1-qwen", "kormo", "f2llmv2", "domyn-edge", "megrez", "stablelm2", "hunyuan"),
        *("solar-open", "grok-2", "laguna", "qwen35"),
        *("gemma4", "granite-embed-multi-311m", "mmbert", "sarvam-moe", "domyn-small"),
    }
)


class Markers:
    """Special tokens. Splitting at them takes the library quadratic time, and a cut before one changes no token."""

    def __init__(self, swallows_space: Mapping[str, bool]) -> None:
        """`swallows_space` says for each marker whether it takes the white space before it."""
        self._swallows_space = swallows_space
        # There can be thousands in brackets, too many to try one by one.
        others = [marker for marker in swallows_space if marker and not _BRACKETED.fullmatch(marker)]
        others.sort(key=len, reverse=True)
        self._patterns = [_BRACKETED, *([re.compile("|".join(map(re.escape, others)))] if others else [])]

    def cuts(self, text: str) -> Iterator[int]:
        origin = previous = 0
        for start in range(_SEGMENT, len(text) if self._swallows_space else 0, _SEGMENT):
            # A run of markers, such as a vocabulary's tokens for indentation, is divided from its beginning.
            if match := self._find(text, origin, start):
                before = text[previous : match.start()]
                yield previous + len(before.rstrip(whitespace) if self._swallows_space[match[0]] else before)
                origin = previous = match.start()
            else:
                origin = start + _SEGMENT - _LONGEST_MARKER

    def _find(self, text: str, origin: int, start: int) -> re.Match[str] | None:
        """A marker in the segment at `start`. The search begins at `origin`, which is inside no marker."""
        end = start + _SEGMENT
        for pattern in self._patterns:
            for match in pattern.finditer(text, origin, end + _LONGEST_MARKER):
                if start <= match.start() < end and match[0] in self._swallows_space:
                    return match
        return None


def cuts_between_words(text: str, keeps_tokens: Callable[[str, int], bool]) -> Iterator[int]:
    """Places where work on a very long text can be given up.

    Some vocabularies have tokens that span words, and some put a space before each text. So each cut is first
    tried on the text around it: `keeps_tokens` says whether a text has the same tokens when cut at an index.
    """
    previous = 0
    for start in range(_LONGEST_PIECE, len(text), _LONGEST_PIECE):
        word_ends = _WORD_END.finditer(text, start, start + _LONGEST_PIECE)
        trials = [(end.start() - _CONTEXT, end.start()) for end in islice(word_ends, _WORD_ENDS_TRIED)]
        if start - previous >= _LONGEST_WORD:
            trials += [(start - _CONTEXT, cut) for cut in range(start, min(start + _CONTEXT, len(text)))]
        for first, cut in trials:
            if keeps_tokens(text[max(0, first) : cut + _CONTEXT], cut - max(0, first)):
                yield (previous := cut)
                break


def cuts_in_runs(text: str, splitter: str | None) -> Iterator[int]:
    """For a BPE vocabulary. std::regex recurses for each character of a match, until the stack ends."""
    if splitter in _ITERATIVE_SPLITTERS:
        return
    in_run = False
    for end in range(_WINDOW, len(text), _WINDOW):
        window = text[end - _WINDOW : end]
        was_in_run, in_run = in_run, _may_be_one_match(window, splitter)
        if was_in_run and in_run:
            yield end - _WINDOW + _best_cut(window)


def _may_be_one_match(window: str, splitter: str | None) -> bool:
    """A match can be text without a space, or white space alone, or (for EXAONE) a whole phrase."""
    if sum(bool(kind.search(window)) for kind in _FEWER_KINDS.get(splitter, _KINDS)) > 1:
        return False
    return " " not in window or window.isspace() or not _PHRASE_END.search(window)


def _best_cut(window: str) -> int:
    """After a line or before a word if possible, and never inside a special token."""
    if line := window.rfind("\n") + 1:
        return line
    if (word := window.rstrip().rfind(" ")) > 0:
        return word
    bracket = max(window.rfind(mark, -_LONGEST_MARKER) for mark in "<[")
    return bracket if bracket > 0 else _WINDOW
