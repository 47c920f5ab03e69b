"""The ranks' side of the interface. Each call goes to all of them, and they make it in the same order."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.errors import StartupError
from workers.backends.ranks.patching import patching
from workers.backends.ranks.processes import Processes
from workers.backends.ranks.staging import Held, RanksStaging
from workers.backends.setup import Setup
from workers.model.adapters import Adapter, Updates
from workers.model.batch import Batch
from workers.model.draws import Drawn, Draws
from workers.model.interface import BatchLimits, Memory, Pending, Precision, QueueDraws, StepResult
from workers.model.patching import Patching
from workers.model.share import Share
from workers.model.weights import Weights
from workers.scheduling.pools import Pools


class RanksBackend:
    """Its figures for memory are those of one rank: the one that has least, and the one that needs most."""

    def __init__(self, path: str, setup: Setup) -> None:
        """`path` names the back end that each rank opens. Rank r takes the r-th GPU from that of `setup` on."""
        if sys.platform != "linux":
            raise StartupError("--tensor-parallel-size needs Linux")
        ranks, (kind, _, first) = setup.settings.tensor_parallel_size, setup.device.partition(":")
        self._shares = [Share.of(setup.architecture, rank, ranks) for rank in range(ranks)]
        self._fraction = max(map(_values, self._shares)) / _values(setup.architecture)
        self._sizes: dict[tuple[int, bool], int] = {}
        self.processes = Processes(ranks)
        devices = (f"{kind}:{int(first) + rank}" if first else kind for rank in range(ranks))
        setups = (setup._replace(architecture=one, device=on) for one, on in zip(self._shares, devices, strict=True))
        found = self.processes.ask_each("open", ((path, one) for one in setups))
        self.processes.opened.set()
        worst = min(found, key=lambda facts: facts["is_bit_exact"])
        self.dtype: str = worst["dtype"]
        self.is_bit_exact: bool = worst["is_bit_exact"]
        self.kernel_check: str | None = worst["kernel_check"]
        self.block_size: int = worst["block_size"]
        self.precision: Precision = worst["precision"]
        self.limits: BatchLimits = worst["limits"]
        self.max_overlap_rows: float = worst["max_overlap_rows"]

    def memory(self) -> Memory:
        found: list[Memory] = self.processes.ask("call", "memory")
        return max(found, key=lambda one: one.fixed)._replace(
            free=min(one.free for one in found),
            units=Pools(*map(max, *(one.units for one in found))),
            default_pool=min(one.default_pool for one in found),
            weights=(weights := min(one.weights for one in found)),
            staging_only=weights - min(one.weights - one.staging_only for one in found),
        )

    def begin_staging(self) -> RanksStaging:
        staging = RanksStaging(self.processes, self._shares)
        staging.ask("begin_staging")
        return staging

    def begin_patching(self, base: Weights) -> Patching | None:
        return patching(RanksStaging(self.processes, self._shares), _key(base))

    def stage_adapter(self, updates: Updates) -> Adapter:
        held = Held(self.processes)
        held.ask("stage_adapter", ((share.of_updates(updates),) for share in self._shares))
        return Adapter(frozenset(updates), held)

    def bytes_for(self, stored_size: int, *, is_adapter: bool) -> int:
        """Most of an adapter may be in its A matrices, which every rank has whole."""
        key = stored_size if is_adapter else int(stored_size * self._fraction), is_adapter
        if key not in self._sizes:
            self._sizes[key] = max(self.processes.ask_aside("bytes_for", [key] * len(self._shares)))
        return self._sizes[key]

    def serve(self, *bases: Weights) -> None:
        self.max_overlap_rows = min(self.processes.ask("serve", list(map(_key, bases))))

    def allocate_kv(self, counts: Pools) -> None:
        self.processes.ask("call", "allocate_kv", counts)

    def release_kv(self) -> None:
        self.processes.ask("call", "release_kv")

    def trim(self) -> None:
        self.processes.ask("trim")

    def try_batch(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> list[Drawn] | None:
        if not all(self.processes.ask("can_try", _key(weights))):
            return None
        drawn: list[Drawn] = self.processes.ask("try_batch", batch, *_keys(weights, adapters))[0]
        return drawn

    def run(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> Pending:
        self.processes.tell("run", batch, *_keys(weights, adapters))
        return partial(self._wait, (weights, *adapters))

    def begin(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> QueueDraws:
        self.processes.tell("begin", batch._replace(draws=()), *_keys(weights, adapters))
        return partial(self._queue_draws, (weights, *adapters))

    def _queue_draws(self, in_use: object, draws: tuple[Draws, ...]) -> Pending:
        self.processes.tell("queue_draws", draws)
        return partial(self._wait, in_use)

    def _wait(self, _in_use: object) -> StepResult:
        """The step's weights and adapters must outlive it, or a rank could drop them before it has begun."""
        answers: list[tuple[StepResult, float]] = self.processes.ask("wait")
        result, self.max_overlap_rows = answers[0]
        return result


def _values(model: Architecture) -> int:
    return sum(spec.size for spec in model.weights())


def _key(weights: Weights) -> int:
    assert isinstance(weights.staging, RanksStaging)
    return weights.staging.key


def _keys(weights: Weights, adapters: Sequence[Adapter]) -> tuple[Any, ...]:
    return _key(weights), [adapter.staged.key for adapter in adapters]
