"""The rotary embeddings that a `config.json` asks for."""

import math
from dataclasses import dataclass
from functools import partial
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


def rope_parameters(config: Config) -> Config:
    """Return the parameters in one form. transformers 4 wrote `rope_scaling`, and some of them beside it."""
    key = _key(config)
    parameters = config.get(key) or {}
    if not isinstance(parameters, dict):
        raise refuse(key, "must be an object")
    if by_layer_type := [value for value in parameters.values() if isinstance(value, dict)]:
        parameters = parameters.get("full_attention", by_layer_type[0])
        if "sliding_attention" in (config.get("layer_types") or ()) and any(one != parameters for one in by_layer_type):
            raise refuse(key, "differs between layer types, which is not supported")
    beside = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    return {**beside, "rope_type": parameters.get("type", "default"), **parameters}


def _key(config: Config) -> str:
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def read_rope(config: Config) -> Rope:
    parameters = rope_parameters(config)
    rope, kind = {**config, **parameters}, parameters["rope_type"]
    theta, positions = number(rope, "rope_theta"), count(config, "max_position_embeddings")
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
    raise refuse(_key(config), f"of rope_type {kind!r} is not supported (only default, linear, llama3, yarn)")


def _yarn(parameters: Config, factor: float, original: int) -> YarnScaling:
    # As in transformers, zero in one of these selects its default.
    given = {name: value for name, value in parameters.items() if value}
    gain = partial(yarn_gain, factor)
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
