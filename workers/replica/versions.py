"""Keeps an engine on the committed version of each policy and pin, and stages the next one beside them."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from orchestrator.errors import StartupError
from orchestrator.protocol.policies import DEFAULT, ImplicitPin, Lane
from orchestrator.protocol.progress import Progress, as_lines
from orchestrator.protocol.state import FleetState, StageOutcome, Staging
from orchestrator.protocol.weights import Version
from workers.engine import EngineProtocol
from workers.replica import budget
from workers.replica.loads import Load, failed_trial
from workers.replica.source import Source

logger = logging.getLogger(__name__)


def _identity(lane: Lane) -> object:
    """A version's `alias` and `source` may change without a commit, so they are left out."""
    return [part.folder for part in lane.version.parts], lane.version.name, lane.commit


class Versions:
    def __init__(self, engine: EngineProtocol, source: Source, on_loaded: Callable[[], None]) -> None:
        self.runs: dict[str, int] = {}
        """For each lane that the engine has weights for, the run that made its version."""
        self.staged: StageOutcome | None = None
        self.stall_ms: float | None = None
        self._engine = engine
        self._source = source
        self._on_loaded = on_loaded
        self._lanes: dict[str, Lane] = {}
        """What the engine was last given for each lane. This outlasts a sleep."""
        self._offered: dict[str, Lane] = {}
        """The lanes of the followed state. These include the implicit pins that no rollout has needed yet."""
        self.unloaded: list[str] = []
        """The ids of the held versions that will be loaded again when they have room."""
        self.unloadable: dict[str, str] = {}
        """By id, why a held version could not be loaded again."""
        self._parts: dict[str, Any] = {}
        """Loaded weights and adapters, by their `Version.key`."""
        self._loads: dict[str, Load] = {}
        """How each of `_parts` was loaded. Other keys mean nothing."""
        self._followed: FleetState | None = None
        self._attempt: tuple[str, bool] | None = None
        self._checked: set[str] = set()
        """The keys of the versions that need no trial."""
        self._stage_ms = 0.0
        self._load: Load | None = None
        self._progress: Progress | None = None
        self._disposer = ThreadPoolExecutor(1, "disposer")

    def report_fields(self) -> dict[str, object]:
        """This worker's part of its `WorkerReport` that is about weights."""
        loading = self._load.version.folder if self._load and not self._load.done.is_set() else None
        return {
            "version": self._lanes[DEFAULT].version.label if self.runs else None,
            "loading": loading,
            "unloaded": self.unloaded,
            "progress": self._progress if loading else None,
            "staged": self.staged,
            "stall_ms": self.stall_ms,
        }

    def is_current(self, state: FleetState) -> bool:
        return state is self._followed

    def lanes_of(self, state: FleetState) -> dict[str, Lane]:
        """Return what this engine is to serve, by id. A temporary pin is never loaded except by its staging."""
        if self.is_current(state):
            return self._offered
        held, served = self._held(state), (policy.implicit_pin for policy in state.policies.values())
        lanes = {lane.id: lane for lane in (*state.lanes, *filter(self._has_parts, held), *served)}
        if (pin := state.temporary_pin) and self._has_parts(pin):
            lanes |= {pin.id: pin} if budget.has_room_for(self._engine, state.retiring(held), pin) else {}
        return lanes

    def unloaded_in(self, state: FleetState) -> list[str]:
        lanes = self.lanes_of(state)
        absent = (pin for pin in state.held if pin.id not in lanes and pin.id not in self.unloadable)
        return [pin.id for pin in absent if budget.fits_between_updates(self._engine, state, pin)]

    def assign_implicit_pins(self, wanted: Iterable[str]) -> None:
        """The engine gets an implicit pin only once a rollout wants it, since each further lane slows its steps."""
        for lane_id in wanted if self._followed else ():
            if lane_id not in self.runs and lane_id in self._offered:
                self._assign(self._offered[lane_id])

    def follow(self, state: FleetState) -> None:
        """Take the next step towards `state`, without waiting for a load."""
        if "weight" in state.asleep:
            self._drop_weights()  # This comes first, since the engine can give back only what nothing refers to.
        self._engine.release(weights="weight" in state.asleep, kv_cache="kv_cache" in state.asleep)
        if "kv_cache" not in state.asleep:
            self._engine.restore_kv()
        if "weight" in state.asleep:
            self._stage(state, check_only=True)
            return
        if not self.is_current(state):
            self._catch_up(state)
        if self.is_current(state):
            self._stage(state, check_only=False)
            self.unloaded = self.unloaded_in(state)

    def _held(self, state: FleetState) -> list[ImplicitPin]:
        return budget.held_that_fit(self._engine, state, [pin for pin in state.held if pin.id not in self.unloadable])

    def _has_parts(self, lane: Lane) -> bool:
        return all(part.key in self._parts for part in lane.version.parts)

    def _reload_held(self, state: FleetState) -> bool:
        """Go on loading the held versions that have room again, while the engine steps. Return whether one loads."""
        for pin in self._held(state):
            try:
                if not all(part.key in self._parts or self._load_committed(part) for part in pin.version.parts):
                    return True
            except StartupError as error:
                logger.error("%s", error)
                self.unloadable[pin.id] = error.message
                self._replace_load(None)
                return self._reload_held(state)
            self._offered[pin.id] = pin
        return False

    def _drop_weights(self) -> None:
        if self._parts:
            self._disposer.submit(lambda: None).result()  # The version before may still be on its way out.
        self._followed = None
        self._parts.clear()
        self.runs.clear()
        if self._load and not self._load.check_only:
            self._load.meter.abandoned = True
            if self._load.done.is_set():  # Until then the worker reports that it is loading, so a sleep waits.
                self._load = None

    def _catch_up(self, state: FleetState) -> None:
        offered, self._followed = self.lanes_of(state), None
        self.unloadable = {pin.id: self.unloadable[pin.id] for pin in state.held if pin.id in self.unloadable}
        lanes = {key: one for key, one in offered.items() if key in self._lanes or not isinstance(one, ImplicitPin)}
        wanted = {part.key: part for lane in offered.values() for part in lane.version.parts}
        staged = state.staging.version.parts if state.staging and state.staging.version else []
        arriving = [*staged, *(part for pin in self._held(state) for part in pin.version.parts)]
        unwanted = self._parts.keys() - wanted.keys() - {part.key for part in arriving}
        missing = [part for key, part in wanted.items() if key not in self._parts]
        if (missing or lanes.keys() - self._lanes.keys()) and (cause := budget.refusal(self._engine, state)):
            raise StartupError(f"this worker cannot serve the fleet's policies: {cause}")
        old = [self._parts.pop(key) for key in unwanted]
        old += [self._unassign(lane_id) for lane_id in self._lanes.keys() - lanes.keys()]
        if all(map(self._load_committed, missing)):
            changed = [lane for lane in lanes.values() if not self._serves(lane)]
            start = time.monotonic()
            old += map(self._assign, changed)
            if changed:
                self.stall_ms = round((time.monotonic() - start) * 1000, 3)
            self._followed, self._offered = state, offered
        if old:
            self._disposer.submit(old.clear)  # Freeing the old weights can take longer than assigning the new.

    def _serves(self, lane: Lane) -> bool:
        return lane.id in self.runs and _identity(self._lanes[lane.id]) == _identity(lane)

    def _assign(self, lane: Lane) -> object:
        version, before = lane.version, self._lanes.get(lane.id)
        self._lanes[lane.id], self.runs[lane.id] = lane, version.run
        # `kv_cache` describes the last commit only, so an engine that skipped a commit must recompute its KV.
        keep_kv = lane.kv_cache == "keep" and lane.commit == (before.commit if before else 0) + 1
        weights = self._parts[version.full.key]
        adapter = self._parts[version.key] if version.base else None
        return self._engine.assign(lane.id, weights, adapter, version.label, lane.commit, keep_kv=keep_kv)

    def _unassign(self, lane_id: str) -> object:
        del self._lanes[lane_id]
        self.runs.pop(lane_id, None)
        return self._engine.unassign(lane_id)

    def _load_committed(self, part: Version) -> bool:
        """Go on loading the weights or the adapter, and return whether they are there."""
        load = self._load
        if load is None or not load.holds(part) or (load.attempt and load.error is not None):
            load = self._start(Load(part, None, verify=True))
        if not load.done.is_set() or (load.attempt and load.error is not None):
            return False
        if load.error is not None:
            raise StartupError(f"cannot load version {part.label}: {load.error}")
        self._keep(load)
        return True

    def _stage(self, state: FleetState, *, check_only: bool) -> None:
        """A sleeping worker only checks the weights. It loads the committed versions when it wakes."""
        staging = state.staging
        if staging is None or staging.version is None:
            self._attempt = None
            if not check_only and self._reload_held(state):
                return
            if not check_only or (self._load and self._load.check_only):  # Any other is being dropped already.
                self._replace_load(None)
            return
        if self._attempt != (staging.attempt, check_only):
            self._attempt, self.staged, self._stage_ms = (staging.attempt, check_only), None, 0.0
            self._checked = {lane.version.key for lane in state.lanes}
            loaded = state.retiring(self._held(state)) if staging.kind == "audit" else state
            if cause := budget.refusal(self._engine, loaded, staging):
                self._end_staging(staging, cause, is_over_budget=True)
        for part in [] if check_only else staging.version.parts:
            if not (self.staged or part.key in self._parts or self._has_loaded(part, staging, check_only=False)):
                return
        if not (self.staged or self._has_tried(staging.version, staging, is_asleep=check_only)):
            return
        if self.staged is None:
            self._end_staging(staging, None)

    def _has_tried(self, version: Version, staging: Staging, *, is_asleep: bool) -> bool:
        """Go on trying the version, on the device or else on the host, and return whether that has ended.

        An audit's version needs no trial, since it is given only tokens that it has drawn.
        """
        if version.key in self._checked or staging.kind == "audit":
            return True
        if not is_asleep and not (self._load and self._load.check_only and self._load.attempt == staging.attempt):
            start, adapter = time.monotonic(), self._parts[version.key] if version.base else None
            overflows = self._engine.overflows(self._parts[version.full.key], adapter)
            self._stage_ms += (time.monotonic() - start) * 1000
            if overflows:
                self._end_staging(staging, failed_trial(version))
            if overflows is not None:
                return True
        return self._has_loaded(version, staging, check_only=True)

    def _has_loaded(self, part: Version, staging: Staging, *, check_only: bool) -> bool:
        """Go on loading a part of the staged version, and return whether that has ended."""
        load, wanted = self._load, (part.key, staging.attempt, check_only)
        if load is None or load.meter.abandoned or (load.version.key, load.attempt, load.check_only) != wanted:
            load = self._start(Load(part, staging.attempt, verify=staging.verify_checksum, check_only=check_only))
        if not load.done.is_set():
            return False
        self._stage_ms += load.elapsed_ms
        if load.error is None:
            self._keep(load)
        else:
            self._end_staging(staging, load.error)
        return True

    def _end_staging(self, staging: Staging, error: str | None, *, is_over_budget: bool = False) -> None:
        self.staged = StageOutcome(
            attempt=staging.attempt, stage_ms=round(self._stage_ms, 3), error=error, is_over_budget=is_over_budget
        )
        if error is not None and not (staging.kind == "audit" and is_over_budget):
            logger.warning("task %s: cannot stage its weights: %s", staging.operation, error)

    def _keep(self, load: Load) -> None:
        if load.check_only:
            self._checked.add(load.version.key)
        else:
            self._parts[load.version.key], load.weights = load.weights, None
            self._loads = {key: self._loads.get(key, load) for key in self._parts} | {load.version.key: load}
        self._replace_load(None)

    def _start(self, load: Load) -> Load:
        log, meter = as_lines(logger.info), load.meter

        def listen(progress: Progress) -> None:
            if not meter.abandoned:
                self._progress = progress
                log(progress)

        load.base = self._nearest_base(load)
        # The load may need the memory of the weights that have just been dropped, so it starts once they are freed.
        self._disposer.submit(load.start, self._engine, self._source, self._replace_load(load), listen, self._on_loaded)
        return load

    def _nearest_base(self, load: Load) -> tuple[Version, Any] | None:
        """An audit's own copy is read whole, since it is there to be compared with the patched ones."""
        if load.check_only or load.version.is_own_copy:
            return None
        # A verified version must not inherit values that were never verified.
        trusted = (self._loads[key].version for key in self._parts if self._loads[key].verify or not load.verify)
        base = max(filter(load.version.follows, trusted), key=lambda version: len(version.files), default=None)
        return (base, self._parts[base.key]) if base else None

    def _replace_load(self, load: Load | None) -> Load | None:
        earlier, self._load, self._progress = self._load, load, None
        if earlier:
            earlier.meter.abandoned = True
        return earlier
