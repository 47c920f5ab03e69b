"""Serves every route under `/policies/{name}` too. `Services.at` then confines the route to that policy."""

import re
from urllib.parse import quote, unquote

from starlette.types import Scope

from orchestrator.api.http.bodies import Fields
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.policies import SEPARATOR
from orchestrator.protocol.rollouts import Name

_ADDRESS = re.compile(b"/policies/([^/]+)(.*)", re.DOTALL)


class _Named(Fields):
    policy: Name


def leave_prefix(scope: Scope) -> str | None:
    """Take a policy's address off the path, and return the name in it. A slash in a name is written as `%2F`."""
    found = _ADDRESS.fullmatch(scope.get("raw_path") or b"")
    if found is None:
        return None
    name, scope["path"] = map(unquote, found.groups())
    scope["raw_path"] = None
    return name


def enter_prefix(scope: Scope, name: str) -> None:
    """Make the address the request's root. Routes are matched below it, and redirects and `base_url` stay inside it."""
    _Named.parse({"policy": name})
    if SEPARATOR in name or name.endswith(SEPARATOR[0]):
        raise InvalidRequest(f"policy: an address's name may not hold {SEPARATOR!r} or end in a colon", "policy")
    scope["root_path"] = f"/policies/{quote(name, safe='')}"
    scope["path"] = scope["root_path"] + scope["path"]
    scope["state"]["address"] = name
