"""The adapter routes of vLLM, SGLang, prime-rl and SkyRL. An adapter's name is a policy's name."""

import asyncio

from fastapi import Response
from pydantic import Field

from orchestrator.api.http.adapters import adapter_path, is_missing, lacks_config
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.replies import router_with_errors
from orchestrator.api.routes.dialects import sglang
from orchestrator.api.routes.dialects.clashes import find_clash
from orchestrator.api.routes.dialects.steps import Control, ControlFields
from orchestrator.errors import Conflict, InvalidCheckpoint, NotFound
from orchestrator.protocol import operations
from orchestrator.protocol.policies import DEFAULT
from orchestrator.protocol.rollouts import Label, Name
from orchestrator.protocol.senders import Sender

_POLL_SECONDS = 0.25
_SENDER = Sender(uses_adapter_routes=True)

router = router_with_errors(lambda error: sglang.failure(error) | {"error_message": error.message})


class _Unload(ControlFields):
    lora_name: Name
    """The adapter's name, which is a policy's name."""


class _Load(_Unload):
    lora_path: str = Field(min_length=1)
    """The adapter's PEFT folder, on the coordinator's disk."""
    weight_version: Label | None = None
    """The new version's label. The default is the next free integer."""
    base: Label | None = None
    """The full version that the adapter lies over."""


class _VllmLoad(_Load):
    load_inplace: bool = False
    """Replaces the adapter even if another trainer seems to be using it."""


@router.post("/v1/load_lora_adapter")
async def load_unless_in_use(call: Control[_VllmLoad]) -> Response:
    """Update or make a policy from a LoRA adapter, but answer 409 if another trainer is using the name."""
    asked, services, pool = call.asked, call.services, call.services.pools.control
    if not asked.load_inplace and (clash := await pool.run(find_clash, services, asked.lora_name, asked.lora_path)):
        # TRL pauses in this way for a load, and exits at a refusal. Its pause would then hold the others for ever.
        state = await pool.run(services.client.fleet.state)
        if state and state.next_kv_cache == "keep":
            await call.run(operations.RESUME)
        raise Conflict(
            f"lora_name: {clash}. Give each trainer an address of its own, by adding /policies/<any name> to the "
            "server's URL, or else send load_inplace",
            "lora_name",
        )
    return await load_lora_adapter(call)


@router.post("/load_lora_adapter")
@router.post("/skyrl/v1/load_lora_adapter")
async def load_lora_adapter(call: Control[_Load]) -> Response:
    """Update or make a policy from a LoRA adapter, and return its `weight_version`, `run` and `base`."""
    asked, name = call.asked, call.asked.lora_name
    arguments: Json = {"model_path": adapter_path(asked.lora_path), "version": asked.weight_version, "base": asked.base}
    try:
        result = await call.run(operations.UPDATE_WEIGHTS, _SENDER, policy=name, **arguments)
    except InvalidCheckpoint as error:
        # prime-rl tries again at a 404, because a network disk may be slow to show the files.
        if is_missing(error) or lacks_config(error):
            raise NotFound(f"lora_path: {error}", "lora_path") from None
        raise
    loaded = {"weight_version": result["version"], "run": result["run"], "base": result.get("base")}
    return sglang.success(f"the adapter {name!r} is loaded", error_message="", **loaded)


@router.post("/v1/unload_lora_adapter")
@router.post("/unload_lora_adapter")
async def unload_lora_adapter(call: Control[_Unload]) -> Response:
    """Drop an adapter's policy, and answer once it takes no new requests."""
    name = call.asked.lora_name
    state, policy = await call.services.pools.control.run(call.services.client.find_policy, name)
    if (base := policy.version.base) is None:
        raise NotFound(f"lora_name: {name!r} serves whole weights, and has no adapter to unload", "lora_name")
    if policy.id == state.policies[DEFAULT].id:
        await call.run(operations.ROLLBACK, _SENDER, version=base.label, run=base.run)
    else:
        await _drop(call, policy.id)
    return sglang.success(f"the adapter {name!r} is unloaded", error_message="")


async def _drop(call: Control[_Unload], policy_id: str) -> None:
    """Return once the policy takes no new rollouts. A trainer's step must not wait for the old ones to finish."""
    dropping = asyncio.create_task(call.run(operations.DROP_POLICY, _SENDER, policy=call.asked.lora_name))
    try:
        while not (await asyncio.wait([dropping], timeout=_POLL_SECONDS))[0]:
            state = await call.services.pools.control.run(call.services.client.fleet.state)
            if state and all(policy.id != policy_id for policy in state.policies.values()):
                return
        dropping.result()
    finally:
        dropping.cancel()
