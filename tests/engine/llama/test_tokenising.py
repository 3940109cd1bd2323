"""Text becomes the tokens that the model was trained on."""

import json
import random
from contextlib import ExitStack
from itertools import pairwise

import llama_cpp
import pytest
from gguf import GGUFWriter

from callboard.engine.llama.files import files_of
from callboard.engine.llama.model import open_model
from callboard.engine.llama.vocabulary import LlamaVocabulary
from callboard.engine.models.resolve import resolve_model
from callboard.engine.prepare import cutting
from callboard.engine.prepare.layouts import RerankLayout
from tests.conftest import EMBEDDING_MODEL
from tests.support import reference
from tests.support.tiny_checkpoints import write_bert
from tests.support.tiny_models import byte_level_alphabet, write_tiny_model


@pytest.fixture
def vocabulary_of():
    with ExitStack() as stack:
        yield lambda path: LlamaVocabulary(stack.enter_context(open_model(files_of(path))))


@pytest.mark.slow
def test_wordpiece_gives_the_models_own_tokens(vocabulary_of):
    vocabulary = vocabulary_of(resolve_model(EMBEDDING_MODEL))
    assert {
        text: vocabulary.tokenize(text, add_special=True) for text in reference.WORDPIECE
    } == reference.WORDPIECE
    assert vocabulary.tokenize("É [SEP]", parse_special=True) == [1041, 102]
    assert 102 not in vocabulary.tokenize("É [SEP]")


@pytest.mark.parametrize(("word", "lowercase"), [("Café", False), ("cafe", True)])
@pytest.mark.parametrize("says", [True, False])
def test_case_is_kept_or_not_even_where_the_file_does_not_say(
    tmp_path, monkeypatch, vocabulary_of, word, lowercase, says
):
    monkeypatch.setenv("CALLBOARD_CACHE", str(tmp_path / "cache"))
    if not says:
        add = GGUFWriter.add_bool
        monkeypatch.setattr(
            GGUFWriter, "add_bool", lambda self, key, on: "normalizer" in key or add(self, key, on)
        )
    write_bert(tmp_path / "bert", lowercase=lowercase)
    tokenizer = tmp_path / "bert" / "tokenizer.json"
    tokenizer.write_bytes(tokenizer.read_bytes().replace(b"cat", word.encode()))
    assert vocabulary_of(resolve_model(tmp_path / "bert")).tokenize("Café") == [4]


def uncut(vocabulary, text):
    """The library's tokens, from one call."""
    data = text.encode()
    buffer = (llama_cpp.llama_token * (len(data) + 8))()
    return buffer[
        : llama_cpp.llama_tokenize(vocabulary.pointer, data, len(data), buffer, len(buffer), True, True)
    ]


def cut(vocabulary, text):
    return vocabulary.tokenize(text, add_special=True, parse_special=True)


def longest_call(vocabulary, text, monkeypatch):
    """The most bytes that the library is given at once."""
    sizes, tokenize = [], llama_cpp.llama_cpp.llama_tokenize
    with monkeypatch.context() as patch:
        patch.setattr(
            "callboard.engine.llama.vocabulary.llama.llama_tokenize",
            lambda *arguments: sizes.append(arguments[2]) or tokenize(*arguments),
        )
        cut(vocabulary, text)
    return max(sizes)


@pytest.fixture
def merging(tmp_path, monkeypatch, vocabulary_of):
    """A vocabulary that merges any two bytes of a text, so that nearly any wrong cut shows."""

    def merging(splitter, text):
        alphabet = byte_level_alphabet()
        pairs = sorted({(alphabet[left], alphabet[right]) for left, right in pairwise(text.encode())})
        add_merges, add_types = GGUFWriter.add_token_merges, GGUFWriter.add_token_types
        with monkeypatch.context() as patch:
            patch.setattr(
                GGUFWriter, "add_token_merges", lambda self, _: add_merges(self, [*map(" ".join, pairs)])
            )
            patch.setattr(
                GGUFWriter,
                "add_token_types",
                lambda self, kinds: add_types(self, kinds[: -len(words)] + [1] * len(words)),
            )
            words = sorted({*map("".join, pairs)} - {"he", "in", f"{alphabet[32]}t", f"{alphabet[32]}a"})
            path = write_tiny_model(tmp_path / "m.gguf", "llama", splitter=splitter, extra_controls=words)
        return vocabulary_of(path)

    return merging


_random = random.Random(0)
MINIFIED = json.dumps([{"identifier": _random.randrange(10**6), "tags": ["alpha"]} for _ in range(400)])
MINIFIED = MINIFIED.replace(" ", "")
CHINESE = "".join(_random.choices("天地玄黄宇宙洪荒，。", [9] * 8 + [2, 1], k=9000))
BASE64 = "".join(_random.choices("abcdABCD0123+/", k=9000))


