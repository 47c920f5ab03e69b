"""The rotary embeddings that a `config.json` asks for."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.checkpoints.config import Config, count, flag, number, refuse


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    beta_fast: float
    beta_slow: float
    truncate: bool
    attention_factor: float
    original_max_positions: int


Scaling = LinearScaling | Llama3Scaling | YarnScaling


class Rope(NamedTuple):
    theta: float
    scaling: Scaling | None
    max_positions: int
    """As in vLLM, linear scaling and YaRN lengthen the context beyond `max_position_embeddings`."""


def read_rope(config: Config) -> Rope:
    """transformers 4 wrote `rope_theta` and `rope_scaling`; 5 puts both in `rope_parameters`."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    parameters = config.get(key) or {}
    if isinstance(parameters, dict):
        parameters = parameters.get("full_attention", parameters)
    if not isinstance(parameters, dict):
        raise refuse(key, "must be an object")
    rope = {**config, **parameters}
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise refuse("partial_rotary_factor", f"{rope['partial_rotary_factor']!r} is not supported (only 1)")
    theta, positions = number(rope, "rope_theta"), count(config, "max_position_embeddings")
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind == "default":
        return Rope(theta, None, positions)
    if kind == "linear":
        factor = number(rope, "factor")
        return Rope(theta, LinearScaling(factor), max(positions, int(positions * factor)))
    original = count({**parameters, **config}, "original_max_position_embeddings", positions)
    if kind == "llama3":
        factor, low, high = (number(rope, name) for name in ("factor", "low_freq_factor", "high_freq_factor"))
        return Rope(theta, Llama3Scaling(factor, low, high, original), positions)
    if kind == "yarn":
        if theta == 1:
            raise refuse("rope_theta", "cannot be 1 with YaRN")
        yarn = _yarn(parameters, number(parameters, "factor", positions / original), original)
        return Rope(theta, yarn, max(positions, int(original * yarn.factor)))
    raise refuse(key, f"of rope_type {kind!r} is not supported (only default, linear, llama3, yarn)")


def _yarn(parameters: Config, factor: float, original: int) -> YarnScaling:
    # As in transformers, zero in one of these selects its default.
    given = {name: value for name, value in parameters.items() if value}

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    weighted = "mscale" in given and "mscale_all_dim" in given
    usual = gain(number(given, "mscale")) / gain(number(given, "mscale_all_dim")) if weighted else gain(1)
    return YarnScaling(
        factor=factor,
        beta_fast=number(given, "beta_fast", 32),
        beta_slow=number(given, "beta_slow", 1),
        truncate=flag({"truncate": True, **parameters}, "truncate"),
        attention_factor=number(parameters, "attention_factor", usual),
        original_max_positions=original,
    )
