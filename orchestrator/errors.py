"""Every error that Regatta raises on purpose.

An error crosses Redis as its class name and `args`, so a subclass adds no constructor arguments of its own.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class RegattaError(Exception):
    """`field` names the argument at fault, when there is one."""

    http_status = 500

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(*((message,) if field is None else (message, field)))
        self.message = message
        self.field = field

    def __str__(self) -> str:
        return self.message


class InvalidRequest(RegattaError):
    """An argument is missing, unknown or out of range."""

    http_status = 400

    @classmethod
    def from_validation(cls, error: "ValidationError") -> "InvalidRequest":
        first = error.errors(include_url=False, include_input=False)[0]
        reason = "not supported" if first["type"] == "extra_forbidden" else first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            return cls(reason)
        field, *inner = first["loc"]
        place = str(field) + "".join(f"[{part}]" for part in inner if isinstance(part, int))
        return cls(f"{place}: {reason}", str(field))

    @classmethod
    def not_loaded(cls, label: str, run: int | None) -> "InvalidRequest":
        version = repr(label) if run is None else f"{label!r} of run {run}"
        return cls(f"weight_version: version {version} is not pinned or served; pin it first", "weight_version")

    @classmethod
    def no_room_for(cls, label: str) -> "InvalidRequest":
        return cls(
            f"weight_version: version {label!r} is no longer served, and newer weights needed its room in "
            "--weights-memory; pin it, or give the workers more",
            "weight_version",
        )


class ContextFull(InvalidRequest):
    """The prompt, or the prompt and the tokens that must follow it, do not fit in the model's context."""

    @classmethod
    def of(cls, field: str, tokens: int, limit: int, how: str = "") -> "ContextFull":
        """Harnesses look for these words: Claude Code for the first sentence, LiteLLM and verifiers for the second."""
        return cls(
            f"{field}: prompt is too long: {tokens} tokens > {limit} maximum. This model's maximum context length is "
            f"{limit} tokens (max_model_len), and the request needs {how or tokens}",
            field,
        )


class InvalidCheckpoint(RegattaError):
    """A checkpoint is unreadable, damaged or made for another model."""

    http_status = 400


class NotFound(RegattaError):
    """No such operation, version or model."""

    http_status = 404

    @classmethod
    def policy(cls, name: str | None) -> "NotFound":
        return cls(f"no policy is called {name!r}; /v1/models lists them", "policy")


class Conflict(RegattaError):
    """The request contradicts an earlier one, such as a reused version label."""

    http_status = 409


class Overtaken(Conflict):
    """A later operation undid this one before it was in force."""


class UpdateRefused(RegattaError):
    """A worker could not stage the weights, or the store had no room. The fleet is on the old version."""

    http_status = 422


class Overloaded(RegattaError):
    """The queue is full. Nothing was accepted, so try again later."""

    http_status = 429


class RolloutFailed(RegattaError):
    """The weights overflowed on the rollout, engines kept dying while they ran it, or its result cannot be stored."""


class Unavailable(RegattaError):
    """Redis cannot be reached or cannot write, or the fleet has not started yet."""

    http_status = 503

    @classmethod
    def not_started(cls) -> "Unavailable":
        return cls("the fleet has not started: no coordinator has announced a model")


class RecordLost(Unavailable):
    """A task's record is gone: it expired, or Redis lost its data."""


class DeadlineExceeded(RegattaError):
    """A task passed its deadline. The message says whether the task had taken effect."""

    http_status = 504


class StartupError(RegattaError):
    """A process cannot start. The message is the whole cause, on one line."""
