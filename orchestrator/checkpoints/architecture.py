"""The shape of a model, read from a Hugging Face `config.json`."""

import itertools
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.config import Config, count, flag, number, only, refuse
from orchestrator.checkpoints.delta_net import DeltaNet
from orchestrator.checkpoints.families import FAMILIES, text_config
from orchestrator.checkpoints.files import exists, read_json
from orchestrator.checkpoints.layers import LayerSpec
from orchestrator.checkpoints.mlps import Mixture, Router
from orchestrator.checkpoints.rope import Scaling, read_rope
from orchestrator.checkpoints.weight_specs import Matmul, Module, Norm, Shapes, WeightSpec
from orchestrator.errors import InvalidCheckpoint

EMBEDDING = "model.embed_tokens.weight"
OUTPUT_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Architecture:
    model_type: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    rms_norm_eps: float
    max_positions: int
    tied_embeddings: bool
    rope_theta: float
    rope_scaling: Scaling | None
    eos_token_ids: tuple[int, ...]
    norm_offset: float = 0.0
    """Norms multiply by their weight plus this."""
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    """What a layer's two results are multiplied by, before they are added to the hidden state."""
    logits_scaling: float = 1.0
    """What logits are divided by."""
    config: Config = field(default_factory=dict, compare=False, repr=False)
    """What all this was read from, as `text_config` gives it."""

    @classmethod
    def from_folder(cls, folder: Path | str) -> Self:
        architecture = cls.from_config(read_json(Path(folder, "config.json")))
        generation = Path(folder, "generation_config.json")
        if not exists(generation):
            return architecture
        ends = architecture.eos_token_ids + _end_tokens(read_json(generation), generation.name, architecture.vocab_size)
        return replace(architecture, eos_token_ids=tuple(dict.fromkeys(ends)))

    @classmethod
    def from_config(cls, given: Config) -> Self:
        config = text_config(given)
        family = FAMILIES[config["model_type"]]
        _check_options(config)
        vocab, rope = count(config, "vocab_size"), read_rope(config)
        return cls(
            model_type=config["model_type"],
            vocab_size=vocab,
            hidden_size=count(config, "hidden_size"),
            layers=tuple(family.layers(config)),
            rms_norm_eps=number(config, "rms_norm_eps"),
            max_positions=rope.max_positions,
            tied_embeddings=flag(config, "tie_word_embeddings"),
            rope_theta=rope.theta,
            rope_scaling=rope.scaling,
            eos_token_ids=_end_tokens(config, "config.json", vocab),
            config=config,
            **(family.options(config) if hasattr(family, "options") else {}),
        )

    @cached_property
    def attentions(self) -> frozenset[Attention]:
        """The distinct specs of attention among the layers."""
        return frozenset(layer.attention for layer in self.layers if isinstance(layer.attention, Attention))

    @cached_property
    def rotary_dim(self) -> int:
        """All layers read one table of rotations, so they must rotate equally many dimensions."""
        (size,) = {attention.rotary_dim for attention in self.attentions} or {0}
        return size

    @cached_property
    def window(self) -> int | None:
        """The layers that have a window share one pool, so it has one size."""
        (size,) = {attention.window for attention in self.attentions} - {None} or {None}
        return size

    @cached_property
    def router(self) -> Router | None:
        """The router of every layer that has experts, if any has."""
        routers = {layer.mlp.router for layer in self.layers if isinstance(layer.mlp, Mixture)}
        assert len(routers) < 2
        return routers.pop() if routers else None

    @property
    def expert_shape(self) -> tuple[int, int, int] | None:
        """The number of layers, the router's `top_k` and its number of experts, if the model has one."""
        return (len(self.layers), self.router.top_k, self.router.num_experts) if self.router else None

    @cached_property
    def layer_weights(self) -> tuple[dict[str, WeightSpec], ...]:
        """The weights of each layer, by their roles in the decoder."""
        targets = itertools.count()
        return tuple(
            {
                role: replace(spec, lora_target=next(targets)) if isinstance(spec, Matmul) else spec
                for role, spec in layer.weights(f"model.layers.{index}", self._norm).items()
            }
            for index, layer in enumerate(self.layers)
        )

    @cached_property
    def lora_targets(self) -> tuple[Matmul, ...]:
        """The matmuls that an adapter may change: those of the layers, and then the output head."""
        inner = [spec for layer in self.layer_weights for spec in layer.values() if isinstance(spec, Matmul)]
        head = Module(OUTPUT_HEAD.removesuffix(".weight"), self.vocab_size)
        return (*inner, Matmul((head,), self.hidden_size, False, "logits", lora_target=len(inner)))

    @property
    def head(self) -> Matmul:
        return self.lora_targets[-1]

    @property
    def embedding(self) -> Matmul:
        """It differs from the head only in its name, so that with tied embeddings one staged matrix is both."""
        return replace(self.head, modules=(Module(EMBEDDING.removesuffix(".weight"), self.vocab_size),))

    @property
    def final_norm(self) -> Norm:
        return replace(self._norm, scale=1 / self.logits_scaling)

    @property
    def embedding_scale(self) -> float:
        """What `embed` multiplies by. Kernels keep the hidden state divided by `residual_multiplier`.

        Layers then add their results unscaled. Only norms read the hidden state, and their epsilon is scaled to match.
        """
        return self.embedding_multiplier / self.residual_multiplier

    @property
    def _norm(self) -> Norm:
        epsilon = self.rms_norm_eps / self.residual_multiplier**2
        return Norm("model.norm.weight", (self.hidden_size,), epsilon, self.norm_offset)

    def weights(self) -> list[WeightSpec]:
        """Return every weight that a checkpoint has, in the order in which the store keeps them."""
        inner = [spec for layer in self.layer_weights for spec in layer.values()]
        return [self.embedding, *inner, self.final_norm, *([] if self.tied_embeddings else [self.head])]

    def tensor_shapes(self) -> Shapes:
        """Return every tensor's shape, in the same order. A linear weight is (outputs, inputs)."""
        return {name: shape for spec in self.weights() for name, shape in spec.shapes.items()}

    @cached_property
    def float32_tensors(self) -> frozenset[str]:
        """The tensors that are stored as float32, whatever their type in a checkpoint. Checksums depend on this.

        Publishers and trainers of mixtures and hybrids each keep other routers and vectors in float32. Widening all of
        them gives equal values one checksum.
        """
        if not any(isinstance(layer.mlp, Mixture) or isinstance(layer.attention, DeltaNet) for layer in self.layers):
            return frozenset()
        small = (spec for spec in self.weights() if not isinstance(spec, Matmul) or spec.keeps_type)
        return frozenset(name for spec in small for name in spec.shapes)