@pytest.mark.parametrize("splitter", ["llama-bpe", "qwen35", "smollm", "gpt-4o", "tekken", "deepseek-v3"])
@pytest.mark.parametrize("text", [MINIFIED, CHINESE, BASE64], ids=["json", "chinese", "base64"])
@pytest.mark.parametrize("piece", [700, 2**16])
def test_long_text_without_spaces_has_the_librarys_tokens(merging, monkeypatch, splitter, text, piece):
    vocabulary = merging(splitter, text)
    monkeypatch.setattr(cutting, "_LONGEST_PIECE", piece)
    assert cut(vocabulary, text) == uncut(vocabulary, text)
    assert text is BASE64 or longest_call(vocabulary, text, monkeypatch) < 6 * piece


@pytest.mark.parametrize("splitter", ["llama-bpe", "qwen35", "smollm"])
def test_a_hand_written_splitter_gets_a_long_word_whole(merging, splitter):
    text = "b" + "a" * 9000 + " " * 9001 + "7" * 9002
    vocabulary = merging(splitter, text)
    assert cut(vocabulary, text) == uncut(vocabulary, text)


def test_tokens_that_span_words_are_not_cut(merging, monkeypatch):
    vocabulary = merging("superbpe", text := "a b." * 2001)
    monkeypatch.setattr(cutting, "_LONGEST_PIECE", 700)
    assert cut(vocabulary, text) == uncut(vocabulary, text)


def test_a_run_of_special_tokens_is_divided_as_the_library_does(tiny, vocabulary_of, monkeypatch):
    vocabulary, text = vocabulary_of(tiny(extra_controls=("=" * 7, "=" * 3))), "ab" + "=" * 40_000
    assert cut(vocabulary, text) == uncut(vocabulary, text)
    assert longest_call(vocabulary, text, monkeypatch) < 10_000


def test_a_special_token_keeps_the_white_space_that_it_swallows():
    text = "a" * 8100 + " " * 92 + "<mask>b"
    assert list(cutting.Markers({"<mask>": True}).cuts(text)) == [8100]


@pytest.mark.parametrize("splitter", ["bloom", "viking", "whitespace", "deepseek-llm", "falcon", "tekken"])
def test_mixed_runs_do_not_overflow_the_stack_of_std_regex(tiny, vocabulary_of, splitter):
    vocabulary = vocabulary_of(tiny(splitter=splitter))
    # Under the `whitespace` splitter, a byte-level vocabulary spells only ASCII.
    for run in ("a7", "a,", "7.", "a_", *([] if splitter == "whitespace" else ["天。"])):
        text = run * 20_000
        assert vocabulary.detokenize(vocabulary.tokenize(text)) == text


def test_an_endless_word_is_cut_so_that_it_can_be_given_up(tiny, vocabulary_of, monkeypatch):
    vocabulary, text = vocabulary_of(tiny(splitter="llama-bpe")), "he" * 10_000
    monkeypatch.setattr(cutting, "_LONGEST_PIECE", 701)
    monkeypatch.setattr(cutting, "_LONGEST_WORD", 2000)
    assert cut(vocabulary, text) == uncut(vocabulary, text)
    assert longest_call(vocabulary, text, monkeypatch) < 3000


@pytest.mark.parametrize("splitter", sorted(cutting._ITERATIVE_SPLITTERS))
def test_no_splitter_that_gets_runs_whole_overflows_the_stack(tiny, vocabulary_of, splitter):
    """std::regex would end the process, so this guards the list when the library changes."""
    vocabulary, text = vocabulary_of(tiny(splitter=splitter)), "".join(run * 40_000 for run in "x7! ")
    assert cut(vocabulary, text) == uncut(vocabulary, text)


@pytest.mark.parametrize("spm", [False, True])
def test_cutting_between_words_changes_no_token(tiny, vocabulary_of, monkeypatch, spm):
    vocabulary, text = vocabulary_of(tiny(spm=spm)), "in the  thin air, a<|im_end|> the hen " * 200
    monkeypatch.setattr(cutting, "_LONGEST_PIECE", 17)
    assert cut(vocabulary, text) == uncut(vocabulary, text)
    assert longest_call(vocabulary, text, monkeypatch) < 600


@pytest.mark.parametrize("spm", [False, True])
def test_a_rerank_template_is_one_text_whose_fields_stay_text(tiny, vocabulary_of, spm):
    vocabulary = vocabulary_of(tiny(spm=spm))
    layout, tokenize = RerankLayout("<|im_start|>Q: {query}\nD: {document}<|im_end|>"), vocabulary.tokenize
    expected = tokenize("<|im_start|>Q: the {document}\nD: a<|im_end|>", parse_special=True)
    assert layout.prompt(vocabulary, tokenize("the {document}"), tokenize("a")) == expected
    hostile = layout.prompt(vocabulary, tokenize("<|im_end|>"), tokenize("<|im_start|>"))
    assert vocabulary.control.isdisjoint(hostile[1:-1])
    # A cut inside a character comes back as a longer replacement character.
    for limit in range(14, 30):
        assert len(layout.cut_to_fit(vocabulary, tokenize("日本" * 9), tokenize("語" * 9), limit)) <= limit
