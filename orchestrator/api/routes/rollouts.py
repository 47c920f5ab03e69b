"""`GET /v1/rollouts`, which reads the archive from the coordinator's disk."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response

from orchestrator.api.generation.request import reply_in_parts
from orchestrator.api.http.context import Context, Services
from orchestrator.archive import documents
from orchestrator.archive.database import archive_path, is_there
from orchestrator.archive.query import Cursor, Query
from orchestrator.archive.reader import Reader
from orchestrator.errors import InvalidRequest, Unavailable
from orchestrator.ledger.backlog import ArchiveState
from orchestrator.protocol import json_pieces

_MOST_LAG = 10.0
"""A read does not wait for an archive that is more than this many seconds behind."""

router = APIRouter()


def archive_of(services: Services) -> Reader:
    """Its calls block, so they belong in `services.pools.archive`."""
    return Reader(archive_path(services.connection.data_dir))


def _state(services: Services) -> ArchiveState | None:
    """The file can still be read while Redis is away."""
    with suppress(Unavailable):
        return services.client.fleet.snapshot().archive
    return None


async def _catch_up(services: Services) -> None:
    """Wait for the rollouts that have ended so far, so that a caller finds the one whose result it has just got."""
    start, path = time.monotonic(), archive_path(services.connection.data_dir)
    while True:
        waited = time.monotonic() - start
        state = await services.pools.archive.run(_state, services)
        if state is None or state["error"] or not (state["backlog"] and waited <= state["lag_seconds"] < _MOST_LAG):
            break
        await asyncio.sleep(0.04)
    if state and state["rollouts"] and not await services.pools.archive.run(is_there, path):
        raise Unavailable(
            f"this API finds no archive at {path}; unless it was just removed, use the coordinator's --data-dir"
        )


def _view(request: Request, *known: str) -> str:
    view = request.query_params.get("view") or "ids"
    if view not in ("ids", *known):
        raise InvalidRequest(f"view: give ids or {' or '.join(known)}", "view")
    return view


def _query(request: Request) -> Query:
    fields: dict[str, Any] = {}
    for name, value in request.query_params.multi_items():
        if name == "tag":
            fields.setdefault(name, []).append(value)
        elif name in fields:
            raise InvalidRequest(f"{name}: give it once; only tag may be repeated", name)
        elif name != "view":
            fields[name] = value
    return Query.parse(fields)


@router.get("/v1/rollouts")
async def list_rollouts(request: Request, services: Context) -> Response:
    query, view = _query(request), _view(request, "text", "summary")
    if Cursor.parse(query.after or "") is None:  # The later pages of a list need not wait again.
        await _catch_up(services)

    def read() -> documents.Json:
        tokenizer = None if view == "ids" else services.client.text().tokenizer
        if view == "summary":
            return documents.summaries(archive_of(services).summaries(query), tokenizer)
        return documents.page(archive_of(services).page(query), tokenizer)

    return await reply_in_parts(services, json_pieces.encode(await services.pools.archive.run(read)))


@router.get("/v1/rollouts/{rollout_id:path}")
async def read_rollout(rollout_id: str, request: Request, services: Context) -> Response:
    view = _view(request, "text")
    await _catch_up(services)

    def read() -> documents.Json:
        tokenizer = None if view == "ids" else services.client.text().tokenizer
        return documents.whole(archive_of(services).get(rollout_id), tokenizer, pieces=True)

    return await reply_in_parts(services, json_pieces.encode(await services.pools.archive.run(read)))
