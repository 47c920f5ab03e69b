"""JSON replies, and errors in the shape that each family of routes uses."""

import json
import re
from collections.abc import Callable

from fastapi import APIRouter, Depends, Request, Response

from orchestrator.api.http.bodies import Json
from orchestrator.errors import ContextFull, RegattaError

ErrorShape = Callable[[RegattaError], Json]

_RETRY_LATER = {"Retry-After": "1"}
_NEVER_RETRY = {"x-should-retry": "false"}
"""The `openai` and `anthropic` packages repeat a request after a 409 or a 500, unless this header tells them not to."""
_NEEDS_KEY = {"WWW-Authenticate": "Bearer"}
_HEADERS = {401: _NEEDS_KEY, 409: _NEVER_RETRY, 429: _RETRY_LATER, 500: _NEVER_RETRY, 503: _RETRY_LATER}
_ERROR_TYPES = {404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _ERROR_TYPES | {
    401: "authentication_error",
    403: "permission_error",
    409: "conflict_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}
_MESSAGES_PATH = re.compile("/v1/messages(/|$)")


def reply(content: object, status: int = 200) -> Response:
    # The JSON is escaped to ASCII, because a message may quote a file name that is not valid Unicode.
    return Response(json.dumps(content, separators=(",", ":")), status, _HEADERS.get(status), "application/json")


def openai_error(error: RegattaError) -> Json:
    status = error.http_status
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = "context_length_exceeded" if isinstance(error, ContextFull) else status
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": code}}


def anthropic_error(error: RegattaError) -> Json:
    status = error.http_status
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    fields: Json = {"type": kind, "message": error.message}
    if error.field == "thread":  # Anthropic's tool runner asks for one, and at this code sends whole histories instead.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}


def error_shape_at(path: str) -> ErrorShape:
    """The path decides, because a request may be refused before it has a route."""
    return anthropic_error if _MESSAGES_PATH.search(path) else openai_error


def router_with_errors(shape: ErrorShape) -> APIRouter:
    """Make a router whose error replies have this shape instead of OpenAI's."""

    async def note_shape(request: Request) -> None:
        request.state.error_shape = shape

    return APIRouter(dependencies=[Depends(note_shape)])
