"""Text becomes the tokens that the model was trained on."""

from contextlib import ExitStack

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


@pytest.fixture
def vocabulary_of():
    with ExitStack() as stack:
        yield lambda path: LlamaVocabulary(
            stack.enter_context(open_model(files_of(path), 0, lambda *_: None))
        )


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


@pytest.mark.parametrize("spm", [False, True])
def test_cutting_between_words_changes_no_token(tiny, vocabulary_of, monkeypatch, spm):
    vocabulary, text = vocabulary_of(tiny(spm=spm)), "in the  thin air, a<|im_end|> the hen " * 20
    whole = vocabulary.tokenize(text, add_special=True, parse_special=True)
    monkeypatch.setattr(cutting, "_LONGEST_PIECE", 17)
    assert len(list(cutting.cuts_between_words(text))) > 20
    assert vocabulary.tokenize(text, add_special=True, parse_special=True) == whole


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
