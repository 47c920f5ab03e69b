"""Whether the fleet works, and what it is doing."""

from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from orchestrator.api.context import Context
from orchestrator.errors import RegattaError

router = APIRouter()


@router.get("/health")
def health(services: Context) -> JSONResponse:
    try:
        cause = services.client.fleet.snapshot().ailment()
    except RegattaError as error:
        cause = error.message
    return JSONResponse({"status": "unhealthy", "cause": cause}, 503) if cause else JSONResponse({"status": "ok"})


@router.get("/v1/status")
def status(services: Context) -> dict[str, Any]:
    return services.client.status()
