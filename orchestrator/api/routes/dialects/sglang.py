"""SGLang's routes for reinforcement learning, as AReaL and slime call them."""

from typing import Literal

from fastapi import Request, Response

from orchestrator.api.generation.bodies import SglangBody
from orchestrator.api.generation.request import generate
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.context import Context
from orchestrator.api.http.dispatch import PolicyQuery, fleet_status
from orchestrator.api.http.replies import openai_error, reply, router_with_errors
from orchestrator.api.http.schemas import InQuery, takes
from orchestrator.api.routes import health
from orchestrator.api.routes.dialects import receiving
from orchestrator.api.routes.dialects.refusals import NO_CHECKER, NO_TRANSFER, refuse
from orchestrator.api.routes.dialects.sglang_generate import Generate
from orchestrator.api.routes.dialects.steps import Control, FleetWide, Scoped, sleep_tags
from orchestrator.errors import InvalidRequest, RegattaError
from orchestrator.protocol import operations

_PAUSES: dict[str, Json] = {
    "abort": {"mode": "abort"},
    "retract": {"mode": "keep"},
    "in_place": {"mode": "keep", "clear_cache": False},
}


class _Pause(Scoped):
    mode: Literal["abort", "retract", "in_place"] = "abort"
    """`abort` ends the rollouts. The others freeze them, and only `in_place` keeps their KV through an update."""


class _Update(Scoped):
    model_path: str
    """The checkpoint's folder, on the coordinator's disk."""
    weight_version: str | int | None = None
    """The new version's label. The default is the next free integer."""
    abort_all_requests: bool = False
    """Aborts the running rollouts, if the checkpoint is accepted."""
    load_format: Literal["auto", "safetensors"] = "auto"
    """Only safetensors files are read."""


class _Abort(Scoped):
    rid: str = ""
    """The id of the request to abort. It is matched exactly."""
    abort_all: bool = False
    """Aborts every rollout."""


class _Memory(FleetWide):
    tags: list[Literal["weights", "kv_cache", "cuda_graph"]] | None = None
    """Which memory is meant. The default is the weights and the KV."""


def failure(error: RegattaError) -> Json:
    """Combine SGLang's two error shapes: `success` and `message` for control routes, and `error` for `/generate`."""
    return {"success": False, "message": error.message} | openai_error(error)


def success(message: str, **fields: object) -> Response:
    return reply({"success": True, "status": "ok", "message": message, **fields})


router = router_with_errors(failure)
for _path in ("/health_generate", "/ready"):
    router.add_api_route(_path, health.health)


@router.post("/generate")
@router.put("/generate")
@takes(SglangBody)
async def generate_text(request: Request, services: Context) -> Response:
    """Sample from text or token ids, and return `text`, `output_ids` and `meta_info`.

    Each event of a stream has the whole sample so far.
    """
    return await generate(request, services, Generate)


@router.post("/pause_generation")
async def pause_generation(call: Control[_Pause]) -> Response:
    """Stop generating."""
    await receiving.pause(call, **_PAUSES[call.asked.mode])
    return success("the fleet is paused")


@router.post("/continue_generation")
async def continue_generation(call: Control[Scoped]) -> Response:
    """End a pause, and then fail if a transfer over a process group was left incomplete."""
    await receiving.resume(call)
    return success("the fleet is running")


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(call: Control[_Update]) -> Response:
    """Serve a checkpoint as a new version, and return its `weight_version`."""
    asked, services = call.asked, call.services
    pulled = await services.pools.control.run(services.client.pulls.find, asked.model_path, str(asked.weight_version))
    arguments: Json = {"model_path": pulled or asked.model_path, "version": asked.weight_version}
    version = (await call.run(operations.UPDATE_WEIGHTS, abort_all=asked.abort_all_requests, **arguments))["version"]
    return reply({"success": True, "message": f"the fleet serves version {version}", "weight_version": version})


@router.post("/abort_request")
async def abort_request(call: Control[_Abort]) -> Response:
    """Abort one request, or all of them."""
    asked = call.asked
    if not (asked.rid or asked.abort_all):
        raise InvalidRequest("give rid or abort_all")
    result = await call.run(operations.ABORT, req_ids=[asked.rid] if asked.rid else None, abort_all=asked.abort_all)
    return success(f"rollouts aborted: {result['aborted']}")


@router.get("/flush_cache")
@router.post("/flush_cache")
async def flush_cache() -> Response:
    """Succeed and free nothing, because new weights never use the cached prefixes of old ones."""
    return success("nothing to flush: new weights never use the cached prefixes of old ones")


async def _set_memory(call: Control[_Memory], task: str) -> Response:
    if tags := sleep_tags(call.asked.tags):
        await call.run(task, tags=tags)
    return success(f"asleep: {', '.join((await fleet_status(call.services))['asleep']) or 'nothing'}")


@router.post("/release_memory_occupation")
async def release_memory_occupation(call: Control[_Memory]) -> Response:
    """Free the workers' weights, their KV or both."""
    return await _set_memory(call, operations.SLEEP)


@router.post("/resume_memory_occupation")
async def resume_memory_occupation(call: Control[_Memory]) -> Response:
    """Load again what `/release_memory_occupation` freed."""
    return await _set_memory(call, operations.WAKEUP)


@router.get("/model_info")
@router.get("/get_model_info")
@router.get("/get_weight_version")
async def model_info(query: InQuery[PolicyQuery], services: Context) -> Response:
    """Return the `model_path` and the served `weight_version`."""
    status = await fleet_status(services)
    _, policy = await services.pools.control.run(services.client.find_policy, query.policy)
    names = {"model_path": status["model"], "tokenizer_path": status["model"]}
    return reply(names | {"is_generation": True, "weight_version": policy.version.label})


refuse(
    router,
    NO_TRANSFER,
    [
        "/update_weights_from_tensor",
        "/update_weights_from_ipc",
        "/plugin_weight_update",
        "/init_weights_send_group_for_remote_instance",
        "/send_weights_to_remote_instance",
    ],
)
refuse(router, "save the adapter, and give its folder to /load_lora_adapter", ["/load_lora_adapter_from_tensors"])
refuse(router, NO_CHECKER, ["/weights_checker", "/get_weights_by_name"])
refuse(router, "sessions are not supported; send the whole prompt each time", ["/open_session", "/close_session"])
