"""The kinds of cached state. Each has a pool of its own."""

from typing import NamedTuple


class Pools(NamedTuple):
    """A number for each pool."""

    blocks: int
    """The KV of the layers that attend to the whole sequence."""
    window_blocks: int = 0
    """The KV of the layers that have a window."""
    states: int = 0
    """Each holds what all the recurrent layers have of one sequence, at one position."""
