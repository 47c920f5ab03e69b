"""Where the fleet's APIs listen, for a client that was only told where Redis is.

Each API subscribes to a channel that is named after its address. Redis thus forgets a dead one at once.
"""

import socket

from orchestrator.ledger.connection import Connection, Subscription


def _prefix(connection: Connection) -> str:
    """Channels belong to no database, and two fleets may share a server."""
    return f"regatta:api:{connection.redis.get_connection_kwargs().get('db', 0)}:"


class Addresses:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def announce(self, url: str) -> Subscription:
        channel = f"{_prefix(self._connection)}{socket.gethostname()} {url}"
        return Subscription(self._connection, [channel], lambda _: None)

    def on_this_host(self) -> str | None:
        """Return the URL of a running API on this host. How another host's is reached, only the user knows."""
        prefix = _prefix(self._connection)
        channels: list[str] = self._connection.run(lambda client: client.pubsub_channels(prefix + "*"))
        found = (channel.removeprefix(prefix).rpartition(" ") for channel in channels)
        return min((url for host, _, url in found if host == socket.gethostname()), default=None)
