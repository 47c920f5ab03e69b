"""A step is: plan, run, record. With overlap scheduling, the device starts a step before the last one is recorded."""

import time
from collections.abc import Mapping

from workers.engine.lanes import LoadedLane
from workers.engine.output import StepOutput
from workers.engine.runner import NOTHING_DRAWN, Runner, RunningStep
from workers.engine.samples import PRIVATE_SALT, OpenSamples
from workers.engine.speculation import Speculation
from workers.scheduling.plan import NO_DRAFTS, Drafts
from workers.scheduling.scheduler import Scheduler
from workers.scheduling.sequence import Sequence


class Stepper:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        speculation: Speculation,
        samples: OpenSamples,
        lanes: Mapping[str, LoadedLane],
    ) -> None:
        self.overlapped: RunningStep | None = None
        """The next step, which the device is already running. A rollout that is added meanwhile misses it."""
        self.kv_wait_ms = 0.0
        self._scheduler, self._runner, self._samples, self._lanes = scheduler, runner, samples, lanes
        self._speculation = speculation
        self._awaiting_kv: set[Sequence] = set()
        self._started: tuple[float, float] | None = None
        """When the latest step was planned and when the device got it. It is `None` if another was still running."""

    def step(self) -> StepOutput:
        versions = {name: (lane.version, lane.commit) for name, lane in self._lanes.items()}
        output = StepOutput(versions, [], NOTHING_DRAWN, [], None, {}, {}, [])
        self._samples.schedule_audits()
        self._samples.end_overdue(output)
        began = time.monotonic()
        running = self.overlapped or self._complete(self._start(None), output)
        if running is None:
            self._runner.slow_masks.wait()
            return output
        may_overlap = running.may_be_overlapped and not self._wants_drafts and self._may_run_on(running.rows)
        following = self._start(running, runs_on=True) if may_overlap else None
        drawn, overflowed = running.wait()
        self._awaiting_kv = {sequence for sequence in self._awaiting_kv if sequence in self._samples.by_sequence}
        if self._awaiting_kv:
            self.kv_wait_ms = round(self.kv_wait_ms + (time.monotonic() - began) * 1000, 3)
            self._awaiting_kv.difference_update(running.drawing)
        record, void = self._samples.recorder(output, running.cut_short), overflowed | running.unready
        accepted = self._scheduler.commit(running.plan, drawn.token_ids.tolist(), record, void)
        self._scheduler.redraw(running.unready)
        if self._started and running.rows == len(running.drawing):
            planned, launched = self._started
            self._speculation.cost.note(running.rows, launched - planned, time.monotonic() - launched)
        if following is None and self._wants_drafts and not overflowed and self._may_run_on():
            following = self._start(None, runs_on=True)
        self.overlapped = self._complete(following, output)
        self._speculation.after_step(self._scheduler.running)
        if overflowed:
            self._retry_or_drop(overflowed, output)
        return running.with_columns(output, drawn, accepted)

    def roll_back_overlapped(self) -> None:
        """Undo the overlapped step. Random numbers follow the position, so a sample that goes on loses none of them."""
        if overlapped := self.overlapped:
            self.overlapped = None
            overlapped.finish()
            self._scheduler.roll_back(overlapped.plan)

    def change_weights(self, lane: str, *, keep_kv: bool) -> None:
        """Invalidate a lane's KV, and begin to measure how long the samples that this interrupts have to wait."""
        interrupted = self._awaiting_kv.union(self._scheduler.running)
        self._scheduler.invalidate(lane, keep_kv=keep_kv)
        self._awaiting_kv, self.kv_wait_ms = interrupted.difference(self._scheduler.running), 0.0
        self._samples.recheck(lane)

    def _may_run_on(self, running_rows: int = 0) -> bool:
        """Return whether the next step may still be running when `step` returns."""
        scheduler = self._scheduler
        return self._runner.may_overlap(max(running_rows, scheduler.most_rows_next)) and scheduler.has_room_to_overlap

    def _start(self, running: RunningStep | None, *, runs_on: bool = False) -> RunningStep | None:
        planned = time.monotonic()
        held = self._runner.slow_masks.held(running.drawing if running else ())
        held = held | running.unready if running else held
        drafts = NO_DRAFTS if running else self._drafts(held)
        plan = self._scheduler.plan(drafts, held=held, overlaps=runs_on, redrawable=self._runner.allowed)
        if not plan.work:
            return None
        step = self._runner.start(plan, self._lanes, running)
        self._started = None if running else (planned, time.monotonic())
        return step

    @property
    def _wants_drafts(self) -> bool:
        """A draft follows a known token, so a step that may have drafts starts only once the one before is committed.

        It still overlaps the drafter's learning, and whatever the caller does with the output.
        """
        return not self._scheduler.waiting and self._speculation.is_due(len(self._scheduler.running))

    def _drafts(self, held: set[Sequence]) -> Drafts:
        decoding = (
            [sequence for sequence in self._scheduler.running if sequence not in held] if self._wants_drafts else []
        )
        if not decoding or any(sequence.computed < len(sequence.tokens) - 1 for sequence in decoding):
            return NO_DRAFTS  # A prefill leaves no row free.
        return self._speculation.drafts(decoding, self._samples.most_of_draft)

    def _complete(self, step: RunningStep | None, output: StepOutput) -> RunningStep | None:
        for sequence, ending in self._runner.complete(step).items() if step else ():
            self._samples.end(sequence, ending, output)
        return step

    def _retry_or_drop(self, overflowed: set[Sequence], output: StepOutput) -> None:
        """Compute each sequence once more without sharing KV, and drop its rollout if it has had that chance.

        The NaN may be another sequence's: attention masks later tokens with a weight of zero, and zero times NaN is
        NaN, so one sequence's overflow can spoil the KV of a prefix that it shares. It may also be that of a
        draft which would have been rejected.
        """
        self.roll_back_overlapped()
        samples = self._samples.by_sequence
        for sequence in reversed([sequence for sequence in samples if sequence in overflowed]):
            if sample := samples.get(sequence):
                rollout_id = sample.key[0]
                private = PRIVATE_SALT + rollout_id.encode()
                if sequence.salt == private:
                    output.overflowed.append(rollout_id)
                    self._samples.drop(rollout_id)
                else:
                    self._scheduler.restart(sequence, private)
