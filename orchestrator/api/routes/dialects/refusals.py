"""Errors for other servers' routes that Regatta does not support. Unlike a 404, they say what to do instead."""

from collections.abc import Iterable

from fastapi import APIRouter, Response

from orchestrator.errors import InvalidRequest

NO_TRANSFER = (
    "this way of sending weights is not supported; "
    "set the trainer to broadcast full tensors over a process group, or to save safetensors and update from disk"
)
NO_CHECKER = "weights are not read back; every update is verified by its checksum, which /v1/versions shows"


def refuse(router: APIRouter, reason: str, paths: Iterable[str]) -> None:
    async def refusal() -> Response:
        raise InvalidRequest(reason)

    for path in paths:
        router.add_api_route(path, refusal, methods=["GET", "POST"], include_in_schema=False)
