"""The rule for which hosts a caller may make the receiver connect to."""

import ipaddress
import socket
from collections.abc import Collection, Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

import psutil

from orchestrator.errors import InvalidRequest

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

FORWARDING_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")
"""A proxy adds one of these. The peer is then not the caller, and what the header says may be made up."""


class HostRefused(InvalidRequest):
    """The host is neither the caller's own nor one that the API's settings allow."""

    http_status = 403


def parse_address(text: str) -> Address:
    address = ipaddress.ip_address(text.partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    # A trainer that listens on every interface may name that address, and a connection to it goes to loopback.
    return type(address)("127.0.0.1" if address.version == 4 else "::1") if address.is_unspecified else address


def choose(
    named: Sequence[Address], caller: Address | None, own: Collection[Address], listed: Sequence[Network]
) -> str:
    """Return the first allowed one of a name's addresses. `own` has this host's, and `caller` is unknown if `None`."""

    def is_here(address: Address) -> bool:
        return address.is_loopback or address in own

    for address in named:
        is_callers = caller is not None and (address == caller or (is_here(address) and is_here(caller)))
        if is_callers or any(address in network for network in listed):
            return str(address)
    why = f"is not the caller's own host, {caller}" if caller else "cannot be told to be the caller's behind a proxy"
    raise HostRefused(f"the group's address, {named[0]}, {why}; add it to the API's --collective-hosts")


def allowed_address(host: str, peer: str | None, listed: Sequence[Network]) -> str:
    """Resolve a name once, and return an address, so that a second answer from DNS cannot lead elsewhere."""
    try:
        found = socket.getaddrinfo(host.removeprefix("[").removesuffix("]"), None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        raise InvalidRequest(f"the group's host, {host!r}, has no address") from None
    # vLLM's trainers listen on IPv4 alone, also under a name that has both kinds of address.
    named = sorted((parse_address(str(entry[4][0])) for entry in found), key=lambda address: address.version)
    interfaces = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    own = {parse_address(entry.address) for entry in interfaces if entry.family in (socket.AF_INET, socket.AF_INET6)}
    return choose(named, parse_address(peer) if peer else None, own, listed)
