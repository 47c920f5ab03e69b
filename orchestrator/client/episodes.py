"""Begins, reads and ends episodes. Their turns go through the API."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from orchestrator.client.shapes import EpisodeAddress, EpisodeResult
from orchestrator.client.submitting import Submitter
from orchestrator.protocol import trajectories
from orchestrator.protocol.episodes import BASE_PATH, Episode, EpisodeSettings, NewEpisode, id_for, new_credential


def begin(client: Submitter, api_url: str, fields: Mapping[str, Any]) -> EpisodeAddress:
    asked = NewEpisode.parse(fields)
    _, policy = client.find_policy(asked.policy)
    named = {"policy": (asked.policy or client.policy) if policy.id else None, "policy_id": policy.id}
    credential = new_credential()
    episode_id = id_for(credential)
    client.episode_logs.create(episode_id, EpisodeSettings(**asked.model_dump() | named))
    return {"id": episode_id, "base_url": api_url.rstrip("/") + BASE_PATH.format(episode_id=credential)}


def id_of(episode: str | Mapping[str, Any]) -> str:
    return episode.get("id", "") if isinstance(episode, Mapping) else episode


def as_result(episode: Episode) -> EpisodeResult:
    listed = [path.to_json(np.ndarray.tolist) for path in trajectories.paths(episode)]
    return cast(EpisodeResult, trajectories.summary(episode) | {"trajectories": listed})
