"""Writing a model's vocabulary, special tokens and chat template into a GGUF."""

import base64

import msgspec
from gguf import GGUFWriter, TokenType

from .checkpoint import Checkpoint
from .pretokenizers import pretokenizer_name
from .tokenizer_files import AddedToken, Pipeline, Settings, TokenName, flatten, read_pieces, read_settings

_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_LARGEST_VOCABULARY = 1 << 22


class _Vocabulary:
    """One token for each row of the embedding table, which is often padded beyond the tokenizer."""

    def __init__(self, checkpoint: Checkpoint, size: int) -> None:
        if size > _LARGEST_VOCABULARY:
            checkpoint.fail(f"vocab_size in config.json is {size}, which is more than any tokenizer has")
        self._checkpoint = checkpoint
        self.texts = [f"[UNUSED{index}]" for index in range(size)]
        self.kinds: list[int] = [TokenType.UNUSED] * size
        self.ids: dict[str, int] = {}

    def put(self, index: int, text: str, kind: int) -> None:
        if not 0 <= index < len(self.texts):
            self._checkpoint.fail(f"the tokenizer has token {index}, and vocab_size is {len(self.texts)}")
        self.texts[index], self.kinds[index], self.ids[text] = text, kind, index

    def put_pipeline(self, pipeline: Pipeline) -> None:
        if not isinstance(pipeline.model.vocab, dict):
            self._checkpoint.unsupported(f"its tokenizer is of the {pipeline.model.type or 'Unigram'} kind")
        for text, index in pipeline.model.vocab.items():
            self.put(index, text, TokenType.NORMAL)
        for token in pipeline.added_tokens:
            self.put_added(token.id, token)

    def put_added(self, index: int, token: AddedToken) -> None:
        if index < len(self.texts):  # a padding token is sometimes added without a row of its own
            self.put(index, token.content, TokenType.CONTROL if token.special else TokenType.USER_DEFINED)

    def find(self, name: TokenName) -> int | None:
        return None if name is None else self.ids.get(name if isinstance(name, str) else name.content)

    def write(self, writer: GGUFWriter) -> None:
        # llama.cpp aborts the process on a repeated token, and cuts a token's text at a NUL.
        seen: set[str] = set()
        for index in reversed(range(len(self.texts))):
            if self.texts[index] in seen or "\0" in self.texts[index]:
                self.texts[index], self.kinds[index] = f"[UNUSABLE{index}]", TokenType.UNUSED
            seen.add(self.texts[index])
        writer.add_token_list(self.texts)
        writer.add_token_types(self.kinds)


def add_decoder_tokenizer(
    writer: GGUFWriter, checkpoint: Checkpoint, size: int, bos: int | None, endings: list[int]
) -> None:
    """`bos` and `endings` are the ids that the model's own configuration names."""
    settings = read_settings(checkpoint)
    vocabulary = _Vocabulary(checkpoint, size)
    if checkpoint.find("tokenizer.json") or not checkpoint.find("tokenizer.model"):
        adds_bos, adds_eos = _add_pipeline(writer, checkpoint, vocabulary, settings)
    else:
        _add_sentencepiece_model(writer, checkpoint, vocabulary, settings)
        adds_bos, adds_eos = True, False
    _add_special_ids(writer, vocabulary, settings, bos, endings)
    writer.add_add_bos_token(adds_bos if settings.add_bos_token is None else settings.add_bos_token)
    writer.add_add_eos_token(adds_eos if settings.add_eos_token is None else settings.add_eos_token)
    vocabulary.write(writer)
    _add_chat_template(writer, checkpoint, settings)


def _add_pipeline(
    writer: GGUFWriter, checkpoint: Checkpoint, vocabulary: _Vocabulary, settings: Settings
) -> tuple[bool, bool]:
    """Returns whether the pipeline puts a special token before a text, and after it."""
    pipeline = checkpoint.read("tokenizer.json", Pipeline)
    vocabulary.put_pipeline(pipeline)
    for index, token in settings.added_tokens_decoder.items():
        vocabulary.put_added(index, token)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in pipeline.model.merges]
    if not merges:
        checkpoint.unsupported("its tokenizer has no BPE merges")
    if pipeline.model.byte_fallback and _BYTE_TOKENS[0] in vocabulary.ids:
        _add_scored(writer, checkpoint, vocabulary, _scores(vocabulary, merges), _prefixes_space(pipeline))
    else:
        _add_byte_level(writer, checkpoint, pipeline, merges)
    for step in flatten(pipeline.post_processor):
        if step.single:
            return "SpecialToken" in step.single[0], "SpecialToken" in step.single[-1]
    return False, False


