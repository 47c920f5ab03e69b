"""What an audit answers."""

from typing import Literal, TypedDict

LISTED_VERSIONS = 10

SkipReason = Literal[
    "not_kept",
    "stale_kv",
    "no_room",
    "load_failed",
    "never_published",
    "score_failed",
    "arithmetic",
    "refused",
    "evicted",
    "paused",
    "asleep",
    "no_worker",
    "busy",
    "timeout",
]
FAULTS: tuple[SkipReason, ...] = ("load_failed", "never_published", "score_failed")
"""These say that something is wrong with a version, so they fail the audit."""


class Counts(TypedDict):
    rollouts: int
    samples: int
    tokens: int


class NamedVersion(TypedDict):
    policy: str
    version: str
    run: int


class Difference(NamedVersion):
    """One token's log-probability, as it was archived and as it is now."""

    id: str
    sample: int
    position: int
    token_id: int
    archived: float
    rescored: float | None
    """`None` means that the version could not have drawn this token under the sample's settings."""


class Figures(TypedDict):
    checked: Counts
    different: Counts
    largest_difference: float | None
    """`None` if nothing was checked, or if it is infinite because a token could not have been drawn."""


class VersionFindings(NamedVersion, Figures):
    reloaded: bool
    """Whether the workers read all its weights from the store again, and did not use a copy that they had."""


class Skipped(Counts):
    reason: SkipReason
    detail: str
    versions: list[NamedVersion]
    """The first `LISTED_VERSIONS`."""


class AuditResult(Figures):
    passed: bool
    """Some token was checked, none differs by more than `tolerance`, and none was skipped for one of `FAULTS`."""
    tolerance: float
    worst: Difference | None
    """Where the largest difference is, unless that is 0."""
    versions: list[VersionFindings]
    skipped: list[Skipped]
