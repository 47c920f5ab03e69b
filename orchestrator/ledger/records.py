"""Celery's result records, as JSON that a stock Celery app reads."""

import json
from datetime import UTC, datetime
from typing import Any

from orchestrator import errors
from orchestrator.protocol import json_pieces

Record = dict[str, Any]
TERMINAL = ("SUCCESS", "FAILURE", "REVOKED")
_ROLLOUT_START = b'{"status":"SUCCESS","result":{"prompt_token_ids":'


def key(task_id: str) -> str:
    return f"celery-task-meta-{task_id}"


def _record(task_id: str, status: str, result: object) -> Record:
    done = datetime.now(UTC).isoformat() if status in TERMINAL else None
    # The script looks for the status in the first few bytes, where Celery puts it too.
    return {
        "status": status,
        "result": result,
        "traceback": None,
        "children": [],
        "date_done": done,
        "task_id": task_id,
    }


def _encode(task_id: str, status: str, result: object) -> str:
    # These records are small. They may quote a file name that is not valid Unicode, which orjson would refuse.
    return json.dumps(_record(task_id, status, result), separators=(",", ":"))


def rollout_ending(task_id: str, result: dict[str, object]) -> bytes:
    """The terminal record for a rollout's result."""
    return b"".join(json_pieces.encode(_record(task_id, "SUCCESS", result)))


def decode(text: bytes) -> Record:
    record: Record = json_pieces.decode(text) if text.startswith(_ROLLOUT_START) else json.loads(text)
    return record


def pending(task_id: str) -> str:
    return _encode(task_id, "PENDING", None)


def ending(task_id: str, outcome: object) -> str:
    """The terminal record for a result or an exception."""
    if not isinstance(outcome, Exception):
        return _encode(task_id, "SUCCESS", outcome)
    error = outcome if isinstance(outcome, errors.RegattaError) else errors.RegattaError(repr(outcome))
    described = {"exc_type": type(error).__name__, "exc_message": error.args, "exc_module": errors.__name__}
    return _encode(task_id, "FAILURE", described)


def error_of(record: Record) -> errors.RegattaError | None:
    if record["status"] == "REVOKED":
        return errors.Conflict(f"task {record['task_id']} was revoked")
    if record["status"] != "FAILURE":
        return None
    name, arguments = record["result"]["exc_type"], record["result"]["exc_message"]
    if record["result"].get("exc_module") != errors.__name__:
        return errors.RegattaError(f"{name}: {arguments}")
    kind: type[errors.RegattaError] = getattr(errors, name, errors.RegattaError)
    return kind(*arguments)


def unpack(record: Record) -> Any:
    """Return the result of a terminal record, or raise its error."""
    if error := error_of(record):
        raise error
    return record["result"]
