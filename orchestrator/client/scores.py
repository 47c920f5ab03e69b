"""Sends `record_scores`. Whatever is wrong with the archive, its caller gets an answer soon, and no exception."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np

from orchestrator.client.handle import Handle, new_task_id
from orchestrator.client.prompts import plain
from orchestrator.client.submitting import Submitter
from orchestrator.errors import InvalidRequest, NotFound, Unavailable
from orchestrator.protocol.operations import RECORD_SCORES, RecordScores
from orchestrator.protocol.scores import ARCHIVE_OFF, PATIENCE, ScoresResult, not_recorded

Scorable = str | Handle[Any] | Mapping[str, Any]
"""A rollout's id, handle or result, an episode's id, address or result, or a group of episodes."""
Scores = Mapping[str, Sequence[float] | np.ndarray | float]

MAX_WAIT = 2 * PATIENCE
"""The coordinator answers sooner than this, unless it has died or has a long queue of scores."""
QUEUED = "the scores are queued"
KEPT = "this process keeps the scores, and sends them when it can"
NO_ANSWER = f"the coordinator has not answered; {QUEUED}"


def id_of(rollout: Scorable) -> str:
    found = rollout.get("id", rollout.get("group")) if isinstance(rollout, Mapping) else getattr(rollout, "id", rollout)
    if not isinstance(found, str):
        raise InvalidRequest("rollout: give an id, a handle, or a result or an episode with its `id`", "rollout")
    return found


def send(
    client: Submitter, task_id: str, arguments: Mapping[str, Any], *, wait: bool
) -> Handle[ScoresResult] | ScoresResult:
    """Return the task's handle if it is worth waiting for, and otherwise the answer. Raise if Redis cannot take it."""
    rollout_id, fleet = arguments["id"], client.snapshot()
    if not fleet.archive["max_bytes"]:
        return not_recorded(rollout_id, ARCHIVE_OFF)
    handle = client.submit(RECORD_SCORES, arguments, task_id=task_id)
    with suppress(Unavailable):
        handle.discard()  # The record's short life begins when the task has ended.
    if not fleet.has_leader:
        return not_recorded(rollout_id, f"no coordinator is running; {QUEUED}")
    return cast("Handle[ScoresResult]", handle) if wait else not_recorded(rollout_id, QUEUED)


def arguments_of(rollout_id: str, scores: object, sender_run: int | None) -> dict[str, Any]:
    return RecordScores.parse({"id": rollout_id, "scores": scores, "sender_run": sender_run}).model_dump(
        exclude_unset=True
    )


def answer(rollout_id: str, sent: Handle[ScoresResult] | ScoresResult) -> ScoresResult:
    try:
        return sent.result(MAX_WAIT) if isinstance(sent, Handle) else sent
    except TimeoutError:
        return not_recorded(rollout_id, NO_ANSWER)
    except Unavailable as error:
        return not_recorded(rollout_id, error.message)


def record(
    client: Submitter, rollout: Scorable, scores: Scores, *, wait: bool, sender_run: int | None = None
) -> ScoresResult:
    rollout_id, given = id_of(rollout), plain(scores)
    if isinstance(given, dict):
        given = {name: _as_numbers(numbers) for name, numbers in given.items()}
    arguments = arguments_of(rollout_id, given, sender_run)
    if isinstance(rollout, Mapping) and "id" not in rollout and "episodes" in rollout:
        return _record_each(client, rollout["episodes"], arguments, wait=wait)
    sent = client.outbox.send(partial(send, client, new_task_id(), arguments, wait=wait))
    if sent is None:
        return not_recorded(rollout_id, f"{client.outbox.cause}; {KEPT}")
    try:
        return answer(rollout_id, sent)
    except NotFound as error:
        if isinstance(rollout, str):
            raise
        return not_recorded(rollout_id, error.message)  # The rollout did exist, so this is not the caller's mistake.


def _record_each(
    client: Submitter, episodes: Sequence[Scorable], arguments: Mapping[str, Any], *, wait: bool
) -> ScoresResult:
    """The archive knows a group by its id only once all its episodes have ended, and these need not have."""
    scores, run = arguments["scores"], arguments.get("sender_run")
    for name, numbers in scores.items():
        if len(numbers) != len(episodes):
            raise InvalidRequest(f"{name}: {len(numbers)} numbers for {len(episodes)} episodes", name)
    reason = None
    for place, episode in enumerate(episodes):
        own = {name: numbers[place] for name, numbers in scores.items()}
        # After one answer that was not a success, the others are not worth a wait.
        result = record(client, episode, own, wait=wait and not reason, sender_run=run)
        reason = reason or result["reason"]
    return ScoresResult(id=arguments["id"], recorded=not reason, reason=reason)


def _as_numbers(given: object) -> list[object]:
    """A lone number scores a lone sample, and `True` counts as 1."""
    return [float(one) if isinstance(one, bool) else one for one in (given if isinstance(given, list) else [given])]
