"""`GET /v1/policy_health`: the figures of every version that the archive knows, which the status page plots."""

from fastapi import APIRouter, Request, Response
from pydantic import Field

from orchestrator.api.http.bodies import Fields
from orchestrator.api.http.context import Context
from orchestrator.api.http.replies import reply
from orchestrator.api.http.schemas import takes
from orchestrator.api.routes.rollouts import archive_of
from orchestrator.archive import health
from orchestrator.protocol.rollouts import Name

router = APIRouter()


class _Cursor(Fields):
    after: int = Field(default=0, ge=0, lt=2**63)
    """An earlier answer's `next`. Only the versions that have changed since are listed."""
    policy: Name | None = None
    """Lists only this policy's versions. `default` names the default policy."""


@router.get("/v1/policy_health")
@takes(query=_Cursor)
async def policy_health(request: Request, services: Context) -> Response:
    """Return `{versions, next, more}`: the figures of up to 1,000 versions, from their archived samples."""
    cursor = _Cursor.parse({name: value or None for name, value in request.query_params.items()})

    def read() -> Response:
        with archive_of(services).snapshot() as db:
            return reply(health.changes(db, cursor.after, cursor.policy))

    return await services.pools.archive.run(read)
