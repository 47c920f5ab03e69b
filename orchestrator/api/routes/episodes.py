"""`/v1/episodes`: the trainer's side of an episode."""

from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from orchestrator.api.generation.request import reply_in_parts
from orchestrator.api.http.bodies import Fields, read_object
from orchestrator.api.http.context import Context, Services
from orchestrator.api.http.replies import reply
from orchestrator.api.http.schemas import InQuery, takes
from orchestrator.api.routes.rollouts import archived_episode
from orchestrator.archive.episodes import EpisodeLog
from orchestrator.client import episodes
from orchestrator.errors import NotFound
from orchestrator.protocol import trajectories
from orchestrator.protocol.episode_settings import NewEpisode, check_id
from orchestrator.protocol.episodes import Episode

router = APIRouter()


class _Reading(Fields):
    compact: bool = False
    """Sends each id once, in the episode's `token_ids`. A trajectory then has `token_ranges` of those."""


@router.post("/v1/episodes")
@takes(NewEpisode)
async def begin_episode(request: Request, services: Context) -> Response:
    """Begin an episode, and return its `id` and the `base_url` for an agent.

    With `n`, return `group` and `episodes`. The `base_url` has the address by which this caller reached the API.
    """
    fields = await read_object(request, services)
    return reply(await services.pools.episodes.run(episodes.begin, services.client, str(request.base_url), fields))


async def _reply(services: Services, read: Callable[[str], Episode], episode_id: str, query: _Reading) -> Response:
    check_id(episode_id)
    try:
        episode = await services.pools.episodes.run(read, episode_id)
    except NotFound:
        episode = await archived_episode(services, episode_id)
    document = await services.pools.episodes.run(trajectories.document, episode, query.compact)
    return await reply_in_parts(services, document)


@router.get("/v1/episodes/{episode_id}")
async def read_episode(episode_id: str, query: InQuery[_Reading], services: Context) -> Response:
    """Return an episode's trajectories and `messages` so far, from the archive once it has ended."""
    return await _reply(services, services.client.episode_logs.read, episode_id, query)


@router.delete("/v1/episodes/{episode_id}")
async def end_episode(episode_id: str, query: InQuery[_Reading], services: Context) -> Response:
    """End an episode and its running turns, and return its trajectories."""
    return await _reply(services, services.client.episode_logs.end, episode_id, query)


@router.get("/v1/episodes/{episode_id}/log", include_in_schema=False)
async def read_archived_log(episode_id: str, services: Context) -> Response:
    """The client makes the trajectories itself, from the log in which each id is stored once."""
    check_id(episode_id)
    episode = await archived_episode(services, episode_id)
    log = EpisodeLog(episode_id, episode.settings.model_dump_json(), episode.entries)
    header, packed = await services.pools.archive.run(log.pack)
    return Response(b"%b\n%b" % (header.encode(), packed), media_type="application/octet-stream")
