"""`GET /v1/rollouts`, which reads the archive from the coordinator's disk."""

from typing import Any

from fastapi import APIRouter, Request, Response

from orchestrator.api.generation.request import reply_in_parts
from orchestrator.api.http.context import Context, Services
from orchestrator.archive import documents
from orchestrator.archive.database import archive_path
from orchestrator.archive.query import Query
from orchestrator.archive.reader import Reader
from orchestrator.errors import InvalidRequest
from orchestrator.protocol import json_pieces

router = APIRouter()


def archive_of(services: Services) -> Reader:
    """Its calls block, so they belong in `services.pools.archive`."""
    return Reader(archive_path(services.connection.data_dir))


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

    def read() -> documents.Json:
        tokenizer = None if view == "ids" else services.client.text().tokenizer
        if view == "summary":
            return documents.summaries(archive_of(services).summaries(query), tokenizer)
        return documents.page(archive_of(services).page(query), tokenizer)

    return await reply_in_parts(services, json_pieces.encode(await services.pools.archive.run(read)))


@router.get("/v1/rollouts/{rollout_id:path}")
async def read_rollout(rollout_id: str, request: Request, services: Context) -> Response:
    view = _view(request, "text")

    def read() -> documents.Json:
        tokenizer = None if view == "ids" else services.client.text().tokenizer
        return documents.whole(archive_of(services).get(rollout_id), tokenizer, pieces=True)

    return await reply_in_parts(services, json_pieces.encode(await services.pools.archive.run(read)))
