"""What an operation says of its sender, by which the fleet refuses a trainer that another has superseded."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, ValidationError

from orchestrator.errors import Conflict, InvalidRequest
from orchestrator.protocol.policies import Policy, Tenure
from orchestrator.protocol.weights import Record

SENDER = "regatta_sender"
"""The Celery header that holds a `Sender`."""


class Sender(Record):
    id: str | None = None
    runs: dict[str, int] = Field(default={})
    """A client's run in each policy that it has known, by the policy's key."""
    take_overs: int | None = None
    """The fleet's count of take-overs when the client was made. A later one supersedes it in any other policy."""
    policy: str | None = None
    """The policy that the client is bound to."""
    is_aside: bool = False
    """That policy is not the default one."""
    uses_adapter_routes: bool = False
    address: str | None = None
    """The policy at whose address the operation was sent, and which stands for the whole fleet there."""

    @classmethod
    def of(cls, headers: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(headers.get(SENDER) or {})
        except ValidationError as error:
            raise InvalidRequest(f"the header {SENDER}: {InvalidRequest.from_validation(error)}") from None

    def is_behind(self, key: str, held: Tenure, oldest: int) -> bool:
        """Return whether this is a client of a run before `oldest`."""
        if self.holds(held):
            return False
        if key in self.runs:
            return self.runs[key] < oldest
        return self.take_overs is not None and self.take_overs < held.take_over

    def holds(self, held: Tenure) -> bool:
        return self.id is not None and self.id == held.trainer

    def follows_default(self, held: Tenure) -> bool:
        """Return whether a take-over of the default policy supersedes the sender in another name."""
        return not (held.take_over or self.is_aside or self.holds(held))


def superseded(name: str, held: Tenure) -> Conflict:
    where = f"is in run {held.run}" if isinstance(held, Policy) else f"was dropped or claimed, and is in run {held.run}"
    return Conflict(
        f"policy {name!r} {where}, and this operation comes from another run; "
        "a trainer that starts again calls take_over first",
        "run",
    )
