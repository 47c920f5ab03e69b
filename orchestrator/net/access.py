"""The rules for who may use the API and Flower. Each server applies them to its own framework's requests."""

import hashlib
import hmac
import ipaddress
import os
import socket
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from orchestrator.errors import StartupError
from orchestrator.net.peers import peer_uid
from orchestrator.settings import ConnectionSettings, ListenSettings

OWNER_ONLY = (
    "this fleet has no key, so it serves only the user who started it; "
    "connect as that user, or have the fleet started with REGATTA_API_KEY and send that key"
)


def is_loopback(host: str) -> bool:
    """Only `localhost` and loopback addresses count. Other names are not resolved, because DNS answers can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_key(key: str) -> None:
    """Refuse a key that cannot go in a header. An HTTP library would refuse it too, but would quote it in the error."""
    if not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise StartupError("the API key (REGATTA_API_KEY) must be printable ASCII, with no space at either end")


def is_key(given: bytes, key: str) -> bool:
    """Compare digests, so that the time taken reveals neither the key nor its length."""
    return hmac.compare_digest(hashlib.sha256(given).digest(), hashlib.sha256(key.encode()).digest())


def is_owner_only(connection: ConnectionSettings, settings: ListenSettings) -> bool:
    return connection.api_key is None and not settings.allow_open


def is_own_user(accepted: Any) -> bool:
    """Whether this process's user holds the other end of a socket. A server asks once for each connection."""
    return peer_uid(accepted) == os.geteuid()


def check_start(connection: ConnectionSettings, settings: ListenSettings) -> None:
    """Refuse to start a server that could not keep strangers out, unless it was told not to."""
    advice = "set REGATTA_API_KEY, or pass --allow-open"
    if connection.api_key is not None:
        check_key(connection.api_key.get_secret_value())
    elif not settings.allow_open:
        if not is_loopback(settings.host):
            raise StartupError(f"--host {settings.host} would open the fleet to anyone who can reach it; {advice}")
        if not _can_tell_users_apart():
            raise StartupError(f"this system does not say which user has made a connection; {advice}")


def is_other_origin(origin: str | None, host: str) -> bool:
    """Whether an `Origin` header names another host or port than the request's `Host` header does."""
    return origin is not None and origin.partition("://")[2] != host


def is_cross_site(headers: Mapping[str, str]) -> bool:
    """Whether a browser sent this request for another site's page. Other programs send neither of these headers."""
    if "sec-fetch-site" in headers:  # Browsers send it only to loopback and over HTTPS.
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    return "origin" in headers and is_other_origin(headers["origin"].lower(), headers.get("host", "?").lower())


def may_be_dns_rebinding(headers: Mapping[str, str], listen_host: str) -> bool:
    """Whether the request may come from a site that has pointed its own DNS name at this machine.

    A browser treats such a site's pages as same-origin, so only the name in `Host` gives them away.
    """
    try:
        name = urlsplit(f"//{headers.get('host', 'localhost')}").hostname or ""
    except ValueError:
        return True
    if name in ("localhost", listen_host.lower()) or _is_ip_address(name):
        return False
    # A server that listens beyond loopback cannot know all its legitimate DNS names, so it refuses an unknown name
    # only if there is an Origin too. Browsers send Origin with every write, and the status page only reads.
    return is_loopback(listen_host) or "origin" in headers


def _can_tell_users_apart() -> bool:
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()),
        server.accept()[0] as accepted,
    ):
        return is_own_user(accepted)


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
