"""Reads a control call that was meant for another server, and runs the operations that it means."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Generic, TypeVar

from fastapi import Depends, Request

from orchestrator.api.http.bodies import Fields, Json, parse_control, read_body
from orchestrator.api.http.context import Context, Services
from orchestrator.api.http.dispatch import await_operation, sender_run, submit_operation
from orchestrator.api.http.schemas import declared
from orchestrator.client import Handle
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.rollouts import Name, RunNumber
from orchestrator.protocol.senders import Sender
from orchestrator.protocol.spelling import Place

Step = tuple[str, Json]
"""A task's name and its arguments."""

_SLEEP_TAGS = {"weights": "weight", "kv_cache": "kv_cache"}
_LABELS = ("version", "weight_version", "new_version")
_ONLY_NATIVE = dict.fromkeys(("kv_cache", "base", "base_run", "merged"), "only /v1/update_weights reads this")


class ControlFields(Fields):
    """The fields of a control call, which come in its body or its query."""

    sender_run: RunNumber | None = None
    """The run that the sender belongs to. The operation is refused in any other."""


class FleetWide(ControlFields):
    """A call that always acts on every policy, and so refuses to be given one."""


class Scoped(ControlFields):
    """The other servers have no `policy`, but a caller may add one to narrow the call's operations."""

    policy: Name | None = None
    """The policy to act on. Without it, a pause, resume or abort reaches all, and the rest the default one."""


Asked = TypeVar("Asked", bound=ControlFields, covariant=True)


@dataclass(frozen=True)
class _Control(Generic[Asked]):
    request: Request
    services: Services
    asked: Asked

    async def _submit(self, task: str, arguments: Json, sender: Sender | None = None) -> Handle:
        arguments = arguments | self.asked.given(Scoped.names())
        return await submit_operation(self.request, self.services, task, arguments, sender)

    async def run(self, task: str, sender: Sender | None = None, **arguments: object) -> Json:
        return await await_operation(self.request, self.services, await self._submit(task, arguments, sender))

    async def run_steps(self, *steps: Step) -> Json:
        """Run the operations in order, and return the last one's result."""
        *earlier, (last_task, last_arguments) = steps
        for task, arguments in earlier:
            handle = await self._submit(task, arguments)
            # A disconnect must not end this wait, because the later operations would then never be sent.
            async with self.services.waits.interruptible():
                await handle
        return await self.run(last_task, **last_arguments)


@cache
def _place(shape: type[ControlFields]) -> Place:
    label = next((name for name in _LABELS if name in shape.names()), None)
    elsewhere = _ONLY_NATIVE | dict.fromkeys(_LABELS, f"this route calls it {label}") if label else {}
    if not {"abort_all", "mode"}.isdisjoint(shape.names()):  # If tags were ignored, the call would end every rollout.
        elsewhere |= {"tags": "only /v1/abort_requests ends rollouts by their tags"}
    return Place({*shape.names(), "policy", "run"}, elsewhere, may_hold_data=False)


async def _read_call(request: Request, services: Context) -> _Control[ControlFields]:
    shape, query = declared(request.scope["endpoint"], "call"), request.query_params
    sent = await read_body(request, services)
    # A resume has no fields, so its body may be anything that does not try to name a policy.
    is_ignored = shape is Scoped and b"{" not in sent and b"policy" not in sent
    body = {} if is_ignored else await parse_control(sent, services)
    _place(shape).check({**body, **query})
    # No call of a dialect names a version's run, so `run` is the sender's.
    run = sender_run(request, body.get("sender_run"), body.pop("run", None), query.get("run"))
    policies = [name for name in (query.get("policy"), body.get("policy")) if name is not None]
    if policies and policies[0] != policies[-1]:
        raise InvalidRequest("policy: the query and the body disagree", "policy")
    if policies and issubclass(shape, FleetWide):
        raise InvalidRequest("policy: only the whole fleet sleeps and wakes; pause the policy instead", "policy")
    in_query = {name: query.getlist(name) if name == "tags" else query[name] for name in shape.names() & query.keys()}
    return _Control(request, services, shape.parse(body | in_query | {"sender_run": run}))


Control = Annotated[_Control[Asked], Depends(_read_call)]
"""An endpoint's parameter `call: Control[...]` has the request's fields in that type."""


def sleep_tags(tags: Sequence[str] | None) -> list[str]:
    """Translate the tags of vLLM and SGLang. No tag means all, and those for memory that Regatta lacks are left out."""
    return [_SLEEP_TAGS[tag] for tag in tags or _SLEEP_TAGS if tag in _SLEEP_TAGS]
