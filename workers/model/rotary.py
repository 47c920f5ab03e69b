"""Rotary position embeddings."""

import numpy as np

from orchestrator.checkpoints.architecture import Architecture


def frequencies(architecture: Architecture) -> np.ndarray:
    """Radians per position for each pair of dimensions, rounded to float32 where transformers rounds them."""
    exponents = np.arange(0, architecture.head_dim, 2, dtype=np.float32) / np.float32(architecture.head_dim)
    plain: np.ndarray = 1 / (architecture.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    scaling = architecture.rope_scaling
    if scaling is None:
        return plain
    turns = scaling.original_max_positions * plain / (2 * np.pi)
    band = max(scaling.high_freq_factor - scaling.low_freq_factor, 1e-9)
    unscaled_share = np.clip((turns - scaling.low_freq_factor) / band, 0, 1)
    return np.asarray((1 - unscaled_share) * plain / scaling.factor + unscaled_share * plain, np.float32)


def rotations(positions: np.ndarray, per_position: np.ndarray) -> np.ndarray:
    """[tokens, head_dim]: the cosines, then the sines."""
    angles = (positions.astype(np.float32)[:, None] * per_position).astype(np.float64)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)


def pairs_apart(array: np.ndarray, head_dim: int) -> np.ndarray:
    """Reorder each head's outputs from (2i, 2i + 1) pairs to (i, i + head_dim / 2) pairs.

    Queries and keys meet only in dot products, so reordering both alike changes nothing, and kernels need one layout.
    """
    split = array.reshape(-1, head_dim // 2, 2, *array.shape[1:])
    return split.swapaxes(1, 2).reshape(array.shape)
