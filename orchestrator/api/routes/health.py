"""Whether the fleet works, what it is doing and what it serves."""

import time

from fastapi import APIRouter, Response

from orchestrator.api.generation.models import ANY_MODEL, UnknownModel
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.context import Context
from orchestrator.api.http.dispatch import fleet_status
from orchestrator.api.http.replies import reply
from orchestrator.client.shapes import Status
from orchestrator.errors import RegattaError

router = APIRouter()

_STARTED = int(time.time())


@router.get("/health")
@router.head("/health")
async def health(services: Context) -> Response:
    try:
        cause = (await services.pools.control.run(services.client.fleet.snapshot)).problem()
    except RegattaError as error:
        cause = error.message
    return reply({"status": "unhealthy", "cause": cause}, 503) if cause else reply({"status": "ok"})


@router.get("/v1/status")
async def status(services: Context) -> Response:
    return reply(await fleet_status(services))


def model_cards(status: Status) -> list[Json]:
    """There is a card for each policy. The default policy's comes first, under the served model's name."""
    served = status["model"]
    card = {"object": "model", "created": _STARTED, "owned_by": "regatta", "max_model_len": status["max_model_len"]}
    others = [{"id": policy["policy"], **card, "parent": served} for policy in status["policies"][1:]]
    return [{"id": served, **card}, *others]


@router.get("/v1/models")
async def models(services: Context) -> Response:
    return reply({"object": "list", "data": model_cards(await fleet_status(services))})


@router.get("/v1/models/{name:path}")
async def model(name: str, services: Context) -> Response:
    cards = model_cards(await fleet_status(services))
    for card in cards:
        if name in (card["id"], *ANY_MODEL):
            return reply(card)
    raise UnknownModel.called(name, cards[0]["id"])
