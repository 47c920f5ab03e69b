"""One turn of an episode."""

import asyncio
import uuid
from concurrent.futures import Future
from contextlib import suppress

from pydantic_core import to_json
from xxhash import xxh3_64_hexdigest

from orchestrator.api.generation.deltas import Delta
from orchestrator.api.generation.models import PIN_FIELDS
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.context import Services
from orchestrator.api.routes.chat import Chat
from orchestrator.client import Client
from orchestrator.errors import Conflict, InvalidRequest, Unavailable
from orchestrator.protocol.episodes import TURN_SAMPLING, Asked, EpisodeSettings
from orchestrator.protocol.policies import DEFAULT
from orchestrator.protocol.state import FleetState
from orchestrator.text.model_text import ModelText, read_options
from orchestrator.text.transcript import Transcript


class Turn(Chat):
    """A chat completion whose prompt reuses the ids of earlier turns, and whose sample the episode keeps."""

    always_parses = True
    _transcript: Transcript | None = None
    _closing: Future[None] | None = None
    is_closed = False

    def __init__(self, episode_id: str, is_trainer: bool, services: Services, body: Json) -> None:
        self._services, self._episodes = services, services.client.episode_logs
        self._episode = self._episodes.read_for_turn(episode_id)
        self._texts: list[str] = []
        for field in () if is_trainer else PIN_FIELDS:
            if body.get(field) not in (None, ""):
                raise InvalidRequest(f"{field}: only a caller with the trainer's access may choose the weights", field)
        super().__init__(services, for_policy(services.client, self._episode.settings, body))
        if self._options.request_id and not is_trainer:
            # The agent's choice may be the name by which another rollout is aborted and scored.
            self.aliases = [uuid.uuid4().hex]
        if self.rollouts[0].weight_version and self._episode.settings.max_version_lag is not None:
            raise InvalidRequest("weight_version: the episode's max_version_lag cannot count a pin", "weight_version")
        if self.rollouts[0].n > 1:
            raise InvalidRequest("n: a turn has one sample; send several requests, which may run at once", "n")
        if self._transcript is None:
            raise InvalidRequest("prompt_token_ids: an episode makes the ids itself; send messages", "prompt_token_ids")

    def prompt_ids(self, body: Json, text: ModelText) -> list[int]:
        self._transcript = Transcript(text, body, self._episode)
        self._chat = _asked(body)
        return self._transcript.prompt_ids

    def rollout_fields(self, body: Json) -> Json:
        fields: Json = {"session_id": self._episode.id, "episode": self._episode.id}
        if isinstance(own := body.get("tags") or {}, dict):  # The rollout's check refuses anything else.
            fields["tags"] = own | self._episode.settings.tags
        if (lag := self._episode.settings.max_version_lag) is not None:
            fields |= {
                "max_version_lag": lag,
                "continues": {"first_commit": self._episodes.first_commit(self._episode)},
            }
        return fields

    def accepted(self) -> None:
        assert self._transcript
        rollout = self.rollouts[0].seeded(self.task_ids[0]).settled(self._services.client.snapshot().logprobs_mode)
        sampling = rollout.model_dump_json(include=TURN_SAMPLING, exclude_defaults=True).encode()
        asked = self._chat._replace(sampling=sampling)
        self._episodes.open_turn(self._episode, self.task_ids[0], self._transcript.opening, asked)

    async def before_sending(self, delta: Delta) -> None:
        """The episode has the turn before the agent sees its end, so the next turn finds it on any API process."""
        self._texts.append(delta.text)
        if delta.finish_reason:
            whole = delta._replace(text="".join(self._texts))
            self._closing = self._services.pools.submit.start(lambda: self._close(whole))
            await asyncio.wrap_future(self._closing)
            self.is_closed = True

    async def not_sent(self) -> None:
        """Take back the answer, if the episode has one or is just being given it."""
        if self._closing is None or self._closing.cancelled():
            return
        await asyncio.gather(asyncio.wrap_future(self._closing), return_exceptions=True)
        with suppress(Unavailable):
            await self._services.pools.submit.run(self._episodes.unanswer_turn, self._episode.id, self.task_ids[0])

    def _close(self, whole: Delta) -> None:
        assert self._transcript
        answer = self._transcript.answer(message := self.message(whole), whole.text, self._stop(whole))
        self._episodes.close_turn(self._episode.id, self.task_ids[0], answer, to_json(message))


def count_tokens(episode_id: str, services: Services, body: Json) -> int:
    """Return the length of the prompt that a chat would have as the episode's next turn."""
    episode = services.client.episode_logs.read_for_turn(episode_id)
    return len(Transcript(services.client.text().for_agents, body, episode).prompt_ids)


def _asked(body: Json) -> Asked:
    messages = body["messages"]
    first_user = next((place for place, message in enumerate(messages) if message["role"] == "user"), 0)
    return Asked(
        tools=to_json(body.get("tools"), inf_nan_mode="null"),
        messages=to_json(messages, inf_nan_mode="null"),
        thread=xxh3_64_hexdigest(to_json(messages[: first_user + 1])),
        is_prefilled=read_options(body).continue_final_message,
    )


def for_policy(client: Client, settings: EpisodeSettings, body: Json) -> Json:
    """The episode chooses the weights. An agent may call its model anything but the name of another policy."""
    key, state = settings.policy or DEFAULT, client.snapshot().state

    def lacks_policy(state: FleetState | None) -> bool:
        return state is not None and (key not in state.policies or state.policies[key].id != settings.policy_id)

    # The policy may be newer than the snapshot.
    if lacks_policy(state) and lacks_policy(state := client.fleet.state()):
        raise Conflict(f"the episode's policy {key!r} has been dropped", "policy")
    for field in ("model", "policy", "lora_path"):
        if state and isinstance(name := body.get(field), str) and name not in (DEFAULT, key) and name in state.policies:
            raise InvalidRequest(f"{field}: the episode is not for the policy {name!r}; begin one that is", field)
    if body.get("max_version_lag") is not None and settings.max_version_lag is not None:
        raise InvalidRequest("max_version_lag: the episode has its own", "max_version_lag")
    return body | {"model": key, "policy": None, "lora_path": None}
