"""The adapter routes of vLLM, and of SGLang and prime-rl. An adapter's name is a policy's name."""

import asyncio

from fastapi import Request, Response
from pydantic import Field

from orchestrator.api.http.adapters import adapter_path
from orchestrator.api.http.bodies import Fields, Json
from orchestrator.api.http.context import Context, Services
from orchestrator.api.http.dispatch import await_operation, submit_operation
from orchestrator.api.http.replies import reply, router_with_errors
from orchestrator.api.routes.dialects import sglang
from orchestrator.api.routes.dialects.steps import read_scoped
from orchestrator.errors import NotFound
from orchestrator.protocol import operations
from orchestrator.protocol.policies import DEFAULT
from orchestrator.protocol.rollouts import Label, Name
from orchestrator.protocol.senders import Sender

_POLL_SECONDS = 0.25

router = router_with_errors(lambda error: sglang.failure(error) | {"error_message": error.message})


class _Unload(Fields):
    lora_name: Name


class _Load(_Unload):
    """A load always replaces the adapter of that name, so vLLM's `load_inplace` is not read."""

    lora_path: str = Field(min_length=1)
    weight_version: Label | None = None
    base: Label | None = None


def _success(message: str, **fields: object) -> Response:
    return reply({"success": True, "status": "ok", "message": message, "error_message": "", **fields})


async def _run(request: Request, services: Services, task: str, **arguments: object) -> Json:
    handle = await submit_operation(request, services, task, arguments, Sender(uses_adapter_routes=True))
    return await await_operation(request, services, handle)


@router.post("/v1/load_lora_adapter")
@router.post("/load_lora_adapter")
async def load_lora_adapter(request: Request, services: Context) -> Response:
    asked, _ = await read_scoped(request, services, _Load)
    name = asked.lora_name
    arguments: Json = {"model_path": adapter_path(asked.lora_path), "version": asked.weight_version, "base": asked.base}
    result = await _run(request, services, operations.UPDATE_WEIGHTS, policy=name, **arguments)
    loaded = {"weight_version": result["version"], "run": result["run"], "base": result.get("base")}
    return _success(f"the adapter {name!r} is loaded", **loaded)


@router.post("/v1/unload_lora_adapter")
@router.post("/unload_lora_adapter")
async def unload_lora_adapter(request: Request, services: Context) -> Response:
    name = (await read_scoped(request, services, _Unload))[0].lora_name
    _, policy = await services.pools.control.run(services.client.find_policy, name)
    if (base := policy.version.base) is None:
        raise NotFound(f"lora_name: {name!r} serves whole weights, and has no adapter to unload", "lora_name")
    if policy.id == DEFAULT:
        await _run(request, services, operations.ROLLBACK, version=base.label, run=base.run)
    else:
        await _drop(request, services, name, policy.id)
    return _success(f"the adapter {name!r} is unloaded")


async def _drop(request: Request, services: Services, name: str, policy_id: str) -> None:
    """Return once the policy takes no new rollouts. A trainer's step must not wait for the old ones to finish."""
    dropping = asyncio.create_task(_run(request, services, operations.DROP_POLICY, policy=name))
    try:
        while not (await asyncio.wait([dropping], timeout=_POLL_SECONDS))[0]:
            state = await services.pools.control.run(services.client.fleet.state)
            if state and all(policy.id != policy_id for policy in state.policies.values()):
                return
        dropping.result()
    finally:
        dropping.cancel()
