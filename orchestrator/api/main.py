"""The API process."""

import asyncio
import ctypes
import gc
import logging
import resource
import socket
from contextlib import closing, suppress
from types import FrameType

import uvicorn

from orchestrator.api.app import create_api
from orchestrator.api.http.access import UserCheckingProtocol
from orchestrator.api.http.context import Services
from orchestrator.client import Client
from orchestrator.net.access import check_start, is_owner_only
from orchestrator.net.listening import http_url, listen
from orchestrator.settings import ApiSettings, ConnectionSettings

_BACKLOG = 8192
_KEEP_ALIVE = 120
"""Seconds to keep an idle connection. Clients close theirs sooner, so no request meets a closing connection."""
_GRACE = 3.0
"""Seconds that callers get, at shutdown, to read their answers."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

logger = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def __init__(self, services: Services) -> None:
        config = uvicorn.Config(
            create_api(services),
            http=UserCheckingProtocol if is_owner_only(services.connection, services.settings) else "auto",
            log_config=None,
            access_log=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE,
        )
        super().__init__(config)
        self._waits = services.waits

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Only ask for a shutdown. Uvicorn would raise the signal again, and exit before rollouts are cancelled."""
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._waits.stop()
        asyncio.get_running_loop().call_later(_GRACE, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _allow_many_connections() -> None:
    """Each waiting request holds a socket, and the usual soft limit is 1,024 files."""
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _return_freed_bodies() -> None:
    """glibc would keep the memory of a burst of bodies, which doubles what their waiting requests seem to hold."""
    with suppress(AttributeError):  # Other C libraries have no such setting.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**17)
        mallopt(_M_TRIM_THRESHOLD, 2**22)


def run_api(redis_url: str, connection: ConnectionSettings, settings: ApiSettings) -> None:
    check_start(connection, settings)
    _allow_many_connections()
    _return_freed_bodies()
    with listen(settings.host, settings.port, "--port") as listener, Client(redis_url) as client:
        client.runs = None  # The API sends operations for every trainer, so its client belongs to no run.
        services = Services(client, settings, connection)
        address = client.addresses.announce(http_url(settings.host, settings.port))
        # The pools close first, because their last calls may still hand rollouts to the clean-up thread.
        with closing(services.cleanup), closing(services.pools), closing(address):
            server = _Server(services)
            gc.freeze()  # Garbage collection blocks the event loop, so it should skip what imports have created.
            logger.info("listening on %s:%d", settings.host, settings.port)
            server.run([listener])
