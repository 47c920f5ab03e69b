"""One turn of an episode."""

import asyncio
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress

from pydantic_core import to_json
from xxhash import xxh3_64_hexdigest

from orchestrator.api.generation import places, turn_sampling
from orchestrator.api.generation.deltas import Delta
from orchestrator.api.generation.models import PIN_FIELDS
from orchestrator.api.generation.turn_experts import TurnExperts
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.context import Services
from orchestrator.api.routes.chat import Chat
from orchestrator.client import Client
from orchestrator.errors import Conflict, InvalidRequest, Unavailable
from orchestrator.protocol.columns import EXPERTS, MASKS
from orchestrator.protocol.episode_settings import TURN_SAMPLING, EpisodeSettings
from orchestrator.protocol.episodes import Asked, Episode
from orchestrator.protocol.log_reader import LogReader
from orchestrator.protocol.policies import DEFAULT
from orchestrator.protocol.state import FleetState
from orchestrator.text.model_text import ModelText, read_options
from orchestrator.text.transcript import Transcript


class Turn(Chat):
    """A chat completion whose prompt reuses the ids of earlier turns, and whose sample the episode keeps."""

    always_parses = True
    _transcript: Transcript | None = None
    _unopened: tuple[Episode, Asked] | None = None
    """A turn lets go of these once it is in the episode's log, since thousands of turns may wait at once."""
    _closing: Future[None] | None = None
    _experts: TurnExperts | None = None
    is_closed = False

    def __init__(self, episode_id: str, is_trainer: bool, services: Services, body: Json) -> None:
        self._services, self._episodes, self._episode_id = services, services.client.episode_logs, episode_id
        episode = self._episodes.read_for_turn(episode_id)
        self._unopened, settings = (episode, Asked()), episode.settings
        self._texts: list[str] = []
        for field in () if is_trainer or settings.weight_version else PIN_FIELDS:
            if body.get(field) not in (None, ""):
                raise InvalidRequest(f"{field}: only a caller with the trainer's access may choose the weights", field)
        body = for_policy(services.client, settings, places.with_metadata(body))
        super().__init__(services, turn_sampling.overridden(body, settings.sampling))
        self._hidden = (
            set() if self.rollouts[0].return_sampling_mask and body.get("return_sampling_mask") else {MASKS.name}
        )
        """The columns that the agent did not ask for are only for the trajectory."""
        self.rollouts = [turn_sampling.for_episode(services.client, self.rollouts[0], episode)]
        if self._options.request_id and not is_trainer:
            # The agent's choice may be the name by which another rollout is aborted and scored.
            self.aliases = [uuid.uuid4().hex]
        if self.rollouts[0].weight_version and settings.max_version_lag is not None:
            raise InvalidRequest("weight_version: the episode's max_version_lag cannot count a pin", "weight_version")
        if self.rollouts[0].n > 1:
            raise InvalidRequest("n: a turn has one sample; send several requests, which may run at once", "n")
        if self._transcript is None:
            raise InvalidRequest("prompt_token_ids: an episode makes the ids itself; send messages", "prompt_token_ids")
        if self.rollouts[0].return_routed_experts:
            self._plan_experts(self._transcript.opening.parent, body)

    def _plan_experts(self, parent: str | None, body: Json) -> None:
        assert self._unopened
        (episode, asked), (rollout,) = self._unopened, self.rollouts
        self._experts = experts = TurnExperts(self._services.client, episode, parent, asked.thread, rollout)
        self.rollouts = [rollout.model_copy(update={"routed_experts_start": experts.start})]
        self._unopened = episode, asked._replace(experts_lender=experts.lender)
        if body.get("return_routed_experts") or body.get("routed_experts_prompt_start") is not None:
            experts.prepare_reply(self._services.client, episode.id)
        else:
            self._hidden.add(EXPERTS.name)

    def prompt_ids(self, body: Json, text: ModelText) -> Sequence[int]:
        assert self._unopened
        episode, _ = self._unopened
        self._transcript = Transcript(text, body, episode)
        self._unopened = episode, _asked(body)
        return self._transcript.prompt_ids

    def rollout_fields(self, body: Json) -> Json:
        assert self._unopened
        episode, _ = self._unopened
        fields: Json = {"session_id": episode.id, "episode": episode.id}
        if isinstance(own := body.get("tags") or {}, dict):  # The rollout's check refuses anything else.
            fields["tags"] = own | episode.settings.tags
        if episode.settings.priority is not None:
            fields["priority"] = episode.settings.priority
        if (lag := episode.settings.max_version_lag) is not None:
            fields |= {
                "max_version_lag": lag,
                "continues": {"first_commit": self._episodes.first_commit(episode)},
            }
        return fields

    def accepted(self) -> None:
        assert self._transcript and self._unopened
        (episode, asked), self._unopened = self._unopened, None
        rollout = self.rollouts[0].seeded(self.task_ids[0])
        if self._experts:
            rollout = rollout.model_copy(update={"routed_experts_start": self._experts.kept_from})
        asked = asked._replace(sampling=rollout.model_dump_json(include=TURN_SAMPLING, exclude_defaults=True).encode())
        self._episodes.open_turn(episode, self.task_ids[0], self._transcript.opening, asked)

    def deltas(self, prompt: int, log: LogReader) -> Iterator[Delta]:
        for delta in super().deltas(prompt, log):
            if MASKS.name in self._hidden:
                delta.tokens.columns.pop(MASKS.name, None)
            if delta.experts and self._experts and EXPERTS.name not in self._hidden:
                delta = delta._replace(experts=self._experts.for_reply(delta.experts))
            yield delta

    def choice(self, delta: Delta) -> Json:
        return {name: value for name, value in super().choice(delta).items() if name not in self._hidden}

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
            await self._services.pools.submit.run(self._episodes.unanswer_turn, self._episode_id, self.task_ids[0])

    def _close(self, whole: Delta) -> None:
        assert self._transcript
        answer = self._transcript.answer(message := self.message(whole), whole.text, self._stop(whole))
        self._episodes.close_turn(self._episode_id, self.task_ids[0], answer, to_json(message))


def count_tokens(episode_id: str, services: Services, body: Json) -> int:
    """Return the length of the prompt that a chat would have as the episode's next turn."""
    episode = services.client.episode_logs.read_for_turn(episode_id)
    return len(Transcript(services.client.text().for_agents.for_counting, body, episode).prompt_ids)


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

    def key_in(state: FleetState | None) -> str | None:
        """The policy is found by its id, since it has another name at a policy's address."""
        if state is None:
            return settings.policy or DEFAULT
        return next((key for key, policy in state.policies.items() if policy.id == settings.policy_id), None)

    # The policy may be newer than the snapshot.
    if (key := key_in(state := client.snapshot().state)) is None and (
        key := key_in(state := client.fleet.state())
    ) is None:
        raise Conflict(f"the episode's policy {settings.policy!r} has been dropped", "policy")
    for field in ("model", "policy", "lora_path"):
        if state and isinstance(name := body.get(field), str) and name not in (DEFAULT, key) and name in state.policies:
            raise InvalidRequest(f"{field}: the episode is not for the policy {name!r}; begin one that is", field)
    if body.get("max_version_lag") is not None and settings.max_version_lag is not None:
        raise InvalidRequest("max_version_lag: the episode has its own", "max_version_lag")
    pin = {field: getattr(settings, field) for field in PIN_FIELDS} if settings.weight_version else {}
    return body | {"model": key, "policy": None, "lora_path": None} | pin
