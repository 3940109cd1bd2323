"""BERT and XLM-RoBERTa embedders and rerankers, from transformers' terms to llama.cpp's.

A reranker tells the document from the query by a second token type, and llama.cpp has only the first. So a
reranker's vocabulary is written twice, and the second copy's embeddings include the difference between the
types. Adding `DOCUMENT_OFFSET_KEY`'s value to the document's ids, and to its closing separator's, gives the
model's true scores. Without that the file still works as any other reranker's does.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, PoolingType

from ...vocabulary import DOCUMENT_OFFSET_KEY
from .checkpoint import Checkpoint, Positive, Size
from .tokenizer import add_unigram_tokenizer, add_wordpiece_tokenizer
from .tokenizer_files import Pipeline
from .weights import Floats, StoredTensor, Weights
from .writing import Tensor, storage_for

_RERANKERS = ("BertForSequenceClassification", "XLMRobertaForSequenceClassification")
LAYER_MODULES = {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
_POOLING = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


class _Config(msgspec.Struct):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: Positive = 1e-12
    model_type: str = "bert"
    pad_token_id: int | None = 1
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    architectures: list[str] | None = None
    id2label: dict[str, str] | None = None
    num_labels: int = 2


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _SentenceConfig(msgspec.Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False


class Bert:
    architecture = "bert"
    classes = (
        "BertModel",
        "BertForMaskedLM",
        "BertForPreTraining",
        "XLMRobertaModel",
        "XLMRobertaForMaskedLM",
        *_RERANKERS,
    )
    storage = GGMLQuantizationType.F16

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._config = config = checkpoint.read("config.json", _Config)
        self._reranks = any(name in _RERANKERS for name in config.architectures or ())
        self._is_roberta = config.model_type == "xlm-roberta"
        self._pipeline = checkpoint.read("tokenizer.json", Pipeline)
        self._is_unigram = isinstance(self._pipeline.model.vocab, list)
        self._copies = 2 if self._reranks and config.type_vocab_size > 1 and not self._is_unigram else 1
        # RoBERTa counts its positions from after the padding token's id.
        self._first_position = (config.pad_token_id or 0) + 1 if self._is_roberta else 0
        self._sentence = checkpoint.read_optional("sentence_bert_config.json", _SentenceConfig)
        # A sentence model is often trained on shorter texts than its position table allows.
        positions = config.max_position_embeddings - self._first_position
        self._length = min(self._sentence.max_seq_length or positions, positions)
        self._check()

    def _check(self) -> None:
        config, checkpoint = self._config, self._checkpoint
        labels = len(config.id2label) if config.id2label else config.num_labels
        if self._reranks and labels != 1:
            checkpoint.unsupported(f"it is a classifier with {labels} labels, and a reranker has one")
        if config.hidden_act not in ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"):
            checkpoint.unsupported(f"its activation is {config.hidden_act}")
        if config.position_embedding_type != "absolute":
            checkpoint.unsupported(f"its position embeddings are {config.position_embedding_type}")
        if not 0 <= self._first_position < config.max_position_embeddings:
            checkpoint.fail("pad_token_id in config.json leaves no positions")
        if config.hidden_size % config.num_attention_heads:
            checkpoint.fail("hidden_size in config.json is not a multiple of num_attention_heads")

    def describe(self, writer: GGUFWriter) -> None:
        config = self._config
        writer.add_context_length(self._length)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_layer_norm_eps(config.layer_norm_eps)
        writer.add_causal_attention(False)
        writer.add_token_type_count(config.type_vocab_size)
        writer.add_pooling_type(PoolingType.RANK if self._reranks else self._pooling())
        size = config.vocab_size * self._copies
        add_tokenizer = add_unigram_tokenizer if self._is_unigram else add_wordpiece_tokenizer
        add_tokenizer(writer, self._checkpoint, self._pipeline, size, self._sentence.do_lower_case)
        if self._copies == 2:
            writer.add_uint32(DOCUMENT_OFFSET_KEY, config.vocab_size)

    def _pooling(self) -> PoolingType:
        pooling = PoolingType.MEAN  # what sentence-transformers gives a plain BERT
        for module in self._checkpoint.read_optional("modules.json", list[_Module]):
            kind = module.type.rpartition(".")[2]
            if kind == "Pooling":
                pooling = self._read_pooling(f"{module.path}/config.json")
            elif kind not in ("Transformer", "Normalize"):
                self._checkpoint.unsupported(f"modules.json lists a {kind} layer")
        return pooling

    def _read_pooling(self, file: str) -> PoolingType:
        settings = self._checkpoint.read(file, dict[str, Any])
        flags = [key for key, value in settings.items() if key.startswith("pooling_mode_") and value]
        mode = str(settings.get("pooling_mode") or "+".join(flags).replace("pooling_mode_", ""))
        if mode not in _POOLING:
            self._checkpoint.unsupported(f"its pooling is {mode or 'not given'}")
        return _POOLING[mode]

    def tensors(self, weights: Weights) -> Iterator[Tensor]:
        yield from self._tables(weights)
        for source, target, shape in self._modules():
            for part, size in (("weight", shape), ("bias", shape[:1])):
                chunks = weights.get(f"{source}.{part}", size).chunks(size[0])
                yield Tensor(f"{target}.{part}", size, chunks, storage_for(size, self.storage))

    def _tables(self, weights: Weights) -> Iterator[Tensor]:
        config, width = self._config, self._config.hidden_size
        words = weights.get("embeddings.word_embeddings.weight", (config.vocab_size, width))
        places = weights.get("embeddings.position_embeddings.weight", (config.max_position_embeddings, width))
        types = weights.get("embeddings.token_type_embeddings.weight", (config.type_vocab_size, width))
        shape = (config.vocab_size * self._copies, width)
        yield Tensor("token_embd.weight", shape, self._words(words, types), self.storage)
        used = np.concatenate(list(places.chunks(self._first_position + self._length)))[
            self._first_position :
        ]
        yield Tensor("position_embd.weight", (self._length, width), iter([used]))
        yield Tensor("token_types.weight", types.shape, types.chunks(config.type_vocab_size))

    def _words(self, words: StoredTensor, types: StoredTensor) -> Iterator[Floats]:
        yield from words.chunks(words.shape[0])
        if self._copies == 2:
            query, document = next(types.chunks(2, group=2))
            yield from (rows + (document - query) for rows in words.chunks(words.shape[0]))

    def _modules(self) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        width, inner = self._config.hidden_size, self._config.intermediate_size
        yield "embeddings.LayerNorm", "token_embd_norm", (width,)
        oblong = {"ffn_up": (inner, width), "ffn_down": (width, inner)}
        for layer in range(self._config.num_hidden_layers):
            for source, target in LAYER_MODULES.items():
                shape = (width,) if target.endswith("_norm") else oblong.get(target, (width, width))
                yield f"encoder.layer.{layer}.{source}", f"blk.{layer}.{target}", shape
        if self._reranks:
            # The classifier was trained on the pooler's output, so the pooler stays.
            names = (
                ("classifier.dense", "classifier.out_proj")
                if self._is_roberta
                else ("pooler.dense", "classifier")
            )
            yield names[0], "cls", (width, width)
            yield names[1], "cls.output", (1, width)
