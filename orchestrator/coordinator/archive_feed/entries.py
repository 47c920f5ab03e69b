"""Turns an entry of the backlog into what the archive keeps."""

import json
from typing import Any

import numpy as np

from orchestrator.archive.episodes import EndedEpisode, EpisodeLog
from orchestrator.archive.records import EndedRollout
from orchestrator.errors import InvalidRequest, RecordLost
from orchestrator.ledger import records
from orchestrator.ledger.backlog import Entry, EpisodeEntry
from orchestrator.protocol.columns import BASIC, ID
from orchestrator.protocol.log_reader import LogReader
from orchestrator.protocol.rollouts import Rollout, Routing, Sampling


def ended_rollout(entry: Entry, model_name: str, store_id: str) -> EndedRollout:
    """This reads the rollout's log from Redis, and raises `RecordLost` if that is no longer whole."""
    if entry.envelope is None:
        raise RecordLost("Redis needed its memory")
    facts: dict[str, Any] = {
        "id": entry.id,
        "accepted_at": entry.accepted_at,
        "ended_at": entry.ended_at,
        "policy": entry.envelope.named_weights.get("policy", model_name)[:200],
        "policy_id": entry.policy_id,
        "store_id": store_id,
        "request_id": entry.alias,
        "arithmetic": entry.arithmetic,
        "error": entry.failure and _error_of(entry.failure),
    }
    try:
        rollout: Rollout = entry.envelope.arguments().seeded(entry.id)
    except InvalidRequest as error:
        facts |= {"error": error.message, "tags": entry.envelope.tags}
        return EndedRollout(**facts, settings={}, prompt_token_ids=np.empty(0, ID))
    facts |= {"settings": rollout.arguments(Sampling, Routing), "tags": rollout.tags, "episode": rollout.episode}
    facts["session_id"] = None if rollout.session_id == rollout.episode else rollout.session_id
    facts["prompt_token_ids"] = np.asarray(rollout.prompt_token_ids, ID)
    if (continues := rollout.continues).leg:
        facts |= {"id": rollout.id_in(entry.id), "leg": continues.leg, "request_id": None}
        facts["task_id"] = None if facts["id"] == entry.id else entry.id
        facts["arithmetic"] = "mixed" if continues.mixes_arithmetic else entry.arithmetic
    if entry.failure:
        return EndedRollout(**facts)
    log = LogReader(rollout.n, BASIC)
    for page in entry.pages:
        log.feed(page)
    if log.unfinished:
        raise RecordLost("Redis has lost its tokens")
    lag = None if entry.was_closed else log.version_lag
    return EndedRollout(**facts, samples=list(log.take().values()), version_lag=lag)


def ended_episode(entry: EpisodeEntry, model_name: str) -> EndedEpisode:
    entries = [one for page in entry.pages for one in page]
    if entry.settings is None or len(entries) != entry.length:
        raise RecordLost("Redis needed its memory, or has lost its log")
    log = EpisodeLog(entry.episode_id, entry.settings, entries)
    return EndedEpisode(
        task=entry.id, log=log, ended_at=entry.ended_at, expired=entry.expired, default_policy=model_name
    )


def _error_of(record: str) -> str:
    try:
        return str(records.error_of(json.loads(record)))
    except (ValueError, LookupError, TypeError):  # The record is cut short, or a stock Celery app wrote its own.
        return "the task failed"
