"""vLLM's routes for an engine's memory and weights. As in vLLM, a sleep also pauses, and a full wake-up resumes."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, ConfigDict, Field

from orchestrator.api.http.bodies import Fields, Json
from orchestrator.api.http.context import Context
from orchestrator.api.http.dispatch import fleet_status, run_operation
from orchestrator.api.http.replies import reply
from orchestrator.api.routes.dialects.refusals import NO_TRANSFER
from orchestrator.api.routes.dialects.steps import Step, read_fleet_wide, read_scoped, run_steps
from orchestrator.errors import InvalidRequest
from orchestrator.protocol import operations

_TAGS = {"weights": "weight", "kv_cache": "kv_cache"}

router = APIRouter()


class _Sleep(Fields):
    level: int = Field(default=1, ge=0, le=2)
    mode: operations.PauseMode = "abort"


class _WakeUp(Fields):
    tags: list[Literal["weights", "kv_cache", "scheduling"]] = Field(default_factory=list)


class _Relabel(Fields):
    new_version: str | int
    abort_all_requests: bool = False
    """SGLang has the same route, with this field."""


class _Call(Fields):
    method: str
    args: list[Any] = Field(default_factory=list)
    keywords: Json = Field(default_factory=dict, validation_alias=AliasChoices("kwargs"))
    timeout: float | None = None


class _Reload(Fields):
    model_config = ConfigDict(extra="forbid")

    weights_path: str | None = None
    is_checkpoint_format: Literal[True] = True


@router.post("/sleep")
async def sleep(request: Request, services: Context) -> Response:
    """Level 0 only pauses. Levels 1 and 2 are the same, because the weights are always kept in the store."""
    asked = await read_fleet_wide(request, services, _Sleep)
    sleeping: list[Step] = [(operations.SLEEP, {})] if asked.level else []
    await run_steps(request, services, (operations.PAUSE, {"mode": asked.mode}), *sleeping)
    return reply({"status": "sleeping", "level": asked.level})


@router.post("/release_kv_cache_memory")
async def release_kv_cache_memory(request: Request, services: Context) -> Response:
    await read_fleet_wide(request, services, Fields)
    await run_operation(request, services, operations.SLEEP, tags=["kv_cache"])
    return reply({"status": "kv_cache_released"})


@router.post("/wake_up")
async def wake_up(request: Request, services: Context) -> Response:
    asked = await read_fleet_wide(request, services, _WakeUp)
    tags = [_TAGS[tag] for tag in asked.tags or _TAGS if tag in _TAGS]
    steps: list[Step] = [(operations.WAKEUP, {"tags": tags})] if tags else []
    awake = set((await fleet_status(services))["asleep"]) <= set(tags)
    if awake:
        steps.append((operations.RESUME, {}))
    if steps:
        await run_steps(request, services, *steps)
    return reply({"status": "awake" if awake else "sleeping", "tags": asked.tags or None})


@router.get("/is_sleeping")
async def is_sleeping(services: Context) -> Response:
    """A pause counts too, because it is vLLM's sleep of level 0."""
    status = await fleet_status(services)
    return reply({"is_sleeping": status["paused"] or bool(status["asleep"])})


@router.post("/update_weight_version")
async def update_weight_version(request: Request, services: Context) -> Response:
    """Give the served weights a new label. Their old label stays theirs, and a label that was used is refused."""
    asked, scope = await read_scoped(request, services, _Relabel)
    arguments = {"version": asked.new_version, "relabel": True} | scope
    arguments |= {"abort_all": True} if asked.abort_all_requests else {}
    version = (await run_operation(request, services, operations.UPDATE_WEIGHTS, **arguments))["version"]
    return reply({"success": True, "message": f"the fleet serves version {version}", "new_version": version})


@router.post("/collective_rpc")
async def collective_rpc(request: Request, services: Context) -> Response:
    """Run `reload_weights` as an update: from `weights_path`, or from the folder that the served weights came from."""
    call, scope = await read_scoped(request, services, _Call)
    if call.method != "reload_weights":
        raise InvalidRequest(f"method: only reload_weights is served, and {NO_TRANSFER}", "method")
    if call.args:
        raise InvalidRequest("args: give the checkpoint's folder as weights_path in kwargs", "args")
    path = _Reload.parse(call.keywords).weights_path
    source: Json = {"reload": True} if path is None else {"model_path": path}
    result = await run_operation(request, services, operations.UPDATE_WEIGHTS, timeout=call.timeout, **source, **scope)
    return reply({"results": [None], "weight_version": result["version"]})
