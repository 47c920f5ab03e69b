"""What slime asks beyond an engine's routes: SGLang's router, an engine's load, and its own `/pull_weights`."""

from pathlib import PurePath
from typing import Literal

from fastapi import Request, Response
from pydantic import Field

from orchestrator.api.http.bodies import Fields, Json, read_object
from orchestrator.api.http.context import Context, Services
from orchestrator.api.http.dispatch import check_update, sender_run
from orchestrator.api.http.replies import reply, router_with_errors
from orchestrator.api.routes.dialects.sglang import failure, success
from orchestrator.api.routes.dialects.steps import read_scoped
from orchestrator.api.routes.load import Load
from orchestrator.protocol.senders import superseded

router = router_with_errors(failure)


class _Pull(Fields):
    local_checkpoint_dir: str = Field(min_length=1, max_length=4096)
    source_dir: str = Field(min_length=1)
    target_version: int = Field(ge=0, lt=2**63)


class _Worker(Fields):
    url: str
    worker_type: Literal["regular"] = "regular"


@router.post("/pull_weights")
async def pull_weights(request: Request, services: Context) -> Response:
    """Nothing is copied. The update that names the local folder and this version will read the source itself."""
    asked, scope = await read_scoped(request, services, _Pull)
    run = sender_run(request)
    folder = str(PurePath(asked.source_dir, f"weight_v{asked.target_version:06}"))

    def note() -> None:
        check_update(services, {"model_path": folder})
        if run is not None and run != (policy := services.client.find_policy(scope.get("policy"))[1]).run:
            raise superseded(scope.get("policy", "default"), policy)
        services.client.pulls.note(asked.local_checkpoint_dir, str(asked.target_version), folder)

    if asked.target_version:  # Version 0 is the model that the run starts from, which has no folder there.
        await services.pools.control.run(note)
    return success(f"version {asked.target_version} is read by the next /update_weights_from_disk")


def _own_url(request: Request) -> str:
    return str(request.base_url).rstrip("/")


@router.get("/workers")
@router.get("/list_workers")
async def workers(request: Request) -> Response:
    """To a trainer, the fleet is a router with one engine, which has the same address."""
    url = _own_url(request)
    return reply({"workers": [{"id": "0", "url": url, "worker_type": "regular"}], "total": 1, "urls": [url]})


@router.post("/workers")
async def add_worker(request: Request, services: Context) -> Response:
    """slime registers its engine with the router. The address is not used, because both are this fleet."""
    _Worker.parse(await read_object(request, services))
    return success(f"the only engine is the fleet itself, at {_own_url(request)}")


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
    return reply({"loads": [await _load(services)]})


@router.get("/get_load")
async def get_load(services: Context) -> Response:
    return reply([await _load(services)])
