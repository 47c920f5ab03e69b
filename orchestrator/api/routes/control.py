"""The native control routes. They answer in FastDeploy's envelope."""

from fastapi import Request, Response
from pydantic import ConfigDict, Field

from orchestrator.api.http.bodies import Fields, Json, read_object
from orchestrator.api.http.context import Context
from orchestrator.api.http.dispatch import PolicyQuery, await_operation, is_paused, submit_operation
from orchestrator.api.http.replies import reply, router_with_errors
from orchestrator.api.http.schemas import Merged, takes
from orchestrator.errors import InvalidRequest, RegattaError
from orchestrator.protocol import operations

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
    "/v1/drop_policy": (operations.DROP_POLICY, "Remove a policy once its rollouts have ended or a pause holds them."),
    "/v1/take_over": (operations.TAKE_OVER, "Begin a new run, which ends the last trainer's pause and rollouts."),
    "/v1/audit": (operations.AUDIT, "Score archived samples again, and report in `passed` whether they agree."),
}


class _OperationQuery(Fields):
    """The query arguments that need converting from text. Others go to the task, which refuses unknown ones."""

    model_config = ConfigDict(extra="allow")

    wait: bool = True
    """With false, the answer is 202 at once, and `Location` has the operation's address."""
    timeout: float | None = None
    clear_cache: bool | None = None
    verify_checksum: bool | None = None
    abort_all: bool | None = None
    run: int | None = None
    sender_run: int | None = None
    base_run: int | None = None
    last: int | None = None
    tolerance: float | None = None
    patience: float | None = None


class _Page(Fields):
    limit: int = Field(default=100, ge=1, le=1000)
    """The most operations to list."""


def success(result: object, task_id: str | None = None) -> Json:
    return {"request_id": task_id, "status": "success", "error_message": None, "result": result}


def failure(error: RegattaError, task_id: str | None = None) -> Json:
    return {"request_id": task_id, "status": "error", "error_message": error.message, "result": None}


router = router_with_errors(failure)


def _arguments(request: Request, query: _OperationQuery, body: Json) -> Json:
    given = query.model_dump(exclude_unset=True, exclude={"wait"})
    for name in given.keys() & {"req_ids", "tags"}:
        given[name] = [item.strip() for items in request.query_params.getlist(name) for item in items.split(",")]
    for name in given.keys() & body.keys():
        if body[name] not in (None, given[name]):
            raise InvalidRequest(f"{name}: the query and the body disagree", name)
    return body | given


def _add_operation(path: str, task: str, summary: str) -> None:
    @router.post(path, name=task, description=summary)
    @takes(operations.ARGUMENTS[task], query=Merged([_OperationQuery], ["wait"]))
    async def run(request: Request, services: Context) -> Response:
        query = _OperationQuery.parse(request.query_params)
        handle = await submit_operation(
            request, services, task, _arguments(request, query, await read_object(request, services))
        )
        if not query.wait:
            accepted = reply(success(None, handle.id), 202)
            accepted.headers["Location"] = f"/v1/operations/{handle.id}"
            return accepted
        try:
            return reply(success(await await_operation(request, services, handle), handle.id))
        except RegattaError as error:
            return reply(failure(error, handle.id), error.http_status)


for _path, _operation in _OPERATIONS.items():
    _add_operation(_path, *_operation)


@router.get("/v1/is_paused", name="is_paused")
@takes(query=PolicyQuery)
async def paused(request: Request, services: Context) -> Response:
    """Say in `is_paused` whether the fleet, or one policy, is paused."""
    return reply(success({"is_paused": await is_paused(request, services)}))


@router.get("/v1/versions")
@takes(query=PolicyQuery)
async def versions(request: Request, services: Context) -> Response:
    """Return a policy's served `version`, and its kept `versions` from oldest to newest."""
    policy = PolicyQuery.parse(request.query_params).policy
    return reply(success(await services.pools.control.run(services.client.versions, policy)))


@router.get("/v1/operations")
@takes(query=_Page)
async def recent_operations(request: Request, services: Context) -> Response:
    """List the last 200 operations at most, newest first."""
    limit = _Page.parse(request.query_params).limit
    return reply(success({"operations": await services.pools.control.run(services.client.operations, limit)}))


@router.get("/v1/operations/{task_id}")
async def operation(task_id: str, services: Context) -> Response:
    """Return the state of an operation or a rollout, with its result or error.

    The result of a rollout with over 524,288 log-probabilities has `packed` in place of `samples`.
    """
    return reply(success(await services.pools.control.run(services.client.operation, task_id), task_id))
