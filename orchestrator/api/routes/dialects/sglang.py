"""SGLang's routes for reinforcement learning, as AReaL and slime call them."""

from typing import Literal

from fastapi import Request, Response

from orchestrator.api.generation.request import generate
from orchestrator.api.http.bodies import Fields, Json
from orchestrator.api.http.context import Context
from orchestrator.api.http.dispatch import fleet_status, queried_policy, run_operation
from orchestrator.api.http.replies import openai_error, reply, router_with_errors
from orchestrator.api.routes import health
from orchestrator.api.routes.dialects.refusals import NO_CHECKER, NO_TRANSFER, refuse
from orchestrator.api.routes.dialects.sglang_generate import Generate
from orchestrator.api.routes.dialects.steps import read_fleet_wide, read_scope, read_scoped
from orchestrator.errors import InvalidRequest, RegattaError
from orchestrator.protocol import operations

_PAUSES: dict[str, Json] = {
    "abort": {"mode": "abort"},
    "retract": {"mode": "keep"},
    "in_place": {"mode": "keep", "clear_cache": False},
}
_TAGS = {"weights": "weight", "kv_cache": "kv_cache"}


class _Pause(Fields):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class _Update(Fields):
    model_path: str
    weight_version: str | int | None = None
    abort_all_requests: bool = False
    load_format: Literal["auto", "safetensors"] = "auto"


class _Abort(Fields):
    rid: str = ""
    abort_all: bool = False


class _Memory(Fields):
    tags: list[Literal["weights", "kv_cache", "cuda_graph"]] | None = None


def failure(error: RegattaError) -> Json:
    """Combine SGLang's two error shapes: `success` and `message` for control routes, and `error` for `/generate`."""
    return {"success": False, "message": error.message} | openai_error(error)


def success(message: str) -> Response:
    return reply({"success": True, "status": "ok", "message": message})


router = router_with_errors(failure)
for _path in ("/health_generate", "/ready"):
    router.add_api_route(_path, health.health)


@router.post("/generate")
@router.put("/generate")
async def generate_text(request: Request, services: Context) -> Response:
    return await generate(request, services, Generate)


@router.post("/pause_generation")
async def pause_generation(request: Request, services: Context) -> Response:
    asked, scope = await read_scoped(request, services, _Pause)
    await run_operation(request, services, operations.PAUSE, **_PAUSES[asked.mode], **scope)
    return success("the fleet is paused")


@router.post("/continue_generation")
async def continue_generation(request: Request, services: Context) -> Response:
    scope = await read_scope(request, services)
    await run_operation(request, services, operations.RESUME, **scope)
    return success("the fleet is running")


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(request: Request, services: Context) -> Response:
    asked, scope = await read_scoped(request, services, _Update)
    pulled = await services.pools.control.run(services.client.pulls.find, asked.model_path, str(asked.weight_version))
    arguments: Json = {"model_path": pulled or asked.model_path, "version": asked.weight_version} | scope
    arguments |= {"abort_all": True} if asked.abort_all_requests else {}
    version = (await run_operation(request, services, operations.UPDATE_WEIGHTS, **arguments))["version"]
    return reply({"success": True, "message": f"the fleet serves version {version}", "weight_version": version})


@router.post("/abort_request")
async def abort_request(request: Request, services: Context) -> Response:
    asked, scope = await read_scoped(request, services, _Abort)
    if not (asked.rid or asked.abort_all):
        raise InvalidRequest("give rid or abort_all")
    ids = [asked.rid] if asked.rid else None
    result = await run_operation(request, services, operations.ABORT, req_ids=ids, abort_all=asked.abort_all, **scope)
    return success(f"rollouts aborted: {result['aborted']}")


@router.get("/flush_cache")
@router.post("/flush_cache")
async def flush_cache() -> Response:
    return success("nothing to flush: new weights never use the cached prefixes of old ones")


async def _set_memory(request: Request, services: Context, task: str) -> Response:
    asked = await read_fleet_wide(request, services, _Memory)
    if tags := [_TAGS[tag] for tag in asked.tags or _TAGS if tag in _TAGS]:  # There are no CUDA graphs to free.
        await run_operation(request, services, task, tags=tags)
    return success(f"asleep: {', '.join((await fleet_status(services))['asleep']) or 'nothing'}")


@router.post("/release_memory_occupation")
async def release_memory_occupation(request: Request, services: Context) -> Response:
    return await _set_memory(request, services, operations.SLEEP)


@router.post("/resume_memory_occupation")
async def resume_memory_occupation(request: Request, services: Context) -> Response:
    return await _set_memory(request, services, operations.WAKEUP)


@router.get("/model_info")
@router.get("/get_model_info")
@router.get("/get_weight_version")
async def model_info(request: Request, services: Context) -> Response:
    status = await fleet_status(services)
    _, policy = await services.pools.control.run(services.client.find_policy, queried_policy(request))
    names = {"model_path": status["model"], "tokenizer_path": status["model"]}
    return reply(names | {"is_generation": True, "weight_version": policy.version.label})


refuse(
    router,
    NO_TRANSFER,
    [
        "/init_weights_update_group",
        "/update_weights_from_distributed",
        "/update_weights_from_tensor",
        "/update_weights_from_ipc",
        "/destroy_weights_update_group",
        "/begin_weight_update",
        "/end_weight_update",
        "/plugin_weight_update",
        "/init_weights_send_group_for_remote_instance",
        "/send_weights_to_remote_instance",
    ],
)
refuse(router, "save the adapter, and give its folder to /load_lora_adapter", ["/load_lora_adapter_from_tensors"])
refuse(router, NO_CHECKER, ["/weights_checker", "/get_weights_by_name"])
refuse(router, "sessions are not supported; send the whole prompt each time", ["/open_session", "/close_session"])
