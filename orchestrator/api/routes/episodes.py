"""`/v1/episodes`: the trainer's side of an episode."""

import numpy as np
from fastapi import APIRouter, Request, Response

from orchestrator.api.generation.request import reply_in_parts
from orchestrator.api.http.bodies import Json, read_object
from orchestrator.api.http.context import Context
from orchestrator.api.http.replies import reply
from orchestrator.api.http.schemas import takes
from orchestrator.client import episodes
from orchestrator.protocol import json_pieces, trajectories
from orchestrator.protocol.episodes import Episode, NewEpisode

router = APIRouter()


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
    document = await services.pools.episodes.run(lambda: _document(services.client.episode_logs.read(episode_id)))
    return await reply_in_parts(services, document)


@router.delete("/v1/episodes/{episode_id}")
async def end_episode(episode_id: str, services: Context) -> Response:
    """End an episode and its running turns, and return its trajectories."""
    document = await services.pools.episodes.run(lambda: _document(services.client.episode_logs.end(episode_id)))
    return await reply_in_parts(services, document)
