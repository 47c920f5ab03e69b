"""`/v1/episodes`, and the OpenAI routes at an episode's `base_url`."""

import asyncio
import uuid
from concurrent.futures import Future
from contextlib import suppress
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, Request, Response
from starlette.types import Message, Receive, Scope, Send

from orchestrator.api.generation.bodies import ChatBody, Weights
from orchestrator.api.generation.deltas import Delta
from orchestrator.api.generation.models import PIN_FIELDS, served_model
from orchestrator.api.generation.request import generate, reply_in_parts
from orchestrator.api.http.bodies import Json, read_object
from orchestrator.api.http.context import Context, Services
from orchestrator.api.http.dispatch import fleet_status
from orchestrator.api.http.replies import reply
from orchestrator.api.http.schemas import takes
from orchestrator.api.routes.chat import Chat
from orchestrator.api.routes.health import model_cards
from orchestrator.client import Client, episodes
from orchestrator.errors import Conflict, InvalidRequest, NotFound, Unavailable
from orchestrator.protocol import earlier_formats, json_pieces, trajectories
from orchestrator.protocol.episodes import BASE_PATH, Episode, EpisodeSettings, NewEpisode
from orchestrator.protocol.policies import DEFAULT
from orchestrator.protocol.state import FleetState
from orchestrator.text.model_text import ModelText
from orchestrator.text.transcript import Transcript

router = APIRouter()


class Turn(Chat):
    """A chat completion whose prompt reuses the ids of earlier turns, and whose sample the episode keeps."""

    always_parses = True
    _transcript: Transcript | None = None
    _closing: Future[None] | None = None
    is_closed = False

    def __init__(self, episode_id: str, is_trainer: bool, services: Services, body: Json) -> None:
        self._services, self._episodes = services, services.client.episodes
        self._episode = self._episodes.read_for_turn(episode_id)
        self._texts: list[str] = []
        for field in () if is_trainer else PIN_FIELDS:
            if body.get(field) not in (None, ""):
                raise InvalidRequest(f"{field}: only a caller with the trainer's access may choose the weights", field)
        super().__init__(services, _for_policy(services.client, self._episode.settings, body))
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
        self._episodes.open_turn(self._episode.id, self.task_ids[0], self._transcript.opening)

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
        answer = self._transcript.answer(self.message(whole), whole.text, self._stop(whole))
        self._episodes.close_turn(self._episode.id, self.task_ids[0], answer)


class _Delivery(Response):
    """Sends a turn's reply, and tells the turn if its end did not go out on an open connection.

    A stream's end is its last choice, since an agent may leave without reading the usage and `[DONE]`.
    """

    def __init__(self, request: Request, turn: Turn, response: Response) -> None:
        super().__init__()
        self._request, self._turn, self._response = request, turn, response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        turn, is_sent = self._turn, False

        async def watched(message: Message) -> None:
            nonlocal is_sent
            is_end = message["type"] == "http.response.body" and message.get("more_body", False) == turn.stream
            if is_sent or not (is_end and turn.is_closed):
                await send(message)
                return
            await send({**message, "body": b"", "more_body": True})  # This waits while the agent is not reading.
            is_open = not await self._request.is_disconnected()
            await send(message)
            is_sent = is_open

        try:
            await self._response(scope, receive, watched)
        finally:
            if not is_sent:
                await turn.not_sent()


def _for_policy(client: Client, settings: EpisodeSettings, body: Json) -> Json:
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


def _in_pieces(column: np.ndarray) -> object:
    return json_pieces.array(len(column), column.__getitem__)


def _document(episode: Episode) -> Json:
    """Trajectories repeat each other's context, so each is only made as it is sent."""
    paths = trajectories.paths(episode)
    listed = json_pieces.array(
        len(paths), lambda rows: [path.to_json(_in_pieces) for path in paths[rows]], json_pieces.PIECE_ITEMS
    )
    return trajectories.summary(episode) | {"trajectories": listed}


@router.post("/v1/episodes")
@takes(NewEpisode)
async def begin_episode(request: Request, services: Context) -> Response:
    """Begin an episode, and return its `id` and the `base_url` for an agent.

    The `base_url` has the address by which this caller reached the API.
    """
    fields = await read_object(request, services)
    return reply(await services.pools.episodes.run(episodes.begin, services.client, str(request.base_url), fields))


@router.get("/v1/episodes/{episode_id}")
async def read_episode(episode_id: str, services: Context) -> Response:
    """Return an episode's trajectories so far."""
    document = await services.pools.episodes.run(lambda: _document(services.client.episodes.read(episode_id)))
    return await reply_in_parts(services, document)


@router.delete("/v1/episodes/{episode_id}")
async def end_episode(episode_id: str, services: Context) -> Response:
    """End an episode and its running turns, and return its trajectories."""
    document = await services.pools.episodes.run(lambda: _document(services.client.episodes.end(episode_id)))
    return await reply_in_parts(services, document)


async def _agents_episode(episode_id: str, request: Request, services: Context) -> str:
    """Return the episode's id, which the access middleware has put in the place of the path's credential."""
    if not (getattr(request.state, "is_agent", False) or earlier_formats.lacks_credential(episode_id)):
        raise NotFound("an episode takes turns only at its base_url, which its id does not give")
    if not services.client.episodes.is_recent(episode_id):  # A stranger is refused before any body is read.
        await services.pools.episodes.run(services.client.episodes.read_for_turn, episode_id)
    return episode_id


_AgentsEpisode = Annotated[str, Depends(_agents_episode)]


@router.post(BASE_PATH + "/chat/completions")
@takes(ChatBody)
async def turn(episode: _AgentsEpisode, request: Request, services: Context) -> Response:
    """Sample one turn of an episode, at its `base_url`.

    `n` above 1 and token ids are refused.
    """
    turns: list[Turn] = []  # A request is read again after its adapter has been loaded.

    def read(services: Services, body: Json) -> Turn:
        turns.append(Turn(episode, getattr(request.state, "is_trainer", False), services, body))
        return turns[-1]

    try:
        response = await generate(request, services, read)
    except Exception:
        if turns:
            await turns[-1].not_sent()
        raise
    return _Delivery(request, turns[-1], response)


async def _model_card(episode_id: str, services: Services) -> Json:
    def find_name() -> str:
        settings = services.client.episodes.read_for_turn(episode_id).settings
        return served_model(services.client, Weights.parse(_for_policy(services.client, settings, {}))).name

    name = await services.pools.episodes.run(find_name)
    cards = model_cards(await fleet_status(services))
    return next((card for card in cards if card["id"] == name), cards[0] | {"id": name})


@router.get(BASE_PATH + "/models")
async def episode_models(episode: _AgentsEpisode, services: Context) -> Response:
    """List the episode's policy as the only model, at its `base_url`."""
    return reply({"object": "list", "data": [await _model_card(episode, services)]})


@router.get(BASE_PATH + "/models/{name:path}")
async def episode_model(episode: _AgentsEpisode, name: str, services: Context) -> Response:
    """Describe the episode's policy under any name, at its `base_url`."""
    return reply(await _model_card(episode, services))
