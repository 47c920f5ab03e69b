"""The rollouts by which an audit has the workers score the spans of one version."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from orchestrator.archive.reader import Reader
from orchestrator.archive.records import EndedRollout
from orchestrator.client.handle import Handle, abandon_rollouts
from orchestrator.client.submitting import Submitter
from orchestrator.coordinator.audit.findings import Findings
from orchestrator.coordinator.audit.pins import PinLost
from orchestrator.coordinator.audit.spans import ArchivedSpan, rescoring
from orchestrator.errors import Conflict, InvalidRequest, NotFound, Overloaded, RolloutFailed
from orchestrator.ledger.records import Record
from orchestrator.protocol.audits import SkipReason
from orchestrator.protocol.policies import TemporaryPin

TOKENS_EVICTED = "the archive has evicted their tokens"


class _Asked(NamedTuple):
    span: ArchivedSpan
    token_ids: np.ndarray
    logprobs: np.ndarray
    handle: Handle
    record: Future[Record]


class Questions:
    def __init__(self, client: Submitter, reader: Reader, findings: Findings, spans: list[ArchivedSpan]) -> None:
        self.unasked = deque(spans)
        self._client, self._findings = client, findings
        self._asked: list[_Asked] = []
        self._read: Callable[[str], EndedRollout] = lru_cache(1)(lambda rollout_id: reader.get(rollout_id).rollout)

    def __len__(self) -> int:
        return len(self.unasked) + len(self._asked)

    def ask(self, pin: TemporaryPin, compute_dtypes: set[str | None], at_once: int) -> None:
        """`compute_dtypes` has the type that each worker computes in."""
        while self.unasked and len(self._asked) < at_once:
            span = self.unasked[0]
            if span.compute_dtype and span.compute_dtype not in compute_dtypes:
                detail = f"no worker computes in {span.compute_dtype}, which drew them"
                self._findings.skip([span], "arithmetic", detail)
            else:
                try:
                    self._send(span, pin)
                except Overloaded:
                    return
            self.unasked.popleft()

    def collect(self, pin: TemporaryPin) -> None:
        """Compare the answers that have come. A question that was aborted is asked again."""
        is_lost = False
        for asked in [asked for asked in self._asked if asked.record.done()]:
            try:
                result = asked.handle.read(asked.record.result())
            except (InvalidRequest, NotFound, Conflict, RolloutFailed) as error:
                if error.field == "policy":
                    is_lost = True
                    continue
                reason: SkipReason = "score_failed" if isinstance(error, RolloutFailed) else "refused"
                self._findings.skip([asked.span], reason, error.message)
            else:
                scores, (sample,) = result["prompt_logprobs"], result["samples"]
                if scores:
                    self._findings.compare(*asked[:3], scores["logprobs"][1:], reloaded=pin.version.is_own_copy)
                elif sample["finish_reason"] == "abort" and sample["stop_reason"] in (None, "timeout"):
                    self.unasked.appendleft(asked.span)
                else:
                    cause = sample["stop_reason"] or sample["finish_reason"]
                    self._findings.skip([asked.span], "refused", f"a worker ended without scoring them ({cause})")
            self._asked = [other for other in self._asked if other is not asked]
        if is_lost:
            raise PinLost

    @contextmanager
    def withdrawn_afterwards(self) -> Iterator[None]:
        """Abort the questions that have no answer when the block ends. They count as unasked again."""
        try:
            yield
        finally:
            asked, self._asked = self._asked, []
            self.unasked.extendleft(one.span for one in reversed(asked))
            for one in asked:
                one.record.cancel()
            abandon_rollouts(self._client.tickets, [one.handle.id for one in asked])

    def _send(self, span: ArchivedSpan, pin: TemporaryPin) -> None:
        try:
            rollout = self._read(span.rollout_id)
            if rollout.evicted:
                raise NotFound(TOKENS_EVICTED)
            sample = rollout.samples[span.sample].tokens
            output = sample.token_ids[: span.end].tolist()
            question = rescoring(rollout.rollout(), output, span.start, span.compute_dtype)
            handle = self._client.send_rollout(question | {"policy": pin.policy_name})
        except NotFound as error:
            if error.field == "policy":
                raise PinLost from None
            self._findings.skip([span], "evicted", TOKENS_EVICTED)
        except InvalidRequest as error:
            self._findings.skip([span], "refused", error.message)
        else:
            tokens = sample[span.start : span.end]
            self._asked.append(_Asked(span, tokens.token_ids.copy(), tokens.logprobs.copy(), handle, handle.watch()))
