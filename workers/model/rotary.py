"""Rotary position embeddings."""

import math

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.rope import LinearScaling, Llama3Scaling, YarnScaling


class Rotary:
    def __init__(self, architecture: Architecture) -> None:
        scaling = architecture.rope_scaling
        self._frequencies = _frequencies(architecture)
        self._gain = scaling.attention_factor if isinstance(scaling, YarnScaling) else 1.0

    def rotations(self, positions: np.ndarray) -> np.ndarray:
        """[tokens, rotary_dim]: the cosines, then the sines."""
        angles = (positions.astype(np.float32)[:, None] * self._frequencies).astype(np.float64)
        return np.concatenate([self._gain * np.cos(angles), self._gain * np.sin(angles)], axis=1, dtype=np.float32)


def _frequencies(architecture: Architecture) -> np.ndarray:
    """Radians per position for each pair of dimensions, rounded to float32 where transformers rounds them."""
    exponents = np.arange(0, architecture.rotary_dim, 2, dtype=np.float32) / np.float32(architecture.rotary_dim)
    plain: np.ndarray = 1 / (architecture.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    # Every kind of scaling blends each frequency with that frequency divided by the factor.
    match scaling := architecture.rope_scaling:
        case None:
            return plain
        case LinearScaling():
            unscaled_share = np.zeros_like(plain)
        case Llama3Scaling():
            turns = scaling.original_max_positions * plain / (2 * np.pi)
            band = max(scaling.high_freq_factor - scaling.low_freq_factor, 1e-9)
            unscaled_share = np.clip((turns - scaling.low_freq_factor) / band, 0, 1)
        case YarnScaling():
            unscaled_share = 1 - _yarn_ramp(scaling, architecture.rotary_dim, architecture.rope_theta)
    return np.asarray((1 - unscaled_share) * plain / scaling.factor + unscaled_share * plain, np.float32)


def _yarn_ramp(scaling: YarnScaling, rotary_dim: int, theta: float) -> np.ndarray:
    """It rises from 0 to 1 between the pairs that turn `beta_fast` and `beta_slow` times over the original context."""
    first, last = (
        rotary_dim / 2 * math.log(scaling.original_max_positions / (2 * math.pi * turns), theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    return np.clip((np.arange(rotary_dim // 2, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
