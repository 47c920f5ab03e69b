"""The native control routes. They answer in FastDeploy's envelope."""

from contextlib import suppress
from typing import Any

from fastapi import Request, Response
from pydantic import Field, TypeAdapter, ValidationError
from starlette.datastructures import QueryParams

from orchestrator.api.http.bodies import Fields, Json, read_object
from orchestrator.api.http.context import Context
from orchestrator.api.http.dispatch import PolicyQuery, await_operation, is_paused, submit_operation
from orchestrator.api.http.replies import reply, router_with_errors
from orchestrator.api.http.schemas import InQuery, takes
from orchestrator.errors import InvalidRequest, RegattaError
from orchestrator.protocol import operations
from orchestrator.protocol.rollouts import tags_of

_OPERATIONS = {
    "/v1/pause": (operations.PAUSE, "Stop generating, and answer once the pause is in force on every worker."),
    "/v1/resume": (operations.RESUME, "End a pause."),
    "/v1/update_weights": (operations.UPDATE_WEIGHTS, "Serve a checkpoint, a delta or an adapter as a new version."),
    "/v1/rollback": (operations.ROLLBACK, "Serve a kept version again."),
    "/v1/abort_requests": (operations.ABORT, "End rollouts with the tokens that they have."),
    "/v1/sleep": (operations.SLEEP, "Free the workers' weights, their KV or both."),
    "/v1/wakeup": (operations.WAKEUP, "Load again what a sleep freed, and leave a pause as it is."),
    "/v1/pin": (operations.PIN, "Keep a version stored and loaded, for rollouts that name it."),
    "/v1/unpin": (operations.UNPIN, "Let go of a pinned version once its rollouts have finished."),
    "/v1/retain": (operations.RETAIN, "Keep a version in the store, without loading it, until it is released."),
    "/v1/release": (operations.RELEASE, "Let a retained version be pruned."),
    "/v1/make_policy": (operations.MAKE_POLICY, "Make a policy that starts on the served weights, as its version 0."),
    "/v1/drop_policy": (operations.DROP_POLICY, "Remove a policy once its rollouts have ended or a pause holds them."),
    "/v1/take_over": (operations.TAKE_OVER, "Begin a new run, which ends the last trainer's pause and rollouts."),
    "/v1/audit": (operations.AUDIT, "Score archived samples again, and report in `passed` whether they agree."),
}


class _Wait(Fields):
    wait: bool = True
    """With false, the answer is 202 at once, and `Location` has the operation's address."""


class _Page(Fields):
    limit: int = Field(default=100, ge=1, le=1000)
    """The most operations to list."""


def success(result: object, task_id: str | None = None) -> Json:
    return {"request_id": task_id, "status": "success", "error_message": None, "result": result}


def failure(error: RegattaError, task_id: str | None = None) -> Json:
    return {"request_id": task_id, "status": "error", "error_message": error.message, "result": None}


router = router_with_errors(failure)


def _query_value(query: QueryParams, task: str, name: str) -> object:
    """Convert a text to its argument's type. If that cannot be done, the task refuses the text and names the cause."""
    if (task, name) == (operations.ABORT, "tags"):
        return tags_of(query.getlist(name))
    if name in ("req_ids", "tags"):
        return [item.strip() for items in query.getlist(name) for item in items.split(",")]
    with suppress(KeyError, ValidationError):
        kind: Any = operations.ARGUMENTS[task].model_fields[name].annotation
        return TypeAdapter(kind).validate_python(query[name], strict=False)
    return query[name]


def _arguments(query: QueryParams, task: str, body: Json) -> Json:
    given = {name: _query_value(query, task, name) for name in query if name != "wait"}
    for name in given.keys() & body.keys():
        if body[name] not in (None, given[name]):
            raise InvalidRequest(f"{name}: the query and the body disagree", name)
    return body | given


def _add_operation(path: str, task: str, summary: str) -> None:
    @router.post(path, name=task, description=summary)
    @takes(operations.ARGUMENTS[task])
    async def run(query: InQuery[_Wait], request: Request, services: Context) -> Response:
        arguments = _arguments(request.query_params, task, await read_object(request, services))
        handle = await submit_operation(request, services, task, arguments)
        if not query.wait:
            accepted = reply(success(None, handle.id), 202)
            accepted.headers["Location"] = f"{request.scope['root_path']}/v1/operations/{handle.id}"
            return accepted
        try:
            return reply(success(await await_operation(request, services, handle), handle.id))
        except RegattaError as error:
            return reply(failure(error, handle.id), error.http_status)


for _path, _operation in _OPERATIONS.items():
    _add_operation(_path, *_operation)


@router.get("/v1/is_paused", name="is_paused")
async def paused(query: InQuery[PolicyQuery], services: Context) -> Response:
    """Say in `is_paused` whether the fleet, or one policy, is paused."""
    return reply(success({"is_paused": await is_paused(services, query.policy)}))


@router.get("/v1/versions")
async def versions(query: InQuery[PolicyQuery], services: Context) -> Response:
    """Return a policy's served `version`, and its kept, retained and pinned `versions` from oldest to newest."""
    return reply(success(await services.pools.control.run(services.client.versions, query.policy)))


@router.get("/v1/operations")
async def recent_operations(query: InQuery[_Page], services: Context) -> Response:
    """List the last 200 operations at most, newest first."""
    recent = await services.pools.control.run(services.client.operations, query.limit)
    return reply(success({"operations": recent}))


@router.get("/v1/operations/{task_id}")
async def operation(task_id: str, services: Context) -> Response:
    """Return the state of an operation or a rollout, with its result or error.

    The result of a rollout with over 524,288 log-probabilities has `packed` in place of `samples`.
    """
    return reply(success(await services.pools.control.run(services.client.operation, task_id), task_id))
