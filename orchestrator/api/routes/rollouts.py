"""`GET /v1/rollouts` and `GET /v1/episodes`, which read the archive from the coordinator's disk."""

import asyncio
import time
from contextlib import suppress
from itertools import count
from typing import Literal

from fastapi import APIRouter, Response

from orchestrator.api.generation.request import reply_in_parts
from orchestrator.api.http.bodies import Fields
from orchestrator.api.http.context import Context, Services
from orchestrator.api.http.schemas import InQuery
from orchestrator.archive import documents
from orchestrator.archive.addressed import AddressedReader
from orchestrator.archive.database import archive_path, is_there
from orchestrator.archive.query import Cursor, EpisodeQuery, Query
from orchestrator.archive.reader import Reader
from orchestrator.archive.records import Kind
from orchestrator.errors import Unavailable
from orchestrator.ledger.backlog import ArchiveState
from orchestrator.protocol.episodes import Episode

_MOST_LAG = 10.0
"""A read does not wait for an archive that is more than this many seconds behind."""

router = APIRouter()


def archive_of(services: Services) -> Reader:
    """Return the archive's reader. This and its calls block, so they belong in `services.pools.archive`."""
    path, address = archive_path(services.connection.data_dir), services.address
    return AddressedReader(path, address) if address else Reader(path)


def _state(services: Services, hurry: bool) -> ArchiveState | None:
    """Return `None` while Redis is unavailable, since the archive's file can still be read."""
    with suppress(Unavailable):
        state = services.client.fleet.snapshot().archive
        if hurry and state["backlog"]:
            services.client.fleet.hurry_archiver()
        return state
    return None


async def _catch_up(services: Services) -> None:
    """Wait for the rollouts that have ended so far, so that a caller finds the one whose result it has just got."""
    start, path = time.monotonic(), archive_path(services.connection.data_dir)
    for attempt in count():
        waited = time.monotonic() - start
        state = await services.pools.archive.run(_state, services, not attempt)
        if state is None or state["error"] or not (state["backlog"] and waited <= state["lag_seconds"] < _MOST_LAG):
            break
        await asyncio.sleep(min(0.003 * (attempt + 1), 0.04))
    if state and state["rollouts"] and not await services.pools.archive.run(is_there, path):
        raise Unavailable(
            f"this API finds no archive at {path}; unless it was just removed, use the coordinator's --data-dir"
        )


async def archived_episode(services: Services, episode_id: str) -> Episode:
    """Return an episode that Redis has forgotten, or raise `NotFound`."""
    await _catch_up(services)
    return await services.pools.archive.run(lambda: archive_of(services).episode(episode_id))


class _View(Fields):
    view: Literal["ids", "text"] = "ids"
    """`text` adds the text of the prompt and of each sample, also as `prompt_pieces` and `pieces`, token by token."""


class _List(Query):
    view: Literal["ids", "text", "summary"] = "ids"
    """`text` adds the text of the prompt and of each sample. `summary` has lengths and previews in place of tokens."""


class _EpisodeList(EpisodeQuery):
    view: Literal["whole", "messages", "groups"] = "whole"
    """`messages` leaves out the trajectories. `groups` lists a summary of each group, with its episodes as samples."""

    @property
    def kind(self) -> Kind:
        return "groups" if self.view == "groups" else "episodes"


@router.get("/v1/episodes")
async def list_episodes(query: InQuery[_EpisodeList], services: Context) -> Response:
    """Return `{episodes, next}`: a page of the archived episodes that pass every filter."""
    if Cursor.parse(query.after or "") is None:
        await _catch_up(services)

    def read() -> documents.Json:
        if query.view == "groups":
            return documents.summaries(
                archive_of(services).summaries(query), services.client.text().tokenizer, "groups"
            )
        return documents.episodes(archive_of(services).episodes(query), with_trajectories=query.view == "whole")

    return await reply_in_parts(services, await services.pools.archive.run(read))


@router.get("/v1/rollouts")
async def list_rollouts(query: InQuery[_List], services: Context) -> Response:
    """Return `{rollouts, next}`: a page of the archived rollouts that pass every filter."""
    if Cursor.parse(query.after or "") is None:  # The later pages of a list need not wait again.
        await _catch_up(services)

    def read() -> documents.Json:
        tokenizer = None if query.view == "ids" else services.client.text().tokenizer
        if query.view == "summary":
            return documents.summaries(archive_of(services).summaries(query), tokenizer)
        return documents.page(archive_of(services).page(query), tokenizer)

    return await reply_in_parts(services, await services.pools.archive.run(read))


@router.get("/v1/rollouts/{rollout_id:path}")
async def read_rollout(rollout_id: str, query: InQuery[_View], services: Context) -> Response:
    """Return one archived rollout."""
    await _catch_up(services)

    def read() -> documents.Json:
        tokenizer = None if query.view == "ids" else services.client.text().tokenizer
        return documents.whole(archive_of(services).get(rollout_id), tokenizer, pieces=True)

    return await reply_in_parts(services, await services.pools.archive.run(read))
