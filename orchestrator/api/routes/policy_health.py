"""`GET /v1/policy_health`: the figures of every version that the archive knows, which the status page plots."""

from fastapi import APIRouter, Response
from pydantic import Field

from orchestrator.api.http.context import Context
from orchestrator.api.http.replies import reply
from orchestrator.api.routes.rollouts import archive_of
from orchestrator.archive import health
from orchestrator.protocol.rollouts import Name
from orchestrator.protocol.validation import Checked

router = APIRouter()


class _Cursor(Checked):
    after: int = Field(ge=0, lt=2**63)
    policy: Name | None


@router.get("/v1/policy_health")
async def policy_health(services: Context, after: str = "0", policy: str = "") -> Response:
    cursor = _Cursor.check({"after": after or 0, "policy": policy or None})

    def read() -> Response:
        with archive_of(services).snapshot() as db:
            return reply(health.changes(db, cursor.after, cursor.policy))

    return await services.pools.archive.run(read)
