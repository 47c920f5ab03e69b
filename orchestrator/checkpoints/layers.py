"""A layer's spec, and what several families read from a config to make theirs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.config import Config, count, flag, refuse
from orchestrator.checkpoints.delta_net import DeltaNet
from orchestrator.checkpoints.mlps import Mixture, Mlp
from orchestrator.checkpoints.weight_specs import Norm, WeightSpec


@dataclass(frozen=True)
class LayerSpec:
    attention: Attention | DeltaNet
    mlp: Mlp | Mixture

    def weights(self, name: str, norm: Norm) -> dict[str, WeightSpec]:
        """Return the layer's weights by their roles in the decoder. Stored checksums depend on this order."""
        return {
            "attention_norm": norm.named(f"{name}.input_layernorm"),
            "mlp_norm": norm.named(f"{name}.post_attention_layernorm"),
            **self.attention.weights(name, norm),
            **self.mlp.weights(name, norm),
        }


def layer_indexes(config: Config) -> range:
    return range(count(config, "num_hidden_layers"))


def marked_layers(
    config: Config, key: str, kinds: tuple[str, str], unlisted: Callable[[int], bool] = lambda _: False
) -> list[bool]:
    """Return whether each layer is of the second of two kinds. `unlisted` decides if the config does not list them."""
    indexes, listed = layer_indexes(config), config.get(key)
    if listed is None:
        return list(map(unlisted, indexes))
    for kind in listed if isinstance(listed, list) else ():
        if kind not in kinds:
            raise refuse(key, f"{kind!r} is not supported (only {' and '.join(dict.fromkeys(kinds))})")
    if not isinstance(listed, list) or len(listed) != len(indexes):
        raise refuse(key, f"must have an entry for each of the {len(indexes)} layers")
    return [kind != kinds[0] for kind in listed]


def same_attention(config: Config, attention: Attention, mlps: Sequence[Mlp | Mixture]) -> list[LayerSpec]:
    """For a family in which transformers gives every layer the same attention, and never reads `layer_types`."""
    kind = "sliding_attention" if attention.window else "full_attention"
    marked_layers(config, "layer_types", (kind, kind))
    return [LayerSpec(attention, mlp) for mlp in mlps]


def uniform_layers(config: Config, attention: Attention, mlp: Mlp | Mixture) -> list[LayerSpec]:
    return same_attention(config, attention, [mlp] * len(layer_indexes(config)))


def asked_window(config: Config) -> int | None:
    """The size of the window, in a family where `use_sliding_window` turns it on."""
    is_on = flag(config, "use_sliding_window") and config.get("sliding_window") is not None
    return count(config, "sliding_window") if is_on else None


def with_windows(
    config: Config, layers: list[LayerSpec], window: int | None, unlisted: Callable[[int], bool]
) -> list[LayerSpec]:
    """Give the window to the layers that `layer_types` names, or else to those for which `unlisted` is true."""
    kinds = ("full_attention", "sliding_attention")
    marks = marked_layers(config, "layer_types", kinds, lambda index: window is not None and unlisted(index))
    if window is None and any(marks):
        raise refuse("layer_types", "has 'sliding_attention', but sliding_window or use_sliding_window is not set")
    return [
        replace(layer, attention=replace(layer.attention, window=window))
        if marked and isinstance(layer.attention, Attention)
        else layer
        for layer, marked in zip(layers, marks, strict=True)
    ]
