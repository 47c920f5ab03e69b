"""The routes at an episode's `base_url`."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from starlette.types import Message, Receive, Scope, Send

from orchestrator.api.generation.bodies import ChatBody, Weights
from orchestrator.api.generation.models import served_model
from orchestrator.api.generation.request import generate
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.context import Context, Services
from orchestrator.api.http.dispatch import fleet_status
from orchestrator.api.http.replies import reply
from orchestrator.api.http.schemas import takes
from orchestrator.api.routes.health import model_cards
from orchestrator.api.routes.translated import MESSAGES, RESPONSES, Api, Translated
from orchestrator.api.routes.turn import Turn, count_tokens, for_policy
from orchestrator.api.translators.messages_request import MessagesBody
from orchestrator.api.translators.responses_request import ResponsesBody
from orchestrator.errors import NotFound
from orchestrator.protocol import earlier_formats
from orchestrator.protocol.episode_settings import BASE_PATH

router = APIRouter()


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


async def _agents_episode(episode_id: str, request: Request, services: Context) -> str:
    """Return the episode's id, which the access middleware has put in the place of the path's credential."""
    if not (getattr(request.state, "is_agent", False) or earlier_formats.lacks_credential(episode_id)):
        raise NotFound("an episode takes turns only at its base_url, which its id does not give")
    if not services.client.episode_logs.is_recent(episode_id):  # A stranger is refused before any body is read.
        await services.pools.episodes.run(services.client.episode_logs.read_for_turn, episode_id)
    return episode_id


_AgentsEpisode = Annotated[str, Depends(_agents_episode)]


class _TranslatedTurn(Translated, Turn):
    pass


async def _take_turn(episode: str, request: Request, services: Services, api: Api | None = None) -> Response:
    turns: list[Turn] = []  # A request is read again after its adapter has been loaded.
    known = episode, getattr(request.state, "is_trainer", False)
    read_turn = api.reader(partial(_TranslatedTurn, *known)) if api else partial(Turn, *known)

    def read(services: Services, body: Json) -> Turn:
        turns.append(read_turn(services, body))
        return turns[-1]

    try:
        response = await generate(request, services, read)
    except Exception:
        if turns:
            await turns[-1].not_sent()
        raise
    return _Delivery(request, turns[-1], response)


@router.post(BASE_PATH + "/chat/completions")
@takes(ChatBody)
async def turn(episode: _AgentsEpisode, request: Request, services: Context) -> Response:
    """Sample one turn of an episode, at its `base_url`.

    `n` above 1 and token ids are refused.
    """
    return await _take_turn(episode, request, services)


@router.post(BASE_PATH + "/responses")
@takes(ResponsesBody)
async def responses_turn(episode: _AgentsEpisode, request: Request, services: Context) -> Response:
    """Sample one turn of an episode through the Responses API."""
    return await _take_turn(episode, request, services, RESPONSES)


@router.post(BASE_PATH + "/messages")
@takes(MessagesBody)
async def messages_turn(episode: _AgentsEpisode, request: Request, services: Context) -> Response:
    """Sample one turn of an episode through the Messages API."""
    return await _take_turn(episode, request, services, MESSAGES)


@router.post(BASE_PATH + "/messages/count_tokens")
@takes(MessagesBody)
async def count_turn_tokens(episode: _AgentsEpisode, request: Request, services: Context) -> Response:
    """Return the `input_tokens` that a request to the Messages API would have as the episode's next turn."""
    return reply({"input_tokens": await MESSAGES.count_tokens(request, services, partial(count_tokens, episode))})


async def _model_card(episode_id: str, services: Services) -> Json:
    def find_name() -> str:
        settings = services.client.episode_logs.read_for_turn(episode_id).settings
        return served_model(services.client, Weights.parse(for_policy(services.client, settings, {}))).name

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
