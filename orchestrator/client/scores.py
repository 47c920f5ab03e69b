"""Sends `record_scores`. Whatever is wrong with the archive, its caller gets an answer soon, and no exception."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np

from orchestrator.client.handle import Handle
from orchestrator.client.prompts import plain
from orchestrator.client.tasks import TaskClient
from orchestrator.errors import InvalidRequest, NotFound, Overloaded, Unavailable
from orchestrator.protocol.operations import RECORD_SCORES, RecordScores
from orchestrator.protocol.scores import ARCHIVE_OFF, PATIENCE, ScoresResult, not_recorded

Scorable = str | Handle[Any] | Mapping[str, Any]
"""A rollout's id, handle or result, or an episode's id, address or result."""
Scores = Mapping[str, Sequence[float] | np.ndarray | float]

MAX_WAIT = 2 * PATIENCE
"""The coordinator answers sooner than this, unless it has died or has a long queue of scores."""
QUEUED = "the scores are queued"
NO_ANSWER = f"the coordinator has not answered; {QUEUED}"


def id_of(rollout: Scorable) -> str:
    found = rollout.get("id") if isinstance(rollout, Mapping) else getattr(rollout, "id", rollout)
    if not isinstance(found, str):
        raise InvalidRequest("rollout: give an id, a handle, or a result or an episode with its `id`", "rollout")
    return found


def send(client: TaskClient, rollout_id: str, scores: object, *, wait: bool) -> Handle[ScoresResult] | ScoresResult:
    """Return the task's handle if it is worth waiting for, and otherwise the answer."""
    arguments = {"id": rollout_id, "scores": scores}
    RecordScores.parse(arguments)
    try:
        fleet = client.snapshot()
        if not fleet.archive["max_bytes"]:
            return not_recorded(rollout_id, ARCHIVE_OFF)
        handle = client.submit(RECORD_SCORES, arguments)
    except (Overloaded, Unavailable) as error:
        return not_recorded(rollout_id, error.message)
    with suppress(Unavailable):
        handle.discard()  # The record's short life begins when the task has ended.
    if not fleet.has_leader:
        return not_recorded(rollout_id, f"no coordinator is running; {QUEUED}")
    return cast("Handle[ScoresResult]", handle) if wait else not_recorded(rollout_id, QUEUED)


def record(client: TaskClient, rollout: Scorable, scores: Scores, *, wait: bool) -> ScoresResult:
    rollout_id, given = id_of(rollout), plain(scores)
    if isinstance(given, dict):
        given = {name: _as_numbers(numbers) for name, numbers in given.items()}
    sent = send(client, rollout_id, given, wait=wait)
    try:
        return sent.result(MAX_WAIT) if isinstance(sent, Handle) else sent
    except TimeoutError:
        return not_recorded(rollout_id, NO_ANSWER)
    except Unavailable as error:
        return not_recorded(rollout_id, error.message)
    except NotFound as error:
        if isinstance(rollout, str):
            raise
        return not_recorded(rollout_id, error.message)  # The rollout did exist, so this is not the caller's mistake.


def _as_numbers(given: object) -> list[object]:
    """A lone number scores a lone sample, and `True` counts as 1."""
    return [float(one) if isinstance(one, bool) else one for one in (given if isinstance(given, list) else [given])]
