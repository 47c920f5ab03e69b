"""The one owner of what a sequence has cached. Nothing else changes a sequence's blocks or its `computed`."""

from collections.abc import Container

from workers.scheduling.blocks import BlockPool
from workers.scheduling.plan import Copy
from workers.scheduling.pools import Pools
from workers.scheduling.sequence import Sequence


class KvCache:
    """The state of full attention: a key and a value for each token, in blocks that sequences may share."""

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool = pool
        self._block_size = block_size

    @property
    def sizes(self) -> Pools:
        """What a back end has to allocate."""
        return Pools(self.pool.end)

    def has_room_to_overlap(self, running: int) -> bool:
        return True

    def room_for_drafts(self, wanted: int) -> int:
        """Return how many of this many draft tokens the plan may add in all. `advance` may still lack blocks."""
        return wanted

    def begin_plan(self, held: Container[Sequence], overlaps: bool, redrawable: Container[Sequence]) -> None:
        """The arguments are those of `Scheduler.plan`. Full attention keeps everything, so it can ignore them."""

    def match(self, sequence: Sequence, limit: int) -> list[int] | None:
        """Return the cached blocks of the sequence's longest prefix that has at most `limit` tokens.

        `None` means that the sequence should wait, since the next plan will find a longer one.
        """
        return self._cached_prefix(sequence, limit)

    def allocate(self, sequence: Sequence, shared: list[int]) -> bool:
        """Start a sequence over these full blocks, or return False if the pool has no room.

        Blocks for all of its tokens are taken at once, so that a long prefill never preempts anyone.
        """
        return self._start(sequence, shared)

    def fork(self, parent: Sequence, child: Sequence, copies: list[Copy], window_copies: list[Copy]) -> bool:
        """Like `allocate`, but give `child` the whole state that `parent` has at the end of this step.

        They share the full blocks. The copy of the last, partial block is added to its pool's list.
        """
        full, rest = divmod(parent.computed, self._block_size)
        if not self._start(child, parent.block_table[:full].tolist()):
            return False
        if rest:
            copies.append((parent.block_table[full], child.block_table[full]))
        child.computed = parent.computed
        return True

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Return where a chunk of a prefill should end that the token budget would let go on to `end`."""
        return end

    def advance(self, sequence: Sequence, end: int) -> bool:
        """Note that a step computes the sequence up to position `end`, or return False if the pool has no room.

        A second call in one plan adds drafts.
        """
        if end > len(sequence.block_table) * self._block_size and not self._grow(sequence, end):
            return False
        sequence.computed = end
        if end // self._block_size > sequence.published:
            self._publish(sequence)
        return True

    def roll_back(self, sequence: Sequence, length: int) -> bool:
        """Undo what was computed after the first `length` tokens. A position is computed again only after this.

        Return False if what that needs is gone, so that the sequence has to start again. This never happens to full
        attention: no token's KV depends on a later token, so the later entries are simply overwritten.
        """
        sequence.computed = min(sequence.computed, length)
        self._trim(sequence, len(sequence.tokens))
        return True

    def free(self, sequence: Sequence) -> None:
        self._trim(sequence, 0)
        sequence.computed, sequence.published, sequence.stale = 0, 0, False

    def unpublish(self, lane: str) -> None:
        self.pool.unpublish(lane)

    def _cached_prefix(self, sequence: Sequence, limit: int) -> list[int]:
        blocks: list[int] = []
        for index in range(limit // self._block_size):
            block = self.pool.find(sequence.lane, sequence.digest(index, self._block_size))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def _start(self, sequence: Sequence, shared: list[int]) -> bool:
        fresh = self._blocks_for(len(sequence.tokens)) - len(shared)
        if fresh + sum(not self.pool.holders(block) for block in shared) > self.pool.free:
            return False
        for block in shared:
            self.pool.share(block)
        sequence.block_table.extend(shared + [self.pool.allocate() for _ in range(fresh)])
        sequence.computed, sequence.published = len(shared) * self._block_size, len(shared)
        return True

    def _grow(self, sequence: Sequence, end: int) -> bool:
        fresh = self._blocks_for(end) - len(sequence.block_table)
        if fresh > self.pool.free:
            return False
        for _ in range(fresh):
            sequence.block_table.append(self.pool.allocate())
        return True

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
