"""Starts a plan on a back end, and collects its tokens."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np

from workers.engine.constraints import Allowed
from workers.engine.experts import ExpertCache
from workers.engine.lanes import LoadedLane, Pass, split_by_base
from workers.engine.masks import Masks
from workers.engine.output import Ending, StepOutput
from workers.engine.sampling import Penalties, plan_draws, with_penalties
from workers.engine.scoring import Scoring
from workers.engine.slow_masks import SlowMasks
from workers.model.adapters import Adapter
from workers.model.batch import AdaptedRows, Batch
from workers.model.draws import ALL_ALLOWED, Drawn, Draws
from workers.model.interface import Backend, Pending, QueueDraws, StepResult
from workers.model.weights import Weights
from workers.scheduling.plan import Drafts, Plan
from workers.scheduling.sequence import Sequence

NOTHING_DRAWN = Drawn.from_pairs(Drawn.blank_pairs(0, 0))
_State = TypeVar("_State", Penalties, Allowed)


class _Prepared(NamedTuple):
    batch: Batch
    drawing: list[Sequence]
    """The sequence of each draw in the first of the batch's `draws`. It is empty if that only scores a prompt."""
    weights: Weights
    adapters: list[Adapter]
    scored: list[tuple[Sequence, Scoring, int]]
    """For each of the batch's draws that score a prompt, where its result goes."""
    experts_starts: dict[int, int]
    """For each draw of a first token whose rollout asked for routed experts, its `routed_experts_start`."""

    def run(self, backend: Backend) -> Pending:
        return backend.run(self.batch, self.weights, self.adapters)

    @property
    def drawn_from(self) -> np.ndarray:
        """For each of `drawing`, the row of the batch whose logits it draws from."""
        if not self.drawing:
            return np.empty(0, np.int64)
        draws = self.batch.draws[0]
        rows: np.ndarray = draws.logit_rows[draws.table["source"].astype(np.int64)]
        return rows


@dataclass(slots=True)
class RunningStep:
    plan: Plan
    """Its draws are in the order of their results."""
    rows: int
    drawing: list[Sequence]
    """The sequence of each of the plan's draws."""
    masked: list[bool]
    """Whether each draw has a row in the result's `mask_bits`. It is empty if no sequence wants masks."""
    stale_kv: list[bool]
    """Whether each draw reads stale KV. It is noted at the start, since the next plan may preempt the sequence."""
    passes: list[_Prepared]
    """Only the first pass has been started, and `finish` runs the others."""
    _backend: Backend
    _expert_cache: ExpertCache
    _queue_draws: QueueDraws | None
    """It is set until `queue_draws`, if only the layers have been started."""
    _pending: Pending | None
    unready: set[Sequence] = field(default_factory=set)
    """These sequences' masks were not ready, so their draws are void."""
    cut_short: dict[Sequence, int] = field(default_factory=dict)
    """Each of these may accept drafts only up to this length, since the next draw had no mask or might end it."""
    _experts: np.ndarray | None = None
    _prompt_experts: dict[int, np.ndarray] = field(default_factory=dict)
    """These two are as in `StepOutput`, but for all the draws."""

    @property
    def may_be_overlapped(self) -> bool:
        """A sequence's length depends on its accepted drafts. A back end feeds a batch only from the one before it."""
        return len(self.passes) == 1 and not self.plan.drafts

    def queue_draws(self) -> None:
        if self._queue_draws:
            self._pending, self._queue_draws = self._queue_draws(self.passes[0].batch.draws), None

    def wait(self) -> tuple[Drawn, set[Sequence]]:
        """Return the result of the draws, and the sequences that overflowed. Prompts' scores go to their `Scoring`."""
        parts, overflowed = [], set()
        for one, (results, _) in zip(self.passes, self.finish(), strict=True):
            if len(results) > len(one.scored):
                parts.append(results.pop(0))
            for (sequence, scoring, position), result in zip(one.scored, results, strict=True):
                if not scoring.are_sound(result.logprobs):
                    overflowed.add(sequence)
                scoring.scores.put(position, result)
        drawn = Drawn.joined(parts) if parts else NOTHING_DRAWN
        if not (is_finite := np.isfinite(drawn.logprobs)).all():
            overflowed.update(compress(self.drawing, ~is_finite))
        return drawn, overflowed

    def with_columns(self, output: StepOutput, drawn: Drawn, accepted: list[int]) -> StepOutput:
        """Give `output` its columns, for the accepted draws."""
        stale_kv, masked, bits = self.stale_kv, self.masked, drawn.mask_bits
        experts, prompts = self._experts, self._prompt_experts
        if len(accepted) < len(stale_kv):
            drawn, stale_kv = drawn.take(accepted), [stale_kv[index] for index in accepted]
            if bits is not None:
                bits, masked = bits[np.isin(np.flatnonzero(masked), accepted)], [masked[index] for index in accepted]
            if experts is not None:
                experts = experts[accepted]
                prompts = {row: prompts[index] for row, index in enumerate(accepted) if index in prompts}
        masks = Masks.from_bits(bits, masked) if bits is not None and len(bits) else None
        return output._replace(drawn=drawn, stale_kv=stale_kv, masks=masks, experts=experts, prompt_experts=prompts)

    def finish(self) -> list[StepResult]:
        """Run every pass to its end."""
        assert self._pending is not None
        results = [self._pending(), *(one.run(self._backend)() for one in self.passes[1:])]
        if any(one.batch.returns_routing for one in self.passes):
            self._collect_experts(results)
        return results

    def _collect_experts(self, results: list[StepResult]) -> None:
        cache, first_draw = self._expert_cache, 0
        for one, result in zip(self.passes, results, strict=True):
            if result.routed_experts is not None:
                packed, rows = cache.store(one.batch, result.routed_experts), one.drawn_from
                if self._experts is None:
                    self._experts = np.zeros((len(self.drawing), *packed.shape[1:]), packed.dtype)
                self._experts[first_draw:][: len(rows)] = packed[rows]
                read = functools.cache(functools.partial(cache.read, one.batch))  # Forks draw from the same row.
                for index, start in one.experts_starts.items():
                    self._prompt_experts[first_draw + index] = read(rows.item(index), start)
            first_draw += len(one.drawing)
        cache.copy(self.plan.copies)


