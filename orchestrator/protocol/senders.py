"""What an operation says of its sender, by which the fleet refuses a trainer that another has superseded."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, ValidationError

from orchestrator.errors import Conflict, InvalidRequest
from orchestrator.protocol.policies import Policy, Vacancy
from orchestrator.protocol.weights import Record

SENDER = "regatta_sender"
"""The Celery header that holds a `Sender`."""


class Sender(Record):
    runs: dict[str, int] = Field(default={})
    """A client's run in each policy that it has known, by the policy's key."""
    take_overs: int | None = None
    """The fleet's count of take-overs when the client was made. A later one supersedes it in any other policy."""
    policy: str | None = None
    """The policy that the client is bound to."""
    trains_default: bool = False
    """The sender knows nothing of policies, and its adapters' names belong to its run of the default policy."""

    @classmethod
    def of(cls, headers: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(headers.get(SENDER) or {})
        except ValidationError as error:
            raise InvalidRequest(f"the header {SENDER}: {InvalidRequest.from_validation(error)}") from None

    def is_behind(self, key: str, held: Policy | Vacancy, run: int) -> bool:
        """Return whether the client belongs to a run before `run`."""
        if key in self.runs:
            return self.runs[key] < run
        return self.take_overs is not None and self.take_overs < held.take_over


def superseded(name: str, held: Policy | Vacancy) -> Conflict:
    where = f"is in run {held.run}" if isinstance(held, Policy) else f"was dropped or claimed, and is in run {held.run}"
    return Conflict(
        f"policy {name!r} {where}, and this operation comes from another run; "
        "a trainer that starts again calls take_over first",
        "run",
    )
