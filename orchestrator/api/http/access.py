"""Applies the rules of `orchestrator.net.access` to the API's requests."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from orchestrator.api.http.addresses import enter_prefix, leave_prefix
from orchestrator.api.http.context import Services
from orchestrator.api.http.replies import error_shape_at, reply
from orchestrator.errors import InvalidRequest, RegattaError
from orchestrator.net.access import (
    OWNER_ONLY,
    is_cross_site,
    is_key,
    is_loopback,
    is_own_user,
    is_owner_only,
    may_be_dns_rebinding,
)
from orchestrator.protocol.episode_settings import BASE_PATH, CREDENTIAL, id_for
from orchestrator.protocol.operations import UpdateWeights
from orchestrator.settings import ConnectionSettings, ListenSettings

PUBLIC_PATHS = ("/", "/health")
_AGENT_PATH = re.compile(f"/v1/episodes/({CREDENTIAL})(/.*)?", re.DOTALL)


def check_update(services: Services, arguments: Mapping[str, Any]) -> None:
    """Stop a remote or unknown caller from making the coordinator read any path. This call may block on Redis."""
    path = UpdateWeights.parse(arguments).model_path
    is_known = services.connection.api_key is not None or is_owner_only(services.connection, services.settings)
    if path is None or (is_known and is_loopback(services.settings.host)):
        return
    _, model = services.client.fleet.snapshot().started()
    if model.weights_dir is None:
        raise InvalidRequest(
            "model_path: the API listens beyond loopback or has --allow-open, so updates by path need the "
            "coordinator's --weights-dir; set it, or upload the checkpoint",
            "model_path",
        )


class Unauthorised(RegattaError):
    """The key is missing or wrong."""

    http_status = 401


class Forbidden(RegattaError):
    """The request is from another user or another site's page, or beyond what an agent may do."""

    http_status = 403


class UserCheckingProtocol(HttpToolsProtocol):
    """Notes whether a connection is from the fleet's own user. `scope["client"]` would follow forwarded headers."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {"is_own_user": is_own_user(transport.get_extra_info("socket"))}


class AccessMiddleware:
    """This is plain ASGI middleware, because Starlette's base class interferes with streaming and disconnects."""

    def __init__(self, app: ASGIApp, connection: ConnectionSettings, settings: ListenSettings) -> None:
        self._app = app
        self._key = connection.api_key
        self._host = settings.host
        self._is_owner_only = is_owner_only(connection, settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        address = leave_prefix(scope)  # The rules are the same at a policy's address, so they see the path without it.
        shape = error_shape_at(scope.get("path", ""))
        try:
            if scope["type"] != "lifespan":
                scope.setdefault("state", {})["error_shape"] = shape
                self._admit(scope)
            if address is not None:
                enter_prefix(scope, address)
        except (Unauthorised, Forbidden, InvalidRequest) as refusal:
            await reply(shape(refusal), refusal.http_status)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _admit(self, scope: Scope) -> None:
        """Refuse a caller who lacks the trainer's access, except under a `base_url`, where the route decides."""
        is_agent = _admit_agent(scope)
        try:
            self._check(scope)
        except (Unauthorised, Forbidden):
            if not is_agent:
                raise
        else:
            scope["state"]["is_trainer"] = True

    def _check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if self._key is None and may_be_dns_rebinding(headers, self._host):
            raise Forbidden("without REGATTA_API_KEY, use localhost or an IP address as the host")
        if (scope["path"] or "/") in PUBLIC_PATHS and scope.get("method") in ("GET", "HEAD"):
            return
        if self._is_owner_only and not scope.get("state", {}).get("is_own_user"):
            raise Forbidden(OWNER_ONLY)
        if self._key is not None:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            if not any(is_key(key.strip().encode(), self._key.get_secret_value()) for key in given if key):
                raise Unauthorised("this fleet needs its key, as `Authorization: Bearer <key>` or `x-api-key: <key>`")
        if is_cross_site(headers):
            raise Forbidden("pages of other sites may not use this fleet")


def _admit_agent(scope: Scope) -> bool:
    """Return whether the path is under a `base_url`, and put the episode's id in place of its credential.

    So no log or error can quote a credential. A made-up one gives an id that no episode has.
    """
    found = _AGENT_PATH.fullmatch(scope["path"])
    if found is None:
        return False
    credential, route = found.groups("")
    if not route.startswith("/v1/"):
        raise Forbidden("an episode's base_url serves only /chat/completions, /responses, /messages and /models")
    scope["path"] = BASE_PATH.format(episode_id=id_for(credential)) + route.removeprefix("/v1").rstrip("/")
    scope["raw_path"] = None
    scope["state"]["is_agent"] = True
    return True
