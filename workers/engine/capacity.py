"""How an engine's memory is divided among its pools, and so how long a sequence may be."""

from typing import TYPE_CHECKING

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.errors import StartupError
from workers.model.interface import Backend, Memory
from workers.scheduling.pools import Pools
from workers.scheduling.states import LEAST_STATES
from workers.scheduling.windows import window_span

if TYPE_CHECKING:
    from orchestrator.settings import EngineSettings

_STATE_SHARE = 0.6
"""Recurrent states take this much of the memory, or more if the KV leaves more."""
_CACHED_PER_SEQUENCE = 8
"""There are at most this many states or windows for each sequence that may run. Most serve the prefix cache."""
_MOST_EMPTY_BLOCKS = 1 << 18
"""Without full attention a block holds no KV, but its digest still takes some of the host's memory."""
_NAMES = ("KV blocks", "KV blocks for the window", "recurrent states")


def check_length(settings: "EngineSettings", max_positions: int) -> None:
    if settings.max_model_len and settings.max_model_len > max_positions:
        raise StartupError(f"--max-model-len {settings.max_model_len} is more than the model's {max_positions}")


def plan_capacity(
    settings: "EngineSettings", model: Architecture, backend: Backend, memory: Memory
) -> tuple[Pools, int]:
    """Return the size of each pool, and the longest sequence.

    --num-kv-blocks sizes the pool of full attention, or the window's if the model has no other KV.
    """
    asked_len, block_size, units = settings.max_model_len, backend.block_size, memory.units
    longest, (slots, chunk) = asked_len or model.max_positions, backend.limits
    per_sequence = -(-longest // block_size)
    span = min(window_span(model.window, block_size), per_sequence) if model.window else 0
    least = per_sequence if asked_len else -(-2 // block_size)
    available = memory.free - memory.fixed
    budget = int(min(memory.default_pool * settings.memory_share, available))

    most_states = _CACHED_PER_SEQUENCE * slots
    for_states = min(int(budget * _STATE_SHARE), most_states * units.states)
    for_kv = budget - max(for_states, LEAST_STATES * units.states)

    def count(affordable: int, least: int) -> int:
        return settings.num_kv_blocks or max(least, min(affordable, slots * per_sequence))

    empty_blocks = max(per_sequence, min(slots * per_sequence, _MOST_EMPTY_BLOCKS))
    if units.blocks:
        window_blocks = _CACHED_PER_SEQUENCE * slots * span + -(-chunk // block_size) if span else 0
        if span and not settings.num_kv_blocks:
            evenly = for_kv // (units.blocks + units.window_blocks)
            left_over = (for_kv - least * units.blocks) // units.window_blocks
            window_blocks = max(min(least, span), min(window_blocks, evenly, left_over))
        blocks = count((for_kv - window_blocks * units.window_blocks) // units.blocks, least)
        window_blocks = min(window_blocks, blocks)
    elif span:
        window_blocks = count(for_kv // units.window_blocks, min(least, span))
        blocks = max(empty_blocks, window_blocks)
    else:
        blocks, window_blocks = settings.num_kv_blocks or empty_blocks, 0

    kv_bytes = blocks * units.blocks + window_blocks * units.window_blocks
    for_states = min(max(for_states, budget - kv_bytes), available - kv_bytes)
    states = max(LEAST_STATES, min(for_states // units.states, most_states)) if units.states else 0
    pools = Pools(blocks, window_blocks, states)
    _check_memory(pools, memory)

    limiting = blocks if window_blocks >= span else window_blocks
    if limiting * block_size < (asked_len or 2):
        wanted = f"--max-model-len {asked_len}" if asked_len else "a prompt and one new token"
        raise StartupError(f"the KV pool ({limiting} blocks of {block_size} tokens) is too small for {wanted}")
    return pools, min(longest, limiting * block_size)


def _check_memory(pools: Pools, memory: Memory) -> None:
    parts = [part for part in zip(pools, memory.units, _NAMES, strict=True) if part[1]]
    if memory.fixed + sum(count * unit for count, unit, _ in parts) > memory.free:
        taken = " and ".join(f"{count} {name} take {_mib(count * unit)}" for count, unit, name in parts)
        raise StartupError(
            f"too little memory: {_mib(memory.free)} is free, but {memory.fixed_purpose} "
            f"take {_mib(memory.fixed)} and {taken}"
        )


def _mib(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB"
