"""Runs the operations that one call means to another server."""

from fastapi import Request

from orchestrator.api.http.bodies import Json, parse_object, read_body, read_object
from orchestrator.api.http.context import Services
from orchestrator.api.http.dispatch import run_operation, sender_run, submit_operation
from orchestrator.errors import InvalidRequest

Step = tuple[str, Json]
"""A task's name and its arguments."""


async def read_call(request: Request, services: Services) -> Json:
    """Return a call's body without its sender's run, which the call's operations will carry."""
    return _without_run(request, await read_object(request, services))


def _without_run(request: Request, body: Json) -> Json:
    """No call of a dialect names a version's run, so `run` is the sender's too."""
    sender_run(request, body.pop("sender_run", None), body.pop("run", None), request.query_params.get("run"))
    return body


async def read_scoped(request: Request, services: Services) -> tuple[Json, Json]:
    """Return a call's body, and the `policy` in it or in the query as an operation's arguments.

    The other servers have no such field. If it were ignored, a call that names a policy would change another.
    """
    body = await read_call(request, services)
    return body, _scope(request, body.pop("policy", None))


async def read_scope(request: Request, services: Services) -> Json:
    """The same for a call that reads nothing else. Its body may be anything, unless it mentions a policy or a run."""
    body = await read_body(request, services)
    fields = parse_object(body) if b"policy" in body or b'run"' in body else {}
    return _scope(request, _without_run(request, fields).get("policy"))


def _scope(request: Request, in_body: object) -> Json:
    names = [name for name in (request.query_params.get("policy"), in_body) if name is not None]
    if names and names[0] != names[-1]:
        raise InvalidRequest("policy: the query and the body disagree", "policy")
    return {"policy": names[0]} if names else {}


async def read_fleet_wide(request: Request, services: Services) -> Json:
    """Return the body of a call that always acts on every policy."""
    body, scope = await read_scoped(request, services)
    if scope:
        raise InvalidRequest("policy: only the whole fleet sleeps and wakes; pause the policy instead", "policy")
    return body


async def run_steps(request: Request, services: Services, *steps: Step) -> Json:
    """Run the operations in order, and return the last one's result."""
    *earlier, (last_task, last_arguments) = steps
    for task, arguments in earlier:
        handle = await submit_operation(request, services, task, arguments)
        # A disconnect must not end this wait, because the later operations would then never be sent.
        async with services.waits.interruptible():
            await handle
    return await run_operation(request, services, last_task, **last_arguments)
