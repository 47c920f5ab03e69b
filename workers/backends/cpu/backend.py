"""The cpu back end's side of the interface: its precision, memory and weights, and the start of each step."""

import logging
import weakref
from collections.abc import Sequence
from functools import partial

from orchestrator.errors import StartupError
from workers.backends import host
from workers.backends.cpu import program
from workers.backends.cpu.delta_net import state_words
from workers.backends.cpu.lora_packing import pack_adapter
from workers.backends.cpu.packing import CpuStaging
from workers.backends.cpu.step import CpuStep
from workers.backends.cpu.target import MULTIPLIES_PAIRS
from workers.backends.cpu.workspace import Workspace
from workers.backends.geometry import KvGeometry
from workers.backends.setup import ITEM_BYTES, Setup
from workers.model.adapters import Adapter, Updates, most_growth
from workers.model.batch import Batch
from workers.model.draws import Drawn
from workers.model.interface import Memory, Pending, Precision, QueueDraws
from workers.model.patching import Patching
from workers.model.weights import Weights
from workers.scheduling.pools import Pools

_MAX_OVERLAP_ROWS = 32
"""Steps of up to this many rows are overlapped, so that the helper threads compute while the caller runs Python.

A longer step would gain little, and would make new rollouts and swaps wait for one step more.
"""

logger = logging.getLogger(__name__)


class CpuBackend:
    is_bit_exact = True
    kernel_check: str | None = None

    def __init__(self, setup: Setup) -> None:
        self.architecture = setup.architecture
        self.dtype: str = setup.settings.compute
        self.paired = self.dtype == "bfloat16"
        per_word = 4 // ITEM_BYTES[self.dtype]
        self.block_size = setup.settings.block_size + -setup.settings.block_size % per_word
        self._kv = KvGeometry(self.architecture, self.block_size, self.dtype, latent_copies=2, state_values=state_words)
        self.precision = _bfloat16_precision(setup) if self.paired else setup.float32_precision()
        self.limits = setup.limits()
        team = program.ThreadTeam(setup.threads, flushes_subnormals=self.paired)
        self.workspace = Workspace(self.architecture, per_word, self.block_size, team)
        if setup.shared_memory:
            self.workspace.join_ranks(setup.shared_memory, max(self.limits))
        self._setup = setup
        self._staged: weakref.ref[CpuStaging] | None = None

    @property
    def max_overlap_rows(self) -> float:
        """Staged weights mean that a swap is near, and it would have to wait for an overlapped step."""
        staged = self._staged
        return 0 if self.workspace.team.size == 1 or (staged and staged()) else _MAX_OVERLAP_ROWS

    def memory(self) -> Memory:
        dtype, block = self.precision.matrices or self._setup.weights_dtype, self._kv.unit_bytes
        return self._setup.memory_with_two_copies(host.available_memory(), dtype, block, host.POOL_SHARE)

    def begin_staging(self) -> CpuStaging:
        staging = CpuStaging(paired=self.paired)
        self._staged = weakref.ref(staging)
        return staging

    def begin_patching(self, base: Weights) -> Patching:
        assert isinstance(base.staging, CpuStaging)
        staging = self.begin_staging()
        return Patching(staging, partial(staging.copy, base.staging))

    def stage_adapter(self, updates: Updates) -> Adapter:
        return Adapter(
            frozenset(updates), pack_adapter(updates, self.architecture.lora_targets, self.workspace.per_word)
        )

    def bytes_for(self, stored_size: int, *, is_adapter: bool) -> int:
        if is_adapter:
            return int(stored_size * most_growth(self.architecture)) // self.workspace.per_word
        return self._setup.weight_bytes(self.precision.matrices) if self.precision.matrices else stored_size

    def serve(self, *bases: Weights) -> None:
        self.workspace.recordings.clear()
        self._staged = None

    def allocate_kv(self, counts: Pools) -> None:
        self.workspace.allocate_pools(self._kv, counts)

    def release_kv(self) -> None:
        self.workspace.release()

    def trim(self) -> None:
        """This back end's memory is in mappings, which go back when they are dropped."""

    def can_try(self, weights: Weights) -> bool:
        return True

    def try_batch(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> list[Drawn]:
        drawn = self.run(batch, weights, adapters)().drawn
        self.workspace.recordings.clear()
        return drawn

    def run(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> Pending:
        step = CpuStep(self.workspace, batch, adapters)
        return step.complete(weights, step.layers(weights), batch.draws, [])

    def begin(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> QueueDraws:
        step = CpuStep(self.workspace, batch, adapters)
        hidden = step.layers(weights)
        return partial(step.complete, weights, hidden, started=[step.start(weights)])


def _bfloat16_precision(setup: Setup) -> Precision:
    if setup.asked_dtype not in (None, "bfloat16"):
        raise StartupError(
            f"--compute bfloat16 keeps the matrices in bfloat16, so --dtype cannot be {setup.asked_dtype}"
        )
    if not MULTIPLIES_PAIRS:
        logger.warning(
            "this processor has no bfloat16 instructions (AVX-512 BF16), so --compute bfloat16 is emulated: "
            "the results are the same, but it is slower than --compute float32"
        )
    return Precision("bfloat16", may_round=True)
