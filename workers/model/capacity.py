"""How much KV an engine gets, and so how long a sequence may be."""

import math
from typing import NamedTuple

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.errors import StartupError
from orchestrator.settings import EngineSettings

_KV_ITEM_BYTES = 4


class Capacity(NamedTuple):
    num_blocks: int
    max_model_len: int


def plan_capacity(
    settings: EngineSettings, architecture: Architecture, *, weight_item_bytes: int, available: int, kv_share: float
) -> Capacity:
    """By default the pool takes `kv_share` of what is left by two versions: the one served and one being staged."""
    asked_len, block_size = settings.max_model_len, settings.block_size
    if asked_len and asked_len > architecture.max_positions:
        raise StartupError(f"--max-model-len {asked_len} is more than the model's {architecture.max_positions}")
    longest = asked_len or architecture.max_positions
    blocks_per_sequence = -(-longest // block_size)
    weight_bytes = weight_item_bytes * sum(math.prod(shape) for shape in architecture.tensor_shapes().values())
    token_bytes = 2 * architecture.num_layers * architecture.num_kv_heads * architecture.head_dim * _KV_ITEM_BYTES
    block_bytes = block_size * token_bytes

    num_blocks = settings.num_kv_blocks
    if num_blocks is None:
        affordable = int((available - 2 * weight_bytes) * kv_share) // block_bytes
        least = blocks_per_sequence if asked_len else -(-2 // block_size)
        num_blocks = max(least, min(affordable, settings.max_num_seqs * blocks_per_sequence))
    if 2 * weight_bytes + num_blocks * block_bytes > available:
        raise StartupError(
            f"too little memory: {_mib(available)} is free, but two copies of the weights (one to serve, one to stage) "
            f"take {_mib(2 * weight_bytes)} and {num_blocks} KV blocks take {_mib(num_blocks * block_bytes)}"
        )
    pool_tokens = num_blocks * block_size
    if pool_tokens < (asked_len or 2):
        wanted = f"--max-model-len {asked_len}" if asked_len else "a prompt and one new token"
        raise StartupError(f"the KV pool ({num_blocks} blocks of {block_size} tokens) is too small for {wanted}")
    return Capacity(num_blocks, min(longest, pool_tokens))


def _mib(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB"
