"""Runs a control operation for any dialect. The operation goes on even if its caller disconnects."""

from fastapi import Request
from pydantic import Field

from orchestrator.api.http.access import check_update
from orchestrator.api.http.bodies import Fields, Json
from orchestrator.api.http.context import Services
from orchestrator.client import Handle
from orchestrator.client.shapes import Status
from orchestrator.errors import InvalidRequest, Unavailable
from orchestrator.protocol import operations
from orchestrator.protocol.senders import Sender


class PolicyQuery(Fields):
    policy: str | None = None
    """The policy to ask about. Without it, the answer is about the fleet or its default policy."""


class _Run(Fields):
    sender_run: int | None = Field(default=None, ge=0, lt=2**31)


def sender_run(request: Request, *given: object) -> int | None:
    """Return the sender's run, from `X-Regatta-Run`, the query's `sender_run` or the route's own fields."""
    if any(isinstance(run, bool) for run in given):
        raise InvalidRequest("sender_run: a run is an integer", "sender_run")
    runs = (*given, *request.headers.getlist("x-regatta-run"), *request.query_params.getlist("sender_run"))
    distinct = {_Run.parse({"sender_run": run}).sender_run for run in runs} - {None}
    if len(distinct) > 1:
        raise InvalidRequest("sender_run: X-Regatta-Run, the query and the body disagree", "sender_run")
    return next(iter(distinct), None)


async def submit_operation(
    request: Request, services: Services, task: str, arguments: Json, sender: Sender | None = None
) -> Handle:
    key = request.headers.get("idempotency-key") or None
    if (run := sender_run(request, arguments.get("sender_run"))) is not None:
        arguments = arguments | {"sender_run": run}

    def submit() -> Handle:
        if task == operations.UPDATE_WEIGHTS:
            check_update(services, arguments)
        return services.client.submit(task, arguments, idempotency_key=key, sender=sender)

    return await services.pools.control.run(submit)


async def await_operation(request: Request, services: Services, handle: Handle) -> Json:
    try:
        async with services.waits.interruptible(request.receive):
            return await handle
    except Unavailable as error:
        if services.waits.stopping:
            raise Unavailable(f"{error}; operation {handle.id} goes on, and /v1/operations has its outcome") from None
        raise


async def fleet_status(services: Services) -> Status:
    return await services.pools.control.run(services.client.status)


async def is_paused(services: Services, name: str | None) -> bool:
    """Return whether the fleet is paused, or the policy of this name."""
    state, policy = await services.pools.control.run(services.client.find_policy, name)
    return bool(state.pause or (name and policy.pause))
