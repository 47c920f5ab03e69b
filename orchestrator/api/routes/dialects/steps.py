"""Reads a control call that was meant for another server, and runs the operations that it means."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Generic, Literal, TypeVar

from fastapi import Request, Response
from pydantic import AliasChoices

from orchestrator.api.http.bodies import Fields, Json, parse_object, read_body
from orchestrator.api.http.context import Context, Services
from orchestrator.api.http.dispatch import await_operation, sender_run, submit_operation
from orchestrator.api.http.schemas import Merged, takes
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.operations import PolicyOperation
from orchestrator.protocol.senders import Sender
from orchestrator.protocol.spelling import Place

Step = tuple[str, Json]
"""A task's name and its arguments."""
Asked = TypeVar("Asked", bound=Fields)

_SLEEP_TAGS = {"weights": "weight", "kv_cache": "kv_cache"}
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


def _parse(request: Request, body: Json, shape: type[Asked]) -> tuple[Asked, Json]:
    """Return a call's fields, from its body and its query, and its `policy` as an operation's arguments.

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


@dataclass(frozen=True)
class Call(Generic[Asked]):
    request: Request
    services: Services
    asked: Asked
    scope: Json
    """The other servers have no `policy`, but a caller may add one to narrow the call's operations."""

    async def run(self, task: str, sender: Sender | None = None, **arguments: object) -> Json:
        handle = await submit_operation(self.request, self.services, task, arguments | self.scope, sender)
        return await await_operation(self.request, self.services, handle)

    async def run_steps(self, *steps: Step) -> Json:
        """Run the operations in order, and return the last one's result."""
        *earlier, (last_task, last_arguments) = steps
        for task, arguments in earlier:
            handle = await submit_operation(self.request, self.services, task, arguments)
            # A disconnect must not end this wait, because the later operations would then never be sent.
            async with self.services.waits.interruptible():
                await handle
        return await self.run(last_task, **last_arguments)


def control_call(
    shape: type[Asked], policy: Literal["read", "refused", "ignored"] = "read"
) -> Callable[[Callable[[Call[Asked]], Awaitable[Response]]], Callable[..., Awaitable[Response]]]:
    """Make an endpoint of a function that takes a `Call` with these fields."""
    names = {*_names(shape), "sender_run", *(["policy"] if policy == "read" else [])}

    def decorate(answer: Callable[[Call[Asked]], Awaitable[Response]]) -> Callable[..., Awaitable[Response]]:
        @takes(Merged([PolicyOperation, shape], names))
        async def endpoint(request: Request, services: Context) -> Response:
            body = await read_body(request, services)
            # A resume has no fields, so its body may be anything that does not try to name a policy.
            is_unread = shape is Fields and policy == "read" and b"{" not in body and b"policy" not in body
            asked, scope = _parse(request, {} if is_unread else parse_object(body), shape)
            if scope and policy == "refused":
                raise InvalidRequest(
                    "policy: only the whole fleet sleeps and wakes; pause the policy instead", "policy"
                )
            return await answer(Call(request, services, asked, scope if policy == "read" else {}))

        endpoint.__name__, endpoint.__doc__ = answer.__name__, answer.__doc__
        return endpoint

    return decorate


def sleep_tags(tags: Sequence[str] | None) -> list[str]:
    """Translate the tags of vLLM and SGLang. No tag means all, and those for memory that Regatta lacks are left out."""
    return [_SLEEP_TAGS[tag] for tag in tags or _SLEEP_TAGS if tag in _SLEEP_TAGS]
