"""The KV of the layers that have a window. A sequence holds only the blocks that its next tokens attend to."""

from workers.scheduling.blocks import BlockPool
from workers.scheduling.sequence import Sequence

NO_BLOCK = 0
"""A table has this for a block that the window has left behind. The pool never hands it out."""


def window_span(window: int, block_size: int) -> int:
    """The most blocks that a sequence holds while it computes one token."""
    return -(-(window - 1) // block_size) + 1


class Windows:
    """It is a `Kind` of `MixedCache`. A prefix hit needs only the blocks of the last window."""

    def __init__(self, num_blocks: int, window: int, block_size: int) -> None:
        self.pool = BlockPool(num_blocks, NO_BLOCK + 1)
        self._window, self._block_size = window, block_size

    def match(self, sequence: Sequence, count: int) -> int:
        index = count - 1
        while index >= self._first(count * self._block_size):
            if self._find(sequence, index) is None:
                count = index
            index -= 1
        return count

    def may_resume(self, sequence: Sequence, count: int) -> bool:
        """There must be room for a whole window, or the prefill would soon preempt its own sequence."""
        shared = self._found(sequence, count)
        wanted = min(
            -(-len(sequence.tokens) // self._block_size) - count + len(shared),
            window_span(self._window, self._block_size),
        )
        return wanted - sum(self.pool.holders(block) > 0 for block in shared) <= self.pool.free

    def resume(self, sequence: Sequence, count: int) -> None:
        self._share(sequence, count, self._found(sequence, count))

    def may_fork(self, parent: Sequence) -> bool:
        return self.pool.free > 0

    def fork(self, parent: Sequence, child: Sequence) -> list[tuple[int, int]]:
        full, rest = divmod(parent.computed, self._block_size)
        # The child may have to compute its last token again.
        self._share(child, full, parent.window_table[self._first(parent.computed - 1) : full].tolist())
        if not rest:
            return []
        child.window_table.append(self.pool.allocate())
        return [(parent.window_table[full], child.window_table[full])]

    def reach(self, sequence: Sequence) -> int:
        """The position up to which the free blocks let the sequence advance."""
        return (len(sequence.window_table) + self.pool.free) * self._block_size

    def advance(self, sequence: Sequence, end: int) -> None:
        while len(sequence.window_table) * self._block_size < end:
            sequence.window_table.append(self.pool.allocate())

    def publish(self, sequence: Sequence, indexes: range) -> None:
        for index in indexes:
            if (block := sequence.window_table[index]) != NO_BLOCK:
                self.pool.publish(block, sequence.lane, sequence.digest(index, self._block_size))

    def settle(self, sequence: Sequence) -> None:
        table, size = sequence.window_table, self._block_size
        index = self._first(sequence.computed) - 1
        while index >= 0 and (block := table[index]) != NO_BLOCK:
            self.pool.release((block,))
            # Most blocks are never asked for again, and would crowd out the windows in which turns have ended.
            if not any(self._first(point) <= index < point // size for point in sequence.resume_points):
                self.pool.demote(block)
            table[index] = NO_BLOCK
            index -= 1

    def may_roll_back(self, sequence: Sequence, length: int) -> bool:
        return sequence.window_table[self._first(length)] != NO_BLOCK

    def roll_back(self, sequence: Sequence, length: int) -> None:
        self._trim(sequence, -(-len(sequence.tokens) // self._block_size))

    def free(self, sequence: Sequence) -> None:
        self._trim(sequence, 0)

    def _first(self, position: int) -> int:
        """The index of the first block to hold at this position.

        The window is that of the block's first token, so that a sequence which ends leaves enough for a prefix hit.
        """
        return max(position - position % self._block_size + 1 - self._window, 0) // self._block_size

    def _find(self, sequence: Sequence, index: int) -> int | None:
        return self.pool.find(sequence.lane, sequence.digest(index, self._block_size))

    def _found(self, sequence: Sequence, count: int) -> list[int]:
        indexes = range(self._first(count * self._block_size), count)
        return [block for index in indexes if (block := self._find(sequence, index)) is not None]

    def _share(self, sequence: Sequence, count: int, blocks: list[int]) -> None:
        """Begin the sequence's table with `count` entries, of which these blocks are the last."""
        for block in blocks:
            self.pool.share(block)
        sequence.window_table.extend([NO_BLOCK] * (count - len(blocks)) + blocks)

    def _trim(self, sequence: Sequence, kept: int) -> None:
        self.pool.release([block for block in sequence.window_table[kept:] if block != NO_BLOCK])
        del sequence.window_table[kept:]
