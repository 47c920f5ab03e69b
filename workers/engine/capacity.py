"""How much KV an engine gets, and so how long a sequence may be."""

from typing import TYPE_CHECKING

from orchestrator.errors import StartupError
from workers.model.interface import Backend, Memory

if TYPE_CHECKING:
    from orchestrator.settings import EngineSettings


def check_length(settings: "EngineSettings", max_positions: int) -> None:
    if settings.max_model_len and settings.max_model_len > max_positions:
        raise StartupError(f"--max-model-len {settings.max_model_len} is more than the model's {max_positions}")


def plan_capacity(settings: "EngineSettings", max_positions: int, backend: Backend, memory: Memory) -> tuple[int, int]:
    """Return the number of KV blocks, and the longest sequence."""
    asked_len, block_size = settings.max_model_len, backend.block_size
    longest = asked_len or max_positions
    blocks_per_sequence = -(-longest // block_size)

    num_blocks = settings.num_kv_blocks
    if num_blocks is None:
        affordable = (
            int(min(memory.default_pool * settings.memory_share, memory.free - memory.fixed)) // memory.units.blocks
        )
        least = blocks_per_sequence if asked_len else -(-2 // block_size)
        num_blocks = max(least, min(affordable, backend.limits.max_num_seqs * blocks_per_sequence))
    if memory.fixed + num_blocks * memory.units.blocks > memory.free:
        raise StartupError(
            f"too little memory: {_mib(memory.free)} is free, but {memory.fixed_purpose} "
            f"take {_mib(memory.fixed)} and {num_blocks} KV blocks take {_mib(num_blocks * memory.units.blocks)}"
        )
    pool_tokens = num_blocks * block_size
    if pool_tokens < (asked_len or 2):
        wanted = f"--max-model-len {asked_len}" if asked_len else "a prompt and one new token"
        raise StartupError(f"the KV pool ({num_blocks} blocks of {block_size} tokens) is too small for {wanted}")
    return num_blocks, min(longest, pool_tokens)


def _mib(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB"
