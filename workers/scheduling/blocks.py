"""Who holds each block of a pool, and which blocks can be found again by their content. A state counts as a block."""

from collections import OrderedDict, defaultdict
from collections.abc import Reversible


class BlockPool:
    """A block is held (by one sequence or more), cached (free, but its content can be found) or blank."""

    def __init__(self, total: int, first: int = 0) -> None:
        """The blocks are numbered from `first`."""
        self.total, self.end = total, first + total
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # The first is evicted first.
        self._blank: list[int] = []
        self._untouched = first  # Blocks from here up were never handed out, so their memory costs nothing yet.
        self._by_digest: defaultdict[str, dict[bytes, int]] = defaultdict(dict)
        self._lane_of: dict[int, str] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.total - len(self._holders)

    def holders(self, block: int) -> int:
        return self._holders.get(block, 0)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._untouched < self.end:
            block = self._untouched
            self._untouched += 1
        else:
            block, _ = self._cached.popitem(last=False)
            del self._by_digest[self._lane_of.pop(block)][self._digest_of.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        """Add a holder to a held or cached block."""
        if block in self._holders:
            self._holders[block] += 1
        else:
            del self._cached[block]
            self._holders[block] = 1

    def release(self, blocks: Reversible[int]) -> None:
        # A cached prefix is useless without its start, so the blocks are released, and later evicted, from the end.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._digest_of:
                self._cached[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, lane: str, digest: bytes) -> None:
        """`lane` names the weights that computed the block. Only that lane can find it."""
        if (twin := self._by_digest[lane].get(digest)) is not None:
            if twin not in self._cached:
                return
            self.withdraw(twin)  # It would be evicted first, and cut off the blocks that follow this one.
        self._by_digest[lane][digest] = block
        self._lane_of[block], self._digest_of[block] = lane, digest

    def is_published(self, block: int) -> bool:
        return block in self._digest_of

    def withdraw(self, block: int) -> None:
        """The block can no longer be found."""
        if block in self._digest_of:
            del self._by_digest[self._lane_of.pop(block)][self._digest_of.pop(block)]
        if block in self._cached:
            del self._cached[block]
            self._blank.append(block)

    def demote(self, block: int) -> None:
        """If the block is cached, it is the next to be evicted."""
        if block in self._cached:
            self._cached.move_to_end(block, last=False)

    def find(self, lane: str, digest: bytes) -> int | None:
        return self._by_digest[lane].get(digest)

    def unpublish(self, lane: str) -> None:
        blocks = self._by_digest.pop(lane, {}).values()
        if len(blocks) == len(self._digest_of):  # Clearing all is much quicker, and no step runs meanwhile.
            self._blank.extend(self._cached)
            for index in (self._cached, self._lane_of, self._digest_of):
                index.clear()
            return
        for block in blocks:
            del self._lane_of[block], self._digest_of[block]
            if block in self._cached:
                del self._cached[block]
                self._blank.append(block)
