"""Runs a control operation for any dialect. The operation goes on even if its caller disconnects."""

from fastapi import Request

from orchestrator.api.http import access
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.context import Services
from orchestrator.client import Handle
from orchestrator.client.shapes import Status
from orchestrator.errors import Unavailable
from orchestrator.protocol import operations


def check_update(services: Services, arguments: Json) -> None:
    operations.UpdateWeights.parse(arguments)
    access.check_update(services, arguments)


async def submit_operation(request: Request, services: Services, task: str, arguments: Json) -> Handle:
    key = request.headers.get("idempotency-key") or None

    def submit() -> Handle:
        if task == operations.UPDATE_WEIGHTS:
            check_update(services, arguments)
        return services.client.submit(task, arguments, idempotency_key=key)

    return await services.pools.control.run(submit)


async def await_operation(request: Request, services: Services, handle: Handle) -> Json:
    try:
        async with services.waits.interruptible(request.receive):
            return await handle
    except Unavailable as error:
        if services.waits.stopping:
            raise Unavailable(f"{error}; operation {handle.id} goes on, and /v1/operations has its outcome") from None
        raise


async def run_operation(request: Request, services: Services, task: str, **arguments: object) -> Json:
    return await await_operation(request, services, await submit_operation(request, services, task, arguments))


async def fleet_status(services: Services) -> Status:
    return await services.pools.control.run(services.client.status)


async def is_paused(request: Request, services: Services) -> bool:
    """Return whether the fleet is paused, or the policy that the query names."""
    name = request.query_params.get("policy")
    state, policy = await services.pools.control.run(services.client.find_policy, name)
    return bool(state.pause or (name and policy.pause))
