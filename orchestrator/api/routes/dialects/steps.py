"""Reads a call that was meant for another server, and runs the operations that it means."""

from functools import cache
from typing import TypeVar

from fastapi import Request
from pydantic import AliasChoices

from orchestrator.api.http.bodies import Fields, Json, parse_object, read_body, read_object
from orchestrator.api.http.context import Services
from orchestrator.api.http.dispatch import run_operation, sender_run, submit_operation
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.spelling import Place

Step = tuple[str, Json]
"""A task's name and its arguments."""
Call = TypeVar("Call", bound=Fields)

_LABELS = ("version", "weight_version", "new_version")
_ONLY_NATIVE = dict.fromkeys(("kv_cache", "base", "base_run", "merged"), "only /v1/update_weights reads this")


@cache
def _names(shape: type[Fields]) -> frozenset[str]:
    aliases = (field.validation_alias for field in shape.model_fields.values())
    others = (name for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices)
    return frozenset({*shape.model_fields, *map(str, others)})


@cache
def _place(shape: type[Fields]) -> Place:
    label = next((name for name in _LABELS if name in _names(shape)), None)
    elsewhere = _ONLY_NATIVE | dict.fromkeys(_LABELS, f"this route calls it {label}") if label else {}
    return Place({*_names(shape), "policy", "run", "sender_run"}, elsewhere, may_hold_data=False)


def _parse(request: Request, body: Json, shape: type[Call]) -> tuple[Call, Json]:
    """The other servers have no `policy`. If it were ignored, a call that names a policy would change another.

    No call of a dialect names a version's run, so `run` is the sender's, which the call's operations will carry.
    """
    query = request.query_params
    _place(shape).check({**body, **query})
    sender_run(request, body.pop("sender_run", None), body.pop("run", None), query.get("run"))
    names = [name for name in (query.get("policy"), body.pop("policy", None)) if name is not None]
    if names and names[0] != names[-1]:
        raise InvalidRequest("policy: the query and the body disagree", "policy")
    in_query = {name: query.getlist(name) if name == "tags" else query[name] for name in _names(shape) & query.keys()}
    return shape.parse(body | in_query), {"policy": names[0]} if names else {}


async def read_scoped(request: Request, services: Services, shape: type[Call]) -> tuple[Call, Json]:
    """Return a call's fields, from its body and its query, and its `policy` as an operation's arguments."""
    return _parse(request, await read_object(request, services), shape)


async def read_scope(request: Request, services: Services) -> Json:
    """The same for a call that reads nothing else. Its body need not be an object, unless it mentions a policy."""
    body = await read_body(request, services)
    return _parse(request, parse_object(body) if b"{" in body or b"policy" in body else {}, Fields)[1]


async def read_fleet_wide(request: Request, services: Services, shape: type[Call]) -> Call:
    """Return the fields of a call that always acts on every policy."""
    asked, scope = await read_scoped(request, services, shape)
    if scope:
        raise InvalidRequest("policy: only the whole fleet sleeps and wakes; pause the policy instead", "policy")
    return asked


async def run_steps(request: Request, services: Services, *steps: Step) -> Json:
    """Run the operations in order, and return the last one's result."""
    *earlier, (last_task, last_arguments) = steps
    for task, arguments in earlier:
        handle = await submit_operation(request, services, task, arguments)
        # A disconnect must not end this wait, because the later operations would then never be sent.
        async with services.waits.interruptible():
            await handle
    return await run_operation(request, services, last_task, **last_arguments)
