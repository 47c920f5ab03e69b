"""What slime asks beyond an engine's routes: SGLang's router, an engine's load, and its own `/pull_weights`."""

from pathlib import PurePath
from typing import Literal

from fastapi import Request, Response
from pydantic import Field

from orchestrator.api.http.access import check_update
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.context import Context, Services
from orchestrator.api.http.replies import reply, router_with_errors
from orchestrator.api.routes.dialects.sglang import failure, success
from orchestrator.api.routes.dialects.steps import Control, ControlFields, Scoped
from orchestrator.api.routes.load import Load
from orchestrator.protocol.senders import superseded

router = router_with_errors(failure)


class _Pull(Scoped):
    local_checkpoint_dir: str = Field(min_length=1, max_length=4096)
    """The folder that a later `/update_weights_from_disk` will name."""
    source_dir: str = Field(min_length=1)
    """The folder that has each version as `weight_v<version>`."""
    target_version: int = Field(ge=0, lt=2**63)
    """The version's number."""


class _Worker(ControlFields):
    url: str
    """The engine's address. It is not used."""
    worker_type: Literal["regular"] = "regular"
    """There are no workers for prefill or decode alone."""


@router.post("/pull_weights")
async def pull_weights(call: Control[_Pull]) -> Response:
    """Note where a version lies, so that an update of the local folder within an hour reads it from there."""
    asked, services, run = call.asked, call.services, call.asked.sender_run
    folder = str(PurePath(asked.source_dir, f"weight_v{asked.target_version:06}"))

    def note() -> None:
        check_update(services, {"model_path": folder})
        if run is not None and run != (policy := services.client.find_policy(asked.policy)[1]).run:
            raise superseded(asked.policy or "default", policy)
        services.client.pulls.note(asked.local_checkpoint_dir, str(asked.target_version), folder)

    if asked.target_version:  # Version 0 is the model that the run starts from, which has no folder there.
        await services.pools.control.run(note)
    return success(f"version {asked.target_version} is read by the next /update_weights_from_disk")


def _own_url(request: Request) -> str:
    return str(request.base_url).rstrip("/")


@router.get("/workers")
@router.get("/list_workers")
async def workers(request: Request) -> Response:
    """List the fleet as a router's only engine, at the address that was called."""
    url = _own_url(request)
    return reply({"workers": [{"id": "0", "url": url, "worker_type": "regular"}], "total": 1, "urls": [url]})


@router.post("/workers")
async def add_worker(call: Control[_Worker]) -> Response:
    """Succeed and add no engine, because the fleet is both slime's router and its engine."""
    return success(f"the only engine is the fleet itself, at {_own_url(call.request)}")


async def _load(services: Services) -> Json:
    load = Load.of(await services.pools.control.run(services.client.fleet.snapshot))
    return {
        "dp_rank": 0,
        "num_reqs": load.running + load.waiting,
        "num_running_reqs": load.running,
        "num_waiting_reqs": load.waiting,
        "num_used_tokens": load.kv_tokens_used,
        "max_total_num_tokens": load.kv_tokens,
        "token_usage": load.kv_usage,
    }


@router.get("/v1/loads")
async def loads(services: Context) -> Response:
    """Return `{loads}`: the whole fleet's running and waiting counts and KV use, as one engine's."""
    return reply({"loads": [await _load(services)]})


@router.get("/get_load")
async def get_load(services: Context) -> Response:
    """Return the list that `/v1/loads` has in `loads`."""
    return reply([await _load(services)])
