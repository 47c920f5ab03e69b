"""Adds up what an audit has compared and what it has skipped."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from orchestrator.coordinator.audit.spans import ArchivedSpan, VersionName
from orchestrator.protocol.audits import (
    FAULTS,
    LISTED_VERSIONS,
    AuditResult,
    Counts,
    Difference,
    Figures,
    NamedVersion,
    Skipped,
    SkipReason,
    VersionFindings,
)

ROUNDING = 1e-3
"""The default tolerance where a back end does not promise equal bits."""


class _Comparison(NamedTuple):
    span: ArchivedSpan
    different: int
    """How many of its tokens differ by more than the tolerance."""
    largest: float
    reloaded: bool


class Findings:
    def __init__(self, tolerance: float | None) -> None:
        self.may_round = False
        """Whether a worker has been seen whose back end is not bit-exact."""
        self.tokens = 0
        """How many have been checked or skipped."""
        self._tolerance = tolerance
        self._compared: defaultdict[VersionName, list[_Comparison]] = defaultdict(list)
        self._largest = 0.0
        self._worst: Difference | None = None
        self._skipped: defaultdict[SkipReason, list[ArchivedSpan]] = defaultdict(list)
        self._details: dict[SkipReason, str] = {}

    @property
    def tolerance(self) -> float:
        return self._tolerance if self._tolerance is not None else ROUNDING if self.may_round else 0.0

    def compare(
        self,
        span: ArchivedSpan,
        token_ids: np.ndarray,
        archived: np.ndarray,
        rescored: Sequence[float | None],
        *,
        reloaded: bool,
    ) -> None:
        gaps = np.abs(np.array(rescored, np.float64) - archived)
        gaps[np.isnan(gaps)] = math.inf
        place = int(gaps.argmax())
        if gaps[place] > self._largest:
            self._largest = gaps[place]
            self._worst = Difference(
                **_named(span.version),
                id=span.rollout_id,
                sample=span.sample,
                position=span.start + place,
                token_id=int(token_ids[place]),
                archived=float(archived[place]),
                rescored=rescored[place],
            )
        different = int(np.count_nonzero(gaps > self.tolerance))
        self._compared[span.version].append(_Comparison(span, different, float(gaps[place]), reloaded))
        self.tokens += span.length

    def skip(self, spans: Iterable[ArchivedSpan], reason: SkipReason, detail: str) -> None:
        """The first detail of each reason is the one that is reported."""
        for span in spans:
            self._skipped[reason].append(span)
            self._details.setdefault(reason, detail)
            self.tokens += span.length

    def result(self) -> AuditResult:
        compared = list(chain(*self._compared.values()))
        is_faulty = any(one.different for one in compared) or not self._skipped.keys().isdisjoint(FAULTS)
        return AuditResult(
            passed=bool(compared) and not is_faulty,
            **_figures(compared),
            tolerance=self.tolerance,
            worst=self._worst,
            versions=[
                VersionFindings(**_named(name), **_figures(own), reloaded=all(one.reloaded for one in own))
                for name, own in self._compared.items()
            ],
            skipped=[_skipped(reason, self._details[reason], spans) for reason, spans in self._skipped.items()],
        )


def _counts(spans: list[ArchivedSpan], tokens: int) -> Counts:
    """A sample counts once, however many of its spans are here."""
    samples = {(span.rollout_id, span.sample) for span in spans}
    return Counts(rollouts=len({rollout for rollout, _ in samples}), samples=len(samples), tokens=tokens)


def _figures(compared: list[_Comparison]) -> Figures:
    largest = max((one.largest for one in compared), default=math.inf)
    return {
        "checked": _counts([one.span for one in compared], sum(one.span.length for one in compared)),
        "different": _counts([one.span for one in compared if one.different], sum(one.different for one in compared)),
        "largest_difference": largest if math.isfinite(largest) else None,
    }


def _skipped(reason: SkipReason, detail: str, spans: list[ArchivedSpan]) -> Skipped:
    names = list(dict.fromkeys(span.version for span in spans))[:LISTED_VERSIONS]
    counts = _counts(spans, sum(span.length for span in spans))
    return Skipped(reason=reason, detail=detail, **counts, versions=list(map(_named, names)))


def _named(name: VersionName) -> NamedVersion:
    return NamedVersion(policy=name.policy, version=name.version, run=name.run)


class Skip(Exception):
    """Some spans cannot be checked."""

    def __init__(self, reason: SkipReason, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.detail = reason, detail
