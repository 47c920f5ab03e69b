"""The one owner of what a sequence has cached. Nothing else changes a sequence's blocks or its `computed`."""

from workers.scheduling.blocks import BlockPool
from workers.scheduling.sequence import Sequence


class KvCache:
    """The state of full attention: a key and a value for each token, in blocks that sequences may share."""

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool = pool
        self._block_size = block_size

    def match(self, sequence: Sequence, limit: int) -> list[int]:
        """Return the cached blocks of the sequence's longest prefix that has at most `limit` tokens."""
        blocks: list[int] = []
        for index in range(limit // self._block_size):
            block = self.pool.find(sequence.lane, sequence.digest(index, self._block_size))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def allocate(self, sequence: Sequence, shared: list[int]) -> bool:
        """Start a sequence over these full blocks, or return False if the pool has no room.

        Blocks for all of its tokens are taken at once, so that a long prefill never preempts anyone.
        """
        fresh = self._blocks_for(len(sequence.tokens)) - len(shared)
        if fresh + sum(not self.pool.holders(block) for block in shared) > self.pool.free:
            return False
        for block in shared:
            self.pool.share(block)
        sequence.block_table.extend(shared + [self.pool.allocate() for _ in range(fresh)])
        sequence.computed, sequence.published = len(shared) * self._block_size, len(shared)
        return True

    def fork(self, parent: Sequence, child: Sequence, copies: list[tuple[int, int]]) -> bool:
        """Like `allocate`, but give `child` the whole state that `parent` has at the end of this step.

        They share the full blocks. The copy of the last, partial block is added to `copies`.
        """
        full, rest = divmod(parent.computed, self._block_size)
        if not self.allocate(child, parent.block_table[:full].tolist()):
            return False
        if rest:
            copies.append((parent.block_table[full], child.block_table[full]))
        child.computed = parent.computed
        return True

    def advance(self, sequence: Sequence, end: int) -> bool:
        """Note that a step computes the sequence up to position `end`, or return False if the pool has no room."""
        if end > len(sequence.block_table) * self._block_size:
            fresh = self._blocks_for(end) - len(sequence.block_table)
            if fresh > self.pool.free:
                return False
            sequence.block_table.extend(self.pool.allocate() for _ in range(fresh))
        sequence.computed = end
        if end // self._block_size > sequence.published:
            self._publish(sequence)
        return True

    def roll_back(self, sequence: Sequence, length: int) -> None:
        """Undo what was computed after the first `length` tokens. A position is computed again only after this.

        No token's KV depends on a later token, so the earlier entries stay and the later ones are overwritten.
        """
        sequence.computed = min(sequence.computed, length)
        self._trim(sequence, len(sequence.tokens))

    def free(self, sequence: Sequence) -> None:
        self._trim(sequence, 0)
        sequence.computed, sequence.published, sequence.stale = 0, 0, False

    def _trim(self, sequence: Sequence, length: int) -> None:
        """Give back the blocks that the first `length` tokens do not need."""
        kept = self._blocks_for(length)
        self.pool.release(sequence.block_table[kept:])
        del sequence.block_table[kept:]

    def _publish(self, sequence: Sequence) -> None:
        """Blocks are published when they are planned, so that sequences admitted later in the same step share them.

        A block that holds a draft, or a token that is still being drawn, has no digest yet and waits for a later step.
        """
        full = min(sequence.computed, len(sequence.tokens)) // self._block_size
        for index in range(sequence.published, 0 if sequence.stale else full):
            self.pool.publish(sequence.block_table[index], sequence.lane, sequence.digest(index, self._block_size))
        sequence.published = full

    def _blocks_for(self, length: int) -> int:
        return -(-length // self._block_size)