class Runner:
    """It holds what each sequence's draws need, and turns plans into batches."""

    def __init__(self, backend: Backend, expert_cache: ExpertCache) -> None:
        self.settings: dict[Sequence, bytes] = {}
        self.penalties: dict[Sequence, Penalties] = {}
        self.allowed: dict[Sequence, Allowed] = {}
        self.scoring: dict[Sequence, Scoring] = {}
        self.masked: set[Sequence] = set()
        self.experts_start: dict[Sequence, int] = {}
        """It has the sequences that ask for routed experts."""
        self.slow_masks = SlowMasks(self.allowed)
        self._backend, self._expert_cache = backend, expert_cache

    def may_overlap(self, rows: int) -> bool:
        """An overlapped step may be rolled back, and scores cannot be taken back once they are recorded."""
        return rows <= self._backend.max_overlap_rows and not self.scoring

    def forget(self, sequence: Sequence) -> None:
        del self.settings[sequence]
        self.penalties.pop(sequence, None)
        self.allowed.pop(sequence, None)
        self.scoring.pop(sequence, None)
        self.masked.discard(sequence)
        self.experts_start.pop(sequence, None)

    def start(self, plan: Plan, lanes: Mapping[str, LoadedLane], running: RunningStep | None) -> RunningStep:
        """`running` is the step that has not been waited for yet, if `plan` overlaps it. `complete` must follow.

        Penalties and allowed ids depend on the token before. If there are any, only the layers start now.
        """
        after, last_base = (running.plan, running.passes[0].weights) if running else (None, None)
        parts = split_by_base(plan, lanes, last_base)
        passes = [self._prepare(part, after) for part in parts]
        first, backend = passes[0], self._backend
        if first.drawing and (self.penalties or self.allowed):
            queue_draws, pending = backend.begin(first.batch, first.weights, first.adapters), None
        else:
            queue_draws, pending = None, first.run(backend)
        plan = Plan.joined([part.plan for part in parts])
        drawing = first.drawing if len(passes) == 1 else plan.drawing
        masked = [sequence in self.masked for sequence in drawing] if self.masked else []
        rows, stale_kv = sum(len(one.batch.positions) for one in passes), [sequence.stale for sequence in drawing]
        return RunningStep(
            plan, rows, drawing, masked, stale_kv, passes, backend, self._expert_cache, queue_draws, pending
        )

    def complete(self, step: RunningStep) -> dict[Sequence, Ending]:
        """Give the step's draws their penalties and allowed ids, once the step before has been committed.

        Return the endings of the sequences that have nothing left to draw. The caller must remove those.
        """
        dead_ends: dict[Sequence, Ending] = {}
        for index, one in enumerate(step.passes if self.penalties or self.allowed else ()):
            if one.drawing:
                draws, *scores = one.batch.draws
                draws = self._with_allowed(
                    self._with_penalties(draws, one.drawing, step.plan.drafts), one.drawing, step, dead_ends
                )
                step.passes[index] = one._replace(batch=one.batch._replace(draws=(draws, *scores)))
        step.queue_draws()
        return dead_ends

    def _with_penalties(self, draws: Draws, drawing: list[Sequence], drafts: Drafts) -> Draws:
        if not self.penalties:
            return draws
        found = [one and one.catch_up() for one in map(self.penalties.get, drawing)]
        _follow_drafts(found, drawing, drafts)
        return with_penalties(draws, found)

    def _with_allowed(
        self, draws: Draws, drawing: list[Sequence], step: RunningStep, dead_ends: dict[Sequence, Ending]
    ) -> Draws:
        found = list(map(self.allowed.get, drawing)) if self.allowed else []
        if not any(found):
            return draws
        drafted = _follow_drafts(found, drawing, step.plan.drafts)
        constrained = list(filter(None, found))
        bits, rows = self.slow_masks.masks(constrained)
        draws.table["allowed_row"] = [rows.get(one, ALL_ALLOWED) if one else ALL_ALLOWED for one in found]
        if drafted or len(rows) < len(constrained) or ALL_ALLOWED in rows.values():
            for index, (sequence, one) in enumerate(zip(drawing, found, strict=True)):
                if one and index in drafted:
                    if one not in rows or one.is_closing or one.dead_end:
                        step.cut_short.setdefault(sequence, len(sequence.tokens) + drafted[index])
                elif one and one not in rows:
                    step.unready.add(sequence)
                elif one and one.dead_end:
                    dead_ends[sequence] = one.dead_end
        return draws if bits is None else draws._replace(allowed_bits=bits)

    def _prepare(self, part: Pass, after: Plan | None) -> _Prepared:
        plan, drawing = part.plan, part.plan.drawing
        batch = Batch.from_plan(plan, after)
        settings = list(map(self.settings.__getitem__, drawing))
        draws = [plan_draws(plan, batch, settings, self.masked)] if settings else []
        scored = []
        for first_row, (sequence, start, end) in zip(batch.bounds, plan.work if self.scoring else (), strict=False):
            if sequence.scoring:
                scoring = self.scoring[sequence]
                for position, more in scoring.draws(start, end, first_row).items():
                    draws.append(more)
                    scored.append((sequence, scoring, position))
        row = batch.bounds.item
        adapted = tuple(AdaptedRows(index, row(start), row(end)) for index, (_, start, end) in enumerate(part.adapters))
        adapters = [adapter for adapter, _, _ in part.adapters]
        asking = self.experts_start
        returns_routing = bool(asking) and any(work[0] in asking for work in plan.work)
        starts = {
            index: asking[sequence]
            for index, (sequence, _, position) in enumerate(plan.draws if returns_routing else ())
            if position == sequence.prompt_length and sequence in asking
        }
        batch = batch._replace(draws=tuple(draws), adapters=adapted, returns_routing=returns_routing)
        return _Prepared(batch, drawing, part.weights, adapters, scored, starts)


def _follow_drafts(states: list[_State | None], drawing: list[Sequence], drafts: Drafts) -> dict[int, int]:
    """Take each draw's state past the draft tokens before it. Return their number, for the draws that have any."""
    offsets: dict[int, int] = {}
    for index in range(1, len(drawing) if drafts else 0):
        if drawing[index] is drawing[index - 1]:
            offsets[index] = offset = offsets.get(index - 1, 0) + 1
            states[index] = (before := states[index - 1]) and before.after(drafts[drawing[index]][offset - 1])
    return offsets
