"""vLLM's routes for an engine's memory and weights. As in vLLM, a sleep also pauses, and a full wake-up resumes."""

from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import AliasChoices, ConfigDict, Field

from orchestrator.api.http.bodies import Fields, Json
from orchestrator.api.http.context import Context
from orchestrator.api.http.dispatch import fleet_status
from orchestrator.api.http.replies import reply
from orchestrator.api.routes.dialects.refusals import NO_TRANSFER
from orchestrator.api.routes.dialects.steps import Control, FleetWide, Scoped, Step, sleep_tags
from orchestrator.errors import InvalidRequest
from orchestrator.protocol import operations

router = APIRouter()


class _Sleep(FleetWide):
    level: int = Field(default=1, ge=0, le=2)
    """Level 0 only pauses. Levels 1 and 2 are the same, because the store always keeps the weights."""
    mode: operations.PauseMode = "abort"
    """What the pause does to rollouts: `abort` ends them, `keep` freezes them, and `wait` lets them finish."""


class _WakeUp(FleetWide):
    tags: list[Literal["weights", "kv_cache", "scheduling"]] = Field(default_factory=list)
    """Which memory is meant. The default is the weights and the KV."""


class _Relabel(Scoped):
    new_version: str | int
    """The new label. One that was used before is refused."""
    abort_all_requests: bool = False
    """SGLang's field, which aborts the running rollouts."""


class _Rpc(Scoped):
    method: str
    """Only `reload_weights` is served."""
    args: list[Any] = Field(default_factory=list)
    """This must be empty."""
    keywords: Json = Field(default_factory=dict, validation_alias=AliasChoices("kwargs"))
    """`weights_path` is the checkpoint's folder. The default is the one that the served weights came from."""
    timeout: float | None = None
    """Seconds to wait for the update."""


class _Reload(Fields):
    model_config = ConfigDict(extra="forbid")

    weights_path: str | None = None
    is_checkpoint_format: Literal[True] = True


@router.post("/sleep")
async def sleep(call: Control[_Sleep]) -> Response:
    """Pause, and then free the weights and the KV."""
    sleeping: list[Step] = [(operations.SLEEP, {})] if call.asked.level else []
    await call.run_steps((operations.PAUSE, {"mode": call.asked.mode}), *sleeping)
    return reply({"status": "sleeping", "level": call.asked.level})


@router.post("/release_kv_cache_memory")
async def release_kv_cache_memory(call: Control[FleetWide]) -> Response:
    """Free the KV until `/wake_up`."""
    await call.run(operations.SLEEP, tags=["kv_cache"])
    return reply({"status": "kv_cache_released"})


@router.post("/wake_up")
async def wake_up(call: Control[_WakeUp]) -> Response:
    """Load again what a sleep freed, and resume once nothing is asleep."""
    tags = sleep_tags(call.asked.tags)
    steps: list[Step] = [(operations.WAKEUP, {"tags": tags})] if tags else []
    awake = set((await fleet_status(call.services))["asleep"]) <= set(tags)
    if awake:
        steps.append((operations.RESUME, {}))
    if steps:
        await call.run_steps(*steps)
    return reply({"status": "awake" if awake else "sleeping", "tags": call.asked.tags or None})


@router.get("/is_sleeping")
async def is_sleeping(services: Context) -> Response:
    """Say in `is_sleeping` whether the fleet is asleep or paused, which is vLLM's sleep of level 0."""
    status = await fleet_status(services)
    return reply({"is_sleeping": status["paused"] or bool(status["asleep"])})


@router.post("/update_weight_version")
async def update_weight_version(call: Control[_Relabel]) -> Response:
    """Give the served weights a new label, while earlier tokens keep the old one."""
    arguments: Json = {"version": call.asked.new_version, "relabel": True, "abort_all": call.asked.abort_all_requests}
    version = (await call.run(operations.UPDATE_WEIGHTS, **arguments))["version"]
    return reply({"success": True, "message": f"the fleet serves version {version}", "new_version": version})


@router.post("/collective_rpc")
async def collective_rpc(call: Control[_Rpc]) -> Response:
    """Run `reload_weights` as an update, and return its `weight_version`."""
    asked = call.asked
    if asked.method != "reload_weights":
        raise InvalidRequest(f"method: only reload_weights is served, and {NO_TRANSFER}", "method")
    if asked.args:
        raise InvalidRequest("args: give the checkpoint's folder as weights_path in kwargs", "args")
    path = _Reload.parse(asked.keywords).weights_path
    source: Json = {"reload": True} if path is None else {"model_path": path}
    result = await call.run(operations.UPDATE_WEIGHTS, timeout=asked.timeout, **source)
    return reply({"results": [None], "weight_version": result["version"]})
