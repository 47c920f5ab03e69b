"""Which user is at the other end of a loopback connection, from Linux's sock_diag(7)."""

import socket
import struct
from typing import Any

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ALL_STATES, _NO_COOKIE, _TCP_LISTEN = 2**32 - 1, 2**64 - 1, 10
_REQUEST = struct.Struct("=IHH8x BB2xI 36s4xQ")
"""An `nlmsghdr` and an `inet_diag_req_v2`. It names one socket, so the kernel does a single hash lookup."""
_REPLY = struct.Struct("=4xH10x xB2x 48x 12xII")
"""This reads the type from an `nlmsghdr`, and the socket's state, uid and inode from an `inet_diag_msg`."""


def peer_uid(connection: Any) -> int | None:
    """The owner of the socket that is connected to this one, or `None` if the kernel knows of no open one."""
    try:
        family, peer, own = connection.family, connection.getpeername(), connection.getsockname()
        addresses = (socket.inet_pton(family, end[0]) for end in (peer, own))
        ends = struct.pack("!HH16s16s", peer[1], own[1], *addresses)
        header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_REQUEST.pack(*header, family, socket.IPPROTO_TCP, _ALL_STATES, ends, _NO_COOKIE))
            kind, state, uid, inode = _REPLY.unpack_from(kernel.recv(4096, socket.MSG_DONTWAIT))
    except (OSError, AttributeError, struct.error):  # Only Linux has AF_NETLINK.
        return None
    # A closed socket has no inode, and may show root as its owner. For one that is gone, the kernel answers with
    # whichever socket listens on its port.
    return uid if kind == _SOCK_DIAG_BY_FAMILY and inode and state != _TCP_LISTEN else None
