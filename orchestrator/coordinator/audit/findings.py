"""Adds up what an audit has compared and what it has skipped."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from orchestrator.coordinator.audit.spans import ArchivedSpan, VersionName
from orchestrator.protocol.audits import (
    FAULTS,
    LISTED_VERSIONS,
    AuditResult,
    Counts,
    Difference,
    NamedVersion,
    Skipped,
    SkipReason,
    VersionFindings,
)

ROUNDING = 1e-3
"""The default tolerance where a back end does not promise equal bits."""


@dataclass
class _Tally:
    """A sample counts once, however many of its spans are added."""

    samples: set[tuple[str, int]] = field(default_factory=set)
    versions: dict[VersionName, None] = field(default_factory=dict)
    tokens: int = 0

    def add(self, span: ArchivedSpan, tokens: int) -> None:
        if tokens:
            self.samples.add((span.rollout_id, span.sample))
            self.versions[span.version] = None
            self.tokens += tokens

    def counts(self) -> Counts:
        return Counts(rollouts=len({one for one, _ in self.samples}), samples=len(self.samples), tokens=self.tokens)


@dataclass
class _Compared:
    checked: _Tally = field(default_factory=_Tally)
    different: _Tally = field(default_factory=_Tally)
    largest: float = 0.0
    reloaded: bool = True

    @property
    def largest_if_finite(self) -> float | None:
        return self.largest if self.checked.tokens and math.isfinite(self.largest) else None


class Findings:
    def __init__(self, tolerance: float | None) -> None:
        self.may_round = False
        """Whether a worker has been seen whose back end is not bit-exact."""
        self._tolerance = tolerance
        self._all = _Compared()
        self._by_version: defaultdict[VersionName, _Compared] = defaultdict(_Compared)
        self._worst: Difference | None = None
        self._skipped: defaultdict[SkipReason, _Tally] = defaultdict(_Tally)
        self._details: dict[SkipReason, str] = {}

    @property
    def tolerance(self) -> float:
        return self._tolerance if self._tolerance is not None else ROUNDING if self.may_round else 0.0

    @property
    def tokens(self) -> int:
        """How many have been checked or skipped."""
        return sum(tally.tokens for tally in (self._all.checked, *self._skipped.values()))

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
        if gaps[place] > self._all.largest:
            self._worst = Difference(
                **_named(span.version),
                id=span.rollout_id,
                sample=span.sample,
                position=span.start + place,
                token_id=int(token_ids[place]),
                archived=float(archived[place]),
                rescored=rescored[place],
            )
        for compared in (self._all, self._by_version[span.version]):
            compared.checked.add(span, len(gaps))
            compared.different.add(span, int(np.count_nonzero(gaps > self.tolerance)))
            compared.largest = max(compared.largest, float(gaps[place]))
            compared.reloaded &= reloaded

    def skip(self, spans: Iterable[ArchivedSpan], reason: SkipReason, detail: str) -> None:
        """The first detail of each reason is the one that is reported."""
        for span in spans:
            self._skipped[reason].add(span, span.end - span.start)
            self._details.setdefault(reason, detail)

    def result(self) -> AuditResult:
        return AuditResult(
            passed=self._all.checked.tokens > 0
            and not self._all.different.tokens
            and self._skipped.keys().isdisjoint(FAULTS),
            checked=self._all.checked.counts(),
            different=self._all.different.counts(),
            tolerance=self.tolerance,
            largest_difference=self._all.largest_if_finite,
            worst=self._worst,
            versions=[
                VersionFindings(
                    **_named(name),
                    checked=compared.checked.counts(),
                    different=compared.different.counts(),
                    largest_difference=compared.largest_if_finite,
                    reloaded=compared.reloaded,
                )
                for name, compared in self._by_version.items()
            ],
            skipped=[
                Skipped(
                    reason=reason,
                    detail=self._details[reason],
                    **tally.counts(),
                    versions=[_named(name) for name in list(tally.versions)[:LISTED_VERSIONS]],
                )
                for reason, tally in self._skipped.items()
            ],
        )


def _named(name: VersionName) -> NamedVersion:
    return NamedVersion(policy=name.policy, version=name.version, run=name.run)


class Skip(Exception):
    """Some spans cannot be checked."""

    def __init__(self, reason: SkipReason, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.detail = reason, detail
