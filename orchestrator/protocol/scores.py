"""What `record_scores` answers."""

from typing import TypedDict

PATIENCE = 5.0
"""Seconds for which the task waits for the archive, before it answers that the scores are not recorded yet."""
ARCHIVE_OFF = "the archive is off (--archive-bytes 0)"


class ScoresResult(TypedDict):
    """The answer of `record_scores`."""

    id: str
    recorded: bool
    """Whether the archive has the scores now."""
    reason: str | None
    """Why it does not."""


def not_recorded(rollout_id: str, reason: str) -> ScoresResult:
    return ScoresResult(id=rollout_id, recorded=False, reason=reason)
