"""The rollouts that an engine holds, and their tokens that are not saved yet."""

from collections import Counter, deque
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from orchestrator.errors import InvalidRequest, RegattaError, RolloutFailed
from orchestrator.ledger.fleet import GivenBack, Write
from orchestrator.protocol.columns import asked_in
from orchestrator.protocol.experts import PackedExperts
from orchestrator.protocol.log_format import LogWriter, Origin, Rows
from orchestrator.protocol.masks import PackedMasks
from orchestrator.protocol.rollouts import MAX_MASK_IDS
from orchestrator.protocol.tokens import Tokens
from workers.engine import EngineProtocol, StepOutput
from workers.engine.output import SampleKey
from workers.replica.messages import Job


@dataclass(slots=True)
class _Progress:
    job: Job
    log: LogWriter
    log_index: int
    unfinished: int
    saved_mask_ids: int = 0


class Jobs:
    def __init__(self, engine: EngineProtocol, runs: Mapping[str, int]) -> None:
        """`runs` has each assigned lane's id, with the run of the version that it serves. The caller keeps it so."""
        self.received = 0
        """The number of sequences received so far."""
        self.isolated: Job | None = None
        """The rollout that runs alone because engines crashed with it. Its isolation ends once it saves a token."""
        self.refusals: dict[str, RegattaError] = {}
        """By claim id, why the engine would not take a job, or gave it up. The caller drops these."""
        self.counts = Counter[str]()
        """The number of unfinished sequences, by subqueue."""
        self._given_back: list[GivenBack] = []
        self._engine = engine
        self._runs = runs
        self._held: dict[str, _Progress] = {}
        self._unsaved: dict[str, _Progress] = {}
        self._backlog: deque[Job] = deque()

    def __len__(self) -> int:
        return len(self._held)

    def __getitem__(self, claim_id: str) -> Job:
        return self._held[claim_id].job

    @property
    def is_blocked(self) -> bool:
        return bool(self._backlog or self.isolated)

    @property
    def awaited_lanes(self) -> set[str]:
        return {job.lane for job in self._backlog}

    @property
    def has_given_back(self) -> bool:
        return bool(self._given_back)

    def leave_outside(self, lanes: Container[str], unloaded: Container[str], unloadable: Mapping[str, str]) -> None:
        """Give back the jobs whose lane is `unloaded` for a while, and refuse those whose lane has gone.

        A temporary pin may go at any time. A job may also arrive after its claim was lost and its policy was dropped.
        """
        for claim_id, progress in self._held.items():
            job, label = progress.job, progress.job.rollout.weight_version
            if not job.lane or job.lane in lanes or not progress.unfinished:
                continue
            if job.lane in unloaded:
                self._give_back(progress, job.unfinished, progress.unfinished, is_blank=False)
                self._engine.drop(claim_id)
                self._backlog = deque(other for other in self._backlog if other is not job)
            elif job.lane in unloadable:
                self.refusals[claim_id] = RolloutFailed(unloadable[job.lane])
            else:
                gone = InvalidRequest("policy: this worker no longer has its weights", "policy")
                self.refusals[claim_id] = InvalidRequest.no_room_for(label) if label else gone

    def receive(self, job: Job) -> None:
        log, unfinished = LogWriter(asked_in(job.rollout), job.part), len(job.unfinished)
        self.received += unfinished
        self.counts[job.subqueue] += unfinished
        self._held[job.claim_id] = _Progress(job, log, job.log_length, unfinished)
        self._backlog.append(job)

    def admit(self, reported_isolated: Job | None) -> None:
        """Pass waiting jobs to the engine, in order.

        A job that needs isolation waits until the engine is empty and Redis has been told that the job runs alone
        (`reported_isolated`). If the engine then crashes, Redis counts the crash against that rollout only.
        A job whose policy or pin the engine does not serve yet waits for that, and later jobs pass it.
        """
        while job := next((job for job in self._backlog if not job.lane or job.lane in self._runs), None):
            if job.needs_isolation and self.isolated is None and not self._engine.has_work and not self._unsaved:
                self.isolated = job
            if (job.needs_isolation or self.isolated) and not (job is self.isolated and job is reported_isolated):
                return
            try:
                self._engine.add(job.claim_id, job.rollout, job.saved, job.lane)
            except InvalidRequest as refusal:
                self.refusals[job.claim_id] = refusal
            self._backlog.remove(job)

    def step(self) -> bool:
        """Run a step of the engine, buffer its tokens, and return whether to save them at once.

        A rollout's first and last tokens are urgent, and so are those of an isolated rollout. So are masks beyond their
        limit, since Redis ends such a rollout.
        """
        output = self._engine.step_columns()
        changed = self._add_columns(output)
        self._unsaved |= changed
        for claim_id in output.overflowed:
            job = self._held[claim_id].job
            version, policy = output.versions[job.lane][0], job.rollout.policy or "default"
            self.refusals[claim_id] = RolloutFailed(
                f"version {version!r} of policy {policy!r} overflows to NaN or infinity on this rollout; "
                "roll back, or publish other weights"
            )
        return self.isolated is not None or any(
            not (one.log_index and one.unfinished) or one.job.num_mask_ids + one.log.num_mask_ids > MAX_MASK_IDS
            for one in changed.values()
        )

    def give_back(self, waiting: Mapping[SampleKey, int], keys: Iterable[SampleKey]) -> None:
        """Take samples out of the engine. They go back to the queue with the next writes."""
        for claim_id, own in groupby(sorted(keys), itemgetter(0)):
            job, samples = self[claim_id], [index for _, index in own]
            is_blank = all(waiting[claim_id, index] == len(job.rollout.prompt_token_ids) for index in samples)
            self._give_back(self._held[claim_id], samples, len(samples), is_blank=is_blank)
            for index in samples:
                self._engine.withdraw((claim_id, index))

    def _give_back(self, progress: _Progress, samples: list[int], num_unfinished: int, *, is_blank: bool) -> None:
        job = progress.job
        self._unsaved[job.claim_id] = progress
        self._given_back.append(GivenBack(job.task_id, job.claim_id, samples, is_blank))
        self._count_out(progress, num_unfinished)

    def take_given_back(self) -> list[GivenBack]:
        given_back, self._given_back = self._given_back, []
        return given_back

    def _count_out(self, progress: _Progress, count: int) -> None:
        progress.unfinished -= count
        self.counts -= Counter({progress.job.subqueue: count})

    def _add_columns(self, output: StepOutput) -> dict[str, _Progress]:
        origins = {lane: Origin(*version, self._runs.get(lane, 0)) for lane, version in output.versions.items()}
        for claim_id, scores in output.prompt_scores.items():
            progress = self._held[claim_id]
            progress.log.add_prompt_scores(origins[progress.job.lane], Tokens.of_draws(*scores.columns))
        masks = output.masks and PackedMasks.pack(*output.masks)
        experts = None if output.experts is None else PackedExperts(output.experts)
        tokens = Tokens.of_draws(*output.drawn.columns, sampling_mask=masks, routed_experts=experts)
        rows = Rows(tokens, list(map(itemgetter(1), output.samples)), output.stale_kv)
        end, changed = 0, {}
        for claim_id, own in groupby(output.samples, itemgetter(0)):
            progress = changed[claim_id] = self._held[claim_id]
            start, end = end, end + len(list(own))
            origin = origins[progress.job.lane]
            for row in range(start, end) if output.prompt_experts else ():
                if row in output.prompt_experts:
                    if start < row:
                        progress.log.add(origin, rows, start, row)
                    progress.log.add_prompt_experts(origin, output.prompt_experts[row])
                    start = row
            progress.log.add(origin, rows, start, end)
        for (claim_id, index), ending in output.endings.items():
            progress = changed[claim_id] = self._held[claim_id]
            progress.log.end(origins[progress.job.lane], (index, *ending))
            self._count_out(progress, 1)
        return changed

    def take_writes(self) -> list[Write]:
        """Return the unsaved tokens as log entries. Call `saved` once Redis has handled them."""
        writes = []
        for claim_id, progress in self._unsaved.items():
            added, entries = progress.log.num_mask_ids - progress.saved_mask_ids, progress.log.take()
            progress.saved_mask_ids += added
            for place, entry in enumerate(entries, 1):
                masks = (MAX_MASK_IDS - progress.job.num_mask_ids, added) if added and place == len(entries) else None
                writes.append(Write(progress.job.task_id, claim_id, progress.log_index, entry, masks))
                progress.log_index += 1
        return writes

    def saved(self) -> list[str]:
        """Drop the rollouts that the last writes completed, and return their claim ids."""
        if self.isolated and self.isolated.claim_id in self._unsaved:
            self.isolated = None
        written, self._unsaved = self._unsaved, {}
        return self.drop([claim_id for claim_id, progress in written.items() if progress.unfinished == 0])

    def drop(self, claim_ids: list[str] | None = None) -> list[str]:
        """Forget these claims, or all of them. Return the ids of those that were held."""
        if claim_ids is None:
            claim_ids = list(self._held)
        dropped = [claim_id for claim_id in dict.fromkeys(claim_ids) if claim_id in self._held]
        for claim_id in dropped:
            progress = self._held.pop(claim_id)
            self._count_out(progress, progress.unfinished)
            self._engine.drop(claim_id)
            self._unsaved.pop(claim_id, None)
        if dropped:
            self._backlog = deque(job for job in self._backlog if job.claim_id in self._held)
            if self.isolated and self.isolated.claim_id not in self._held:
                self.isolated = None
        return dropped
