"""What an engine reports about itself."""

from typing import NamedTuple


class EngineStats(NamedTuple):
    running: int = 0
    waiting: int = 0
    peak_running: int = 0
    preemptions: int = 0
    kv_blocks_used: int = 0
    """Blocks that a running sequence holds. Cached free blocks are left out."""
    kv_blocks_total: int = 0
    prompt_tokens: int = 0
    """Prompt tokens of every sequence admitted so far, each counted at its first admission."""
    prefix_hit_tokens: int = 0
    """How many of `prompt_tokens` were shared and not computed."""
    generated_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    """How many of `draft_tokens` were the token that was drawn, and so saved a step."""
    starved: bool = False
    """A sequence waits for lack of KV blocks."""
    kv_wait_ms: float = 0.0
    """How long steps have taken since the last swap, until every sample that it interrupted drew again."""
