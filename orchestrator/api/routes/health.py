"""Whether the fleet works, what it is doing and what it serves."""

import asyncio
import shutil
import time
from contextlib import suppress
from pathlib import Path

from fastapi import APIRouter, Response

from orchestrator.api.generation.models import ANY_MODEL, UnknownModel
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.context import Context
from orchestrator.api.http.dispatch import fleet_status
from orchestrator.api.http.replies import reply
from orchestrator.client.shapes import Status
from orchestrator.discovery import private_url_file
from orchestrator.errors import RegattaError

router = APIRouter()

_STARTED = int(time.time())
_PATIENCE = 4
"""`/health` waits this many seconds for Redis. Other routes wait through a stall, but a probe needs an answer."""


def _full_disk(data_dir: Path) -> str:
    """A Redis that syncs every write exits when it cannot write, and so cannot give the cause itself."""
    with suppress(OSError):
        if shutil.disk_usage(private_url_file(data_dir).parent).free < 2**20:
            return " (Redis cannot write to its disk, which is full)"
    return ""


@router.get("/health")
@router.head("/health")
async def health(services: Context) -> Response:
    """Answer 200 while the fleet can serve, and otherwise 503 with the `cause`.

    That takes a coordinator, a loaded engine, and a Redis that has memory and can write to its disk.
    """
    try:
        async with asyncio.timeout(_PATIENCE):
            cause = (await services.pools.control.run(services.client.fleet.snapshot)).problem()
    except TimeoutError:
        cause = f"Redis is unavailable: it has not answered for {_PATIENCE} s"
    except RegattaError as error:
        cause = error.message + _full_disk(services.connection.data_dir)
    return reply({"status": "unhealthy", "cause": cause}, 503) if cause else reply({"status": "ok"})


@router.get("/v1/status")
async def status(services: Context) -> Response:
    """Return the fleet's pause, version, policies, queue, workers and archive."""
    return reply(await fleet_status(services))


def model_cards(status: Status) -> list[Json]:
    """There is a card for each policy. The default policy's comes first, under the served model's name."""
    served = status["model"]
    card = {"object": "model", "created": _STARTED, "owned_by": "regatta", "max_model_len": status["max_model_len"]}
    others = [{"id": policy["policy"], **card, "parent": served} for policy in status["policies"][1:]]
    return [{"id": served, **card}, *others]


@router.get("/v1/models")
async def models(services: Context) -> Response:
    """List the policies as OpenAI's models, with the served model first."""
    return reply({"object": "list", "data": model_cards(await fleet_status(services))})


@router.get("/v1/models/{name:path}")
async def model(name: str, services: Context) -> Response:
    """Describe one policy as an OpenAI model."""
    cards = model_cards(await fleet_status(services))
    for card in cards:
        if name in (card["id"], *ANY_MODEL):
            return reply(card)
    raise UnknownModel.called(name, cards[0]["id"])