def _add_byte_level(
    writer: GGUFWriter, checkpoint: Checkpoint, pipeline: Pipeline, merges: list[str]
) -> None:
    name = pretokenizer_name(pipeline)
    normalizers = {step.type for step in flatten(pipeline.normalizer)}
    if name is None or normalizers - {"NFC"}:
        checkpoint.unsupported("its tokenizer prepares text in a way that the converter does not know")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges(merges)
    writer.add_bool("tokenizer.ggml.normalizer.nfc", "NFC" in normalizers)


def _scores(vocabulary: _Vocabulary, merges: list[str]) -> list[float]:
    """SentencePiece joins the pair whose result scores highest, so an earlier merge means a higher score."""
    ranks = {merge.replace(" ", "", 1): rank for rank, merge in reversed(list(enumerate(merges)))}
    return [-float(ranks.get(text, len(merges))) for text in vocabulary.texts]


def _prefixes_space(pipeline: Pipeline) -> bool:
    for step in flatten(pipeline.pre_tokenizer):
        if step.type == "Metaspace":
            return step.prepend_scheme != "never" if step.prepend_scheme else step.add_prefix_space
    return any(step.type == "Prepend" for step in flatten(pipeline.normalizer))


def _add_sentencepiece_model(
    writer: GGUFWriter, checkpoint: Checkpoint, vocabulary: _Vocabulary, settings: Settings
) -> None:
    scores = [-1e9] * len(vocabulary.texts)
    for index, piece in enumerate(read_pieces(checkpoint)):
        vocabulary.put(index, piece.text, piece.kind)
        scores[index] = piece.score
    for text, index in checkpoint.read_optional("added_tokens.json", dict[str, int]).items():
        vocabulary.put_added(index, AddedToken(text))
    for index, token in settings.added_tokens_decoder.items():
        vocabulary.put_added(index, token)
    _add_scored(writer, checkpoint, vocabulary, scores, settings.add_prefix_space is not False)


def _add_scored(
    writer: GGUFWriter, checkpoint: Checkpoint, vocabulary: _Vocabulary, scores: list[float], space: bool
) -> None:
    for text in _BYTE_TOKENS:
        # llama.cpp throws, through the C interface, at the first byte that has no token.
        if text not in vocabulary.ids:
            checkpoint.unsupported(f"its SentencePiece vocabulary lacks the byte token {text}")
        vocabulary.kinds[vocabulary.ids[text]] = TokenType.BYTE
    writer.add_tokenizer_model("llama")
    writer.add_token_scores(scores)
    writer.add_add_space_prefix(space)


def _add_special_ids(
    writer: GGUFWriter, vocabulary: _Vocabulary, settings: Settings, bos: int | None, endings: list[int]
) -> None:
    def valid(*ids: int | None) -> list[int]:
        return [i for i in dict.fromkeys(ids) if i is not None and 0 <= i < len(vocabulary.texts)]

    # GGUF has room for three endings. llama.cpp finds further well-known ones by their text.
    ends = valid(vocabulary.find(settings.eos_token), *endings)
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, index in zip(adders, ends, strict=False):
        add(index)
    for add, ids in (
        (writer.add_bos_token_id, valid(vocabulary.find(settings.bos_token), bos)),
        (writer.add_unk_token_id, valid(vocabulary.find(settings.unk_token))),
        (writer.add_pad_token_id, valid(vocabulary.find(settings.pad_token))),
    ):
        if ids:
            add(ids[0])


def _add_chat_template(writer: GGUFWriter, checkpoint: Checkpoint, settings: Settings) -> None:
    template = settings.chat_template
    if template is None:  # a processor keeps it in a file of its own
        template = checkpoint.read_optional("chat_template.json", Settings).chat_template
    if checkpoint.find("chat_template.jinja"):
        template = checkpoint.read_text("chat_template.jinja")
    if isinstance(template, list):
        writer.add_chat_template([{"name": entry.name, "template": entry.template} for entry in template])
    elif template:
        writer.add_chat_template(template)


