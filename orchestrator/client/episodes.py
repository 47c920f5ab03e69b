"""Begins, reads and ends episodes. Their turns go through the API."""

import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import numpy as np
from pydantic_core import from_json

from orchestrator.client.episode_shapes import EpisodeAddress, EpisodeGroup, EpisodeResult
from orchestrator.client.holds import Hold
from orchestrator.client.submitting import Submitter
from orchestrator.errors import InvalidRequest
from orchestrator.protocol import trajectories
from orchestrator.protocol.columns import ID
from orchestrator.protocol.deferred import Deferred, Later
from orchestrator.protocol.episode_settings import BASE_PATH, EpisodeSettings, NewEpisode, id_for, new_credential
from orchestrator.protocol.episodes import Episode
from orchestrator.protocol.policies import Lane, Policy
from orchestrator.protocol.rollouts import Rollout

_LISTED_AT_ONCE = 2**19
"""An episode's result lists this many numbers beyond the episode's own ids. Further lists wait until they are read."""


def begin(client: Submitter, api_url: str, fields: Mapping[str, Any]) -> EpisodeAddress | EpisodeGroup:
    """Begin an episode, or with `n` a group."""
    asked = NewEpisode.parse(fields)
    _check_sampling(client, asked)
    if asked.weight_version is None:
        return _create(client, api_url, asked, client.find_policy(asked.policy)[1], None)
    with Hold(client, asked.policy, asked.weight_version, asked.run) as hold:
        return _create(client, api_url, asked, hold.policy, hold.lane)


def _create(
    client: Submitter, api_url: str, asked: NewEpisode, policy: Policy, lane: Lane | None
) -> EpisodeAddress | EpisodeGroup:
    found = {
        "policy": (asked.policy or client.policy) if policy.id else None,
        "policy_id": policy.id,
        "run": lane and lane.version.run,  # A later run may use the label again, and the episode keeps to its weights.
        "group": uuid.uuid4().hex if asked.n else None,
    }
    settings, addresses = EpisodeSettings(**asked.model_dump() | found), list[EpisodeAddress]()
    for index in range(asked.n or 1):
        credential = new_credential()
        episode_id, own = id_for(credential), settings.model_copy(update={"index": index})
        client.episode_logs.create(episode_id, own, lane.id if lane else None)
        addresses.append({"id": episode_id, "base_url": api_url.rstrip("/") + BASE_PATH.format(episode_id=credential)})
    return {"group": settings.group, "episodes": addresses} if settings.group else addresses[0]


def _check_sampling(client: Submitter, asked: NewEpisode) -> None:
    """The trainer hears of a mistake, and not its agents. A turn lowers `max_tokens` to fit, and may truncate."""
    left_to_turns = {"max_tokens": None, "return_sampling_mask": None, "routed_experts_start": None}
    try:
        longest = client.check(Rollout.parse(asked.sampling | left_to_turns | {"prompt_token_ids": [0]})).max_model_len
        if longest and asked.sampling.get("routed_experts_start", 0) >= longest:
            raise InvalidRequest(f"routed_experts_start: no prompt is that long, with a context of {longest} tokens")
    except InvalidRequest as error:
        raise InvalidRequest(f"sampling: {error.message}", "sampling") from None


def id_of(episode: str | Mapping[str, Any]) -> str:
    return episode.get("id", "") if isinstance(episode, Mapping) else episode


def as_result(episode: Episode) -> EpisodeResult:
    """Each branch repeats its context, so the lists of many would take far more memory than the episode does."""
    room, listed, numbers = _LISTED_AT_ONCE + len(episode.ids.pool) // ID.itemsize, [], _Numbers()
    for path in trajectories.paths(episode):
        room -= path.size
        unpack = _listed if room >= 0 else numbers.listed
        later = {name: Later.of(partial(path.column, name), unpack) for name in path.names}
        trajectory = Deferred(later | path.outline() | {"messages": Later.of(path.last.messages, from_json)})
        listed.append(dict(trajectory) if room >= 0 else trajectory)
    return cast(EpisodeResult, trajectories.summary(episode, from_json) | {"trajectories": listed})


def _listed(values: Any) -> Any:
    return values.tolist()


class _Numbers:
    """Makes lists that share one object for each id, and one for the log-probability of the context."""

    def __init__(self) -> None:
        self._ids = np.empty(0, object)

    def listed(self, values: Any) -> Any:
        if not isinstance(values, np.ndarray) or values.ndim > 1 or values.itemsize == 1:
            return values.tolist()
        if values.dtype == ID:
            if len(self._ids) <= (largest := int(values.max())):
                self._ids = np.arange(largest + 1).astype(object)
            return self._ids[values].tolist()
        objects, drawn = np.empty(len(values), object), np.flatnonzero(values)
        objects.fill(0.0)
        objects[drawn] = values[drawn]
        return objects.tolist()