def _check_options(config: Config) -> None:
    if config.get("quantization_config"):
        raise refuse("quantization_config", "is set, and quantised models are not supported")
    only(config, "hidden_act", "silu", "swish")
    only(config, "is_causal", True)
    if config.get("per_layer_config"):
        raise refuse("per_layer_config", "is not supported")
    # A model with another head, such as a reward model, has the same model_type, so the class name is checked. Only its
    # end is compared, because FSDP adds a prefix.
    classes = config.get("architectures")
    ends = ("ForCausalLM", getattr(FAMILIES[config["model_type"]], "MULTIMODAL_CLASS", "ForCausalLM"))
    if isinstance(classes, list) and classes and not any(str(name).endswith(ends) for name in classes):
        raise refuse("architectures", f"{classes} is not supported (only causal language models)")


def _end_tokens(config: Config, file: str, vocab_size: int) -> tuple[int, ...]:
    given = config.get("eos_token_id")
    tokens = [] if given is None else given if isinstance(given, list) else [given]
    if any(type(token) is not int for token in tokens):
        raise InvalidCheckpoint(f"{file}: eos_token_id must be a token id or a list of them, not {given!r}")
    # An id outside the vocabulary is never sampled, and some configs use -1 for "none".
    return tuple(dict.fromkeys(token for token in tokens if 0 <= token < vocab_size))