def add_wordpiece_tokenizer(
    writer: GGUFWriter, checkpoint: Checkpoint, pipeline: Pipeline, size: int, lowercase: bool
) -> None:
    normalizer = next((step for step in flatten(pipeline.normalizer) if step.type == "BertNormalizer"), None)
    if pipeline.model.type not in ("WordPiece", None) or pipeline.model.merges or normalizer is None:
        checkpoint.unsupported("its tokenizer is neither BERT's WordPiece nor Unigram")
    vocabulary = _Vocabulary(checkpoint, size)
    vocabulary.put_pipeline(pipeline)
    _add_encoder_ids(writer, checkpoint, vocabulary, ("[CLS]", "[SEP]", "[UNK]", "[PAD]"), separators=1)
    # WordPiece marks the pieces that continue a word; llama.cpp marks those that start one.
    for index, text in enumerate(vocabulary.texts):
        if vocabulary.kinds[index] == TokenType.NORMAL:
            vocabulary.texts[index] = text[2:] if text.startswith("##") and text != "##" else f"\u2581{text}"
    vocabulary.write(writer)
    writer.add_tokenizer_model("bert")
    strip_accents = normalizer.lowercase if normalizer.strip_accents is None else normalizer.strip_accents
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase or normalizer.lowercase)
    writer.add_bool("tokenizer.ggml.normalizer.strip_accents", strip_accents)


def add_unigram_tokenizer(
    writer: GGUFWriter, checkpoint: Checkpoint, pipeline: Pipeline, size: int, lowercase: bool
) -> None:
    """SentencePiece's Unigram, as XLM-RoBERTa and the multilingual models that descend from it have it."""
    normalizers, splitters = flatten(pipeline.normalizer), flatten(pipeline.pre_tokenizer)
    merging = [step for step in normalizers if step.type == "Replace" and step.pattern == {"Regex": " {2,}"}]
    others = {step.type for step in (*normalizers, *splitters) if step not in merging}
    if lowercase or pipeline.model.byte_fallback or others - {"Precompiled", "WhitespaceSplit", "Metaspace"}:
        checkpoint.unsupported("its tokenizer prepares text in a way that the converter does not know")
    try:
        pieces = msgspec.convert(pipeline.model.vocab, list[tuple[str, float]])
        table = b"".join(base64.b64decode(step.precompiled_charsmap or "") for step in normalizers)
    except (msgspec.ValidationError, ValueError) as error:
        checkpoint.fail(f"tokenizer.json is not valid: {error}")
    vocabulary = _Vocabulary(checkpoint, size)
    for index, (text, _) in enumerate(pieces):
        vocabulary.put(index, text, TokenType.NORMAL)
    for token in pipeline.added_tokens:
        vocabulary.put_added(token.id, token)
    _add_encoder_ids(writer, checkpoint, vocabulary, ("<s>", "</s>", "<unk>", "<pad>"), separators=2)
    vocabulary.write(writer)
    writer.add_tokenizer_model("t5")
    writer.add_token_scores([score for _, score in pieces] + [-1e9] * (size - len(pieces)))
    writer.add_add_space_prefix(_prefixes_space(pipeline))
    writer.add_remove_extra_whitespaces(bool(merging) or "WhitespaceSplit" in others)
    if table:
        writer.add_precompiled_charsmap(table)


def _add_encoder_ids(
    writer: GGUFWriter,
    checkpoint: Checkpoint,
    vocabulary: _Vocabulary,
    usual: tuple[str, ...],
    separators: int,
) -> None:
    """`usual` are the names of the first token, the separator, the unknown token and the padding."""
    settings = read_settings(checkpoint)
    for add, name in (
        (writer.add_bos_token_id, settings.cls_token or usual[0]),
        (writer.add_eos_token_id, settings.sep_token or usual[1]),
        (writer.add_sep_token_id, settings.sep_token or usual[1]),
        (writer.add_unk_token_id, settings.unk_token or usual[2]),
        (writer.add_pad_token_id, settings.pad_token or usual[3]),
    ):
        index = vocabulary.find(name)
        if index is None:
            checkpoint.fail(f"its vocabulary lacks the token {name}")
        vocabulary.kinds[index] = TokenType.CONTROL
        add(index)
    # Between a reranker's query and its document, llama.cpp puts EOS and then SEP if it is told to.
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(separators == 2)
