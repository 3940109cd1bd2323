"""SmolVLM and Idefics3: a Llama, and a SigLIP encoder that llama.cpp keeps in a file of its own."""

from collections.abc import Iterator

import msgspec
from gguf import GGMLQuantizationType, GGUFWriter

from .checkpoint import Checkpoint, Positive, Size
from .llama import Llama, LlamaConfig
from .weights import Weights
from .writing import Tensor, storage_for


class _Text(LlamaConfig):
    """transformers leaves out of a nested configuration whatever has its default value."""

    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    model_type: str = "llama"


class _Vision(msgspec.Struct):
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 16
    image_size: Size = 224
    patch_size: Size = 32
    layer_norm_eps: Positive = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"


class _Config(msgspec.Struct):
    text_config: _Text
    vision_config: _Vision
    scale_factor: Size = 2
    tie_word_embeddings: bool = False


class _Edge(msgspec.Struct):
    longest_edge: Size


class _Preprocessor(msgspec.Struct):
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    size: _Edge | None = None


class _Processor(msgspec.Struct):
    image_processor: _Preprocessor | None = None  # its place since transformers 5


class Idefics:
    """The projector. `text` is the model that it belongs to."""

    architecture = "clip"
    classes = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    storage = GGMLQuantizationType.F16

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config = config = checkpoint.read("config.json", _Config)
        self._vision = vision = config.vision_config
        if config.text_config.model_type != "llama":
            checkpoint.unsupported(f"its text model is a {config.text_config.model_type}")
        if vision.hidden_act != "gelu_pytorch_tanh":
            checkpoint.unsupported(f"its image encoder's activation is {vision.hidden_act}")
        side = vision.image_size // vision.patch_size
        if not side or side % config.scale_factor or vision.hidden_size % vision.num_attention_heads:
            checkpoint.fail("the sizes in vision_config of config.json do not fit each other")
        nested = checkpoint.read_optional("processor_config.json", _Processor).image_processor
        self._preprocessor = nested or checkpoint.read("preprocessor_config.json", _Preprocessor)
        config.text_config.tie_word_embeddings = config.tie_word_embeddings
        self.text = Llama(checkpoint, config.text_config)

    def describe(self, writer: GGUFWriter) -> None:
        vision, preprocessor = self._vision, self._preprocessor
        writer.add_type("mmproj")
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type("idefics3")
        writer.add_vision_projection_dim(self._config.text_config.hidden_size)
        writer.add_vision_projector_scale_factor(self._config.scale_factor)
        writer.add_vision_image_size(vision.image_size)
        writer.add_vision_patch_size(vision.patch_size)
        writer.add_vision_embedding_length(vision.hidden_size)
        writer.add_vision_feed_forward_length(vision.intermediate_size)
        writer.add_vision_block_count(vision.num_hidden_layers)
        writer.add_vision_head_count(vision.num_attention_heads)
        writer.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
        writer.add_vision_use_gelu(True)
        writer.add_vision_image_mean(preprocessor.image_mean)
        writer.add_vision_image_std(preprocessor.image_std)
        writer.add_vision_preproc_image_size((preprocessor.size or _Edge(vision.image_size)).longest_edge)

    def tensors(self, weights: Weights) -> Iterator[Tensor]:
        def renamed(source: str, target: str, shape: tuple[int, ...], kind: GGMLQuantizationType) -> Tensor:
            return Tensor(
                target, shape, weights.get(source, shape).chunks(shape[0]), storage_for(shape, kind)
            )

        vision, width, exact = self._vision, self._vision.hidden_size, GGMLQuantizationType.F32
        places = ((vision.image_size // vision.patch_size) ** 2, width)
        joined = (self._config.text_config.hidden_size, width * self._config.scale_factor**2)
        yield renamed("connector.modality_projection.proj.weight", "mm.model.fc.weight", joined, self.storage)
        yield renamed(
            "vision_model.embeddings.position_embedding.weight", "v.position_embd.weight", places, exact
        )
        for source, target, shape in self._modules():
            kind = self.storage if len(shape) == 2 else exact
            yield renamed(f"vision_model.{source}.weight", f"v.{target}.weight", shape, kind)
            yield renamed(f"vision_model.{source}.bias", f"v.{target}.bias", shape[:1], kind)

    def _modules(self) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        width, inner, patch = (
            self._vision.hidden_size,
            self._vision.intermediate_size,
            self._vision.patch_size,
        )
        yield "embeddings.patch_embedding", "patch_embd", (width, 3, patch, patch)
        for layer in range(self._vision.num_hidden_layers):
            source, target = f"encoder.layers.{layer}", f"blk.{layer}"
            yield f"{source}.layer_norm1", f"{target}.ln1", (width,)
            for part in ("q", "k", "v", "out"):
                yield f"{source}.self_attn.{part}_proj", f"{target}.attn_{part}", (width, width)
            yield f"{source}.layer_norm2", f"{target}.ln2", (width,)
            yield f"{source}.mlp.fc1", f"{target}.ffn_up", (inner, width)
            yield f"{source}.mlp.fc2", f"{target}.ffn_down", (width, inner)
        yield "post_layernorm", "post_ln", (width,)
