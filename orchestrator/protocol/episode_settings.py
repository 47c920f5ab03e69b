"""How an episode is named and reached, and what its trainer decides for every turn."""

import re
import secrets
import uuid
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from orchestrator.errors import InvalidRequest, NotFound
from orchestrator.protocol.constraints import respelled
from orchestrator.protocol.rollouts import MAX_SAMPLES, Integer, Label, Name, Priority, Sampling, Tags, WeightsChoice

BASE_PATH = "/v1/episodes/{episode_id}/v1"
"""A `base_url` has the credential in place of the id. It ends in `/v1`, because some clients insist on that."""
CREDENTIAL = "agent-[0-9a-f]+"

TURN_SAMPLING = set(Sampling.model_fields) - {"n", "logprobs", "prompt_logprobs", "fallback_logprobs_mode"}
"""The sampling fields that a trainer may set for an episode, and that each turn of a trajectory has."""


def new_credential() -> str:
    return f"agent-{secrets.token_hex(24)}"


def id_for(credential: str) -> str:
    """An episode's id is a hash of its credential. So the credential is stored nowhere, and any API can check it."""
    return uuid.uuid5(uuid.NAMESPACE_URL, credential).hex


def check_id(episode_id: object) -> None:
    """The error does not quote it, since it may be a `base_url` given by mistake."""
    if not (isinstance(episode_id, str) and re.fullmatch("[0-9a-f]{32}", episode_id)):
        raise NotFound("no episode has this id; an id is 32 hexadecimal digits")


def _checked_sampling(given: object) -> dict[str, Any]:
    """Only the fields that were given stay, since a default must not win over what the agent sends."""
    if not isinstance(given, Mapping):
        raise ValueError("give an object of sampling fields")
    try:
        sampling = Sampling.parse(respelled(given))
    except InvalidRequest as error:
        raise ValueError(error.message) from None
    if others := sampling.model_fields_set.difference(TURN_SAMPLING):
        raise ValueError(f"{min(others)} is not a setting of a turn")
    return sampling.model_dump(exclude_unset=True)


class NewEpisode(WeightsChoice):
    policy: Name | None = None
    """The policy that draws every turn. Without it, that is the default policy."""
    weight_version: Label | None = None
    """The served version or a pinned one, which then draws every turn, even across an update."""
    sampling: Annotated[dict[str, Any], BeforeValidator(_checked_sampling)] = Field(default={})
    """Sampling fields for every turn, each of which wins over what the agent sends."""
    tags: Tags = Field(default={})
    """Up to 64 names, each with a text, which every turn has in the archive."""
    max_version_lag: Integer | None = Field(default=None, ge=0, lt=2**31)
    """The most updates that the episode's tokens may span. Beyond that a turn ends as `abort`, with `stale`."""
    priority: Priority | None = None
    """The priority of every turn, which wins over what the agent sends. Lower starts first."""
    n: Integer | None = Field(default=None, ge=1, le=MAX_SAMPLES)
    """Begins a group of this many episodes, which are compared as a rollout's samples are."""

    @model_validator(mode="after")
    def _a_pin_has_no_lag(self) -> Self:
        if self.weight_version is not None and self.max_version_lag is not None:
            raise ValueError("max_version_lag: one weight_version draws every turn, so there is no lag to bound")
        return self


class EpisodeSettings(NewEpisode):
    policy_id: str
    """A policy's name may be dropped and used afresh. Its id tells the two apart."""
    group: str | None = None
    index: int = 0
    """Its place in its group."""
