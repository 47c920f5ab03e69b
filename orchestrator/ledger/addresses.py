"""Where the fleet's APIs listen, for a client that was only told where Redis is.

Each API subscribes to a channel that is named after its address. Redis thus forgets a dead one at once.
"""

import socket

from orchestrator.ledger.connection import Connection, Subscription


class Addresses:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # Channels belong to no database, and two fleets may share a server.
        self._prefix = f"regatta:api:{connection.database}:{socket.gethostname()} "

    def announce(self, url: str) -> Subscription:
        return Subscription(self._connection, [self._prefix + url], lambda _: None)

    def on_this_host(self) -> str | None:
        """Return the URL of a running API on this host. How another host's is reached, only the user knows."""
        channels: list[str] = self._connection.run(lambda client: client.pubsub_channels("regatta:api:*"))
        return min((one.removeprefix(self._prefix) for one in channels if one.startswith(self._prefix)), default=None)
