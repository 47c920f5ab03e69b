"""Applies the rules of `orchestrator.net.access` to every request. Flower's own check would miss /metrics."""

import base64
from http import HTTPStatus
from typing import Any
from weakref import WeakSet

from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPServerRequest
from tornado.iostream import IOStream
from tornado.web import RequestHandler

from orchestrator.net.access import OWNER_ONLY, is_key, is_loopback, is_other_origin, is_own_user

_OPEN_PATH = "/healthcheck"
_SEARCH_PATH = "/tasks/datatable"
_own_streams: WeakSet[IOStream] = WeakSet()


class UserCheckingServer(HTTPServer):
    def handle_stream(self, stream: IOStream, address: Any) -> None:
        if is_own_user(stream.socket):
            _own_streams.add(stream)
        super().handle_stream(stream, address)


def refusal(request: HTTPServerRequest, password: str | None, *, owner_only: bool) -> tuple[HTTPStatus, str] | None:
    if is_other_origin(request.headers.get("Origin"), request.host):
        return HTTPStatus.FORBIDDEN, "Another site's page may not use Flower."
    if owner_only and not is_loopback(request.host_name.strip("[]")):  # DNS rebinding cannot give such a name.
        return HTTPStatus.FORBIDDEN, "Without an API key, Flower answers only as localhost."
    if owner_only and request.path != _OPEN_PATH and getattr(request.connection, "stream", None) not in _own_streams:
        return HTTPStatus.FORBIDDEN, OWNER_ONLY
    if password is not None and request.path != _OPEN_PATH and not _has_password(request, password):
        return HTTPStatus.UNAUTHORIZED, "Sign in with any user name, and the API key as the password."
    if request.method not in ("GET", "HEAD") and request.path != _SEARCH_PATH:
        return HTTPStatus.FORBIDDEN, "Flower is read-only."
    return None


def _has_password(request: HTTPServerRequest, password: str) -> bool:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    try:
        given = base64.b64decode(credentials).partition(b":")[2] if scheme.lower() == "basic" else credentials.encode()
    except ValueError:
        return False
    return is_key(given, password)


class RefusalHandler(RequestHandler):
    def initialize(self, status: HTTPStatus, reason: str) -> None:
        self._answer = status, reason

    def check_xsrf_cookie(self) -> None:
        """Skip this check, or Tornado would refuse the request first and give a misleading reason."""

    def prepare(self) -> None:
        status, reason = self._answer
        self.set_status(status)
        self.set_header("Content-Type", "text/plain")
        if status == HTTPStatus.UNAUTHORIZED:
            self.set_header("WWW-Authenticate", 'Basic realm="Regatta", charset="UTF-8"')
        self.finish(reason)
