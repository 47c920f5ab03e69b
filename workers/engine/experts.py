"""The routed experts of the tokens whose KV is cached, so that a prefix hit or a fork has them too."""

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.protocol.experts import pack_rows
from workers.model.batch import Batch

EXPERTS_SALT = b"\xfe"
"""This begins the salt of a sequence that asks for routed experts, so it shares only blocks whose rows were kept.

No text is encoded with this first byte, so no request has such a salt.
"""


class ExpertCache:
    """A packed row for each place in a KV block, on the host.

    It is written as the KV pool is: by every pass that has run, in their order, and through the batch's own block
    tables. So it holds whatever the scheduler has done since the pass was planned, and also if the step is thrown away.
    """

    def __init__(self, model: Architecture, num_blocks: int, block_size: int) -> None:
        self._router, self._num_blocks, self._block_size = model.router, num_blocks, block_size
        self._blocks: np.ndarray | None = None

    def store(self, batch: Batch, experts: np.ndarray) -> np.ndarray:
        """Keep the experts of a batch's rows, and return them packed."""
        assert self._router
        rows = pack_rows(experts, self._router.num_experts)
        if self._blocks is None:  # The system maps this memory only as it is written.
            self._blocks = np.zeros((self._num_blocks, self._block_size, *rows.shape[1:]), np.uint8)
        indexes, offsets = np.divmod(batch.positions, self._block_size)
        self._blocks[batch.block_tables[batch.table_starts + indexes], offsets] = rows
        return rows

    def copy(self, copies: tuple[tuple[int, int], ...]) -> None:
        if self._blocks is not None:
            for source, target in copies:
                self._blocks[target] = self._blocks[source]

    def read(self, batch: Batch, row: int, start: int) -> np.ndarray:
        """Return the packed rows of a sequence, from position `start` up to and including that of the batch's `row`."""
        assert self._blocks is not None
        indexes, offsets = np.divmod(np.arange(start, batch.positions[row] + 1), self._block_size)
        rows: np.ndarray = self._blocks[batch.block_tables[batch.table_starts[row] + indexes], offsets]
        return rows

    def release(self) -> None:
        self._blocks = None
