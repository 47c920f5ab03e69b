"""Starts a plan on a back end, and collects its tokens."""

from dataclasses import dataclass

import numpy as np

from workers.engine.sampling import Penalties, plan_draws
from workers.engine.scoring import Scoring
from workers.model.batch import Batch
from workers.model.draws import Drawn
from workers.model.interface import Backend, Pending
from workers.model.weights import Weights
from workers.scheduling.plan import Plan
from workers.scheduling.sequence import Sequence

NOTHING_DRAWN = Drawn.from_pairs(Drawn.blank_pairs(0, 0))


@dataclass(frozen=True, slots=True)
class RunningStep:
    plan: Plan
    rows: int
    drawing: list[Sequence]
    """The sequence of each of the plan's draws."""
    stale_kv: list[bool]
    """For each draw. It is noted at the start, because planning the next step may preempt the sequence."""
    _pending: Pending
    _scored: list[tuple[Scoring, int]]

    def wait(self) -> Drawn:
        """The result of the plan's draws. Prompts' scores go to their `Scoring`."""
        results = self._pending()
        if not all(np.isfinite(result.logprobs).all() for result in results):
            raise FloatingPointError("the model produced logits that are NaN or infinite")
        drawn = results.pop(0) if self.plan.draws else NOTHING_DRAWN
        for (scoring, position), result in zip(self._scored, results, strict=True):
            scoring.record(position, result)
        return drawn

    def abandon(self) -> None:
        """Wait until the device has finished with it, and ignore what it drew."""
        self._pending()


class Runner:
    """Holds what the sequences' draws need, and turns plans into batches."""

    def __init__(self, backend: Backend) -> None:
        self.settings: dict[Sequence, bytes] = {}
        self.penalties: dict[Sequence, Penalties] = {}
        self.scoring: dict[Sequence, Scoring] = {}
        self._backend = backend

    def may_run_ahead(self, rows: int) -> bool:
        """Penalties depend on the token before, and scores cannot be taken back once they are recorded."""
        return rows <= self._backend.rows_ahead and not self.penalties and not self.scoring

    def forget(self, sequence: Sequence) -> None:
        del self.settings[sequence]
        self.penalties.pop(sequence, None)
        self.scoring.pop(sequence, None)

    def start(self, plan: Plan, weights: Weights, after: Plan | None) -> RunningStep:
        batch = Batch.from_plan(plan, weights, after)
        drawing = [draw[0] for draw in plan.draws]
        settings = [self.settings[sequence] for sequence in drawing]
        draws = [plan_draws(plan, batch, settings, self.penalties)] if settings else []
        scored = []
        for first_row, (sequence, start, end) in zip(batch.bounds, plan.work if self.scoring else (), strict=False):
            if sequence.scoring:
                scoring = self.scoring[sequence]
                for position, more in scoring.draws(start, end, first_row).items():
                    draws.append(more)
                    scored.append((scoring, position))
        pending = self._backend.run(batch._replace(draws=tuple(draws)))
        stale_kv = [sequence.stale for sequence in drawing]
        return RunningStep(plan, len(batch.positions), drawing, stale_kv, pending, scored)
