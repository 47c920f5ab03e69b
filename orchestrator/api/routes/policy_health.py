"""`GET /v1/policy_health`: the figures of every version that the archive knows, which the status page plots."""

from fastapi import APIRouter, Response
from pydantic import Field

from orchestrator.api.http.bodies import Fields
from orchestrator.api.http.context import Context
from orchestrator.api.http.replies import reply
from orchestrator.api.http.schemas import InQuery
from orchestrator.api.routes.rollouts import archive_of
from orchestrator.archive import health
from orchestrator.ledger.addressed import health_at
from orchestrator.protocol.rollouts import Name

router = APIRouter()


class _Cursor(Fields):
    after: int = Field(default=0, ge=0, lt=2**63)
    """An earlier answer's `next`. Only the versions that have changed since are listed."""
    policy: Name | None = None
    """Lists only this policy's versions. `default` names the default policy."""


@router.get("/v1/policy_health")
async def policy_health(query: InQuery[_Cursor], services: Context) -> Response:
    """Return `{versions, next, more}`: the figures of up to 1,000 versions, from their archived samples."""

    def read() -> Response:
        address = services.address
        policy = address.outer(query.policy) if address and query.policy else query.policy
        with archive_of(services).snapshot() as db:
            page = health.changes(db, query.after, policy)
        return reply(page | {"versions": health_at(address, page["versions"])} if address else page)

    return await services.pools.archive.run(read)
