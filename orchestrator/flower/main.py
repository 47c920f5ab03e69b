"""The Flower process."""

import asyncio
import logging
import os
from typing import Any

from flower.api.tasks import GetQueueLengths
from flower.app import Flower
from flower.options import options
from flower.urls import settings as page_settings
from flower.views.broker import BrokerView
from tornado.httputil import HTTPServerRequest
from tornado.ioloop import IOLoop

from orchestrator.broker.app import create_app
from orchestrator.flower.access import RefusalHandler, UserCheckingServer, refusal
from orchestrator.flower.events import EventFeed
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.intake import Intake
from orchestrator.ledger.urls import public_url
from orchestrator.net.access import check_start, is_owner_only
from orchestrator.net.listening import http_url, listen
from orchestrator.settings import ConnectionSettings, FlowerSettings, ListenSettings

SUBSCRIBE_TIMEOUT = 5
TIDY_INTERVAL = 600
OFFLINE_WORKER_AGE = 600

logger = logging.getLogger(__name__)


class _Queues:
    """Makes a Flower page read every queue through Regatta's connection.

    Flower itself lists only queues that have a consumer, and its Redis client ignores a URL's TLS options.
    """

    application: "Dashboard"

    def get_active_queue_names(self) -> list[str]:
        return [queue.name for queue in self.application.capp.conf.task_queues]

    def get_broker(self) -> "Dashboard":
        return self.application


class _BrokerPage(_Queues, BrokerView):  # type: ignore[misc]
    pass


class _QueueLengths(_Queues, GetQueueLengths):  # type: ignore[misc]
    pass


class Dashboard(Flower):  # type: ignore[misc]
    def __init__(self, redis_url: str, password: str | None, max_tasks: int, *, owner_only: bool) -> None:
        self._connection = Connection(redis_url)
        self._password, self._owner_only = password, owner_only
        app, loop = create_app(redis_url), IOLoop.current()
        feed = EventFeed(app, loop, max_tasks, on_worker=self.update_workers)
        super().__init__(options=options, capp=app, events=feed, io_loop=loop, **page_settings)
        self.add_handlers(".*", [("/broker", _BrokerPage), ("/api/queues/length", _QueueLengths)])
        self.broker_uri = public_url(redis_url)
        # A consumer's configuration holds the URL of Redis, and Celery does not mask secrets in its query.
        self.inspector.inspect_methods = tuple(name for name in self.inspector.inspect_methods if name != "conf")

    def find_handler(self, request: HTTPServerRequest, **_: Any) -> Any:
        if refused := refusal(request, self._password, owner_only=self._owner_only):
            return self.get_handler_delegate(request, RefusalHandler, {"status": refused[0], "reason": refused[1]})
        return super().find_handler(request)

    def log_request(self, _handler: object) -> None:
        """Log nothing. The pages poll, so an access log would bury the other roles' lines."""

    async def queues(self, names: list[str]) -> list[dict[str, Any]]:
        lengths = await asyncio.to_thread(lambda: [Intake(self._connection).count_waiting(name) for name in names])
        return [{"name": name, "messages": length} for name, length in zip(names, lengths, strict=True)]


async def _serve(
    redis_url: str, connection: ConnectionSettings, address: ListenSettings, settings: FlowerSettings
) -> None:
    check_start(connection, address)
    owner_only = is_owner_only(connection, address)
    dashboard = Dashboard(redis_url, connection.plain_api_key, settings.flower_max_tasks, owner_only=owner_only)
    dashboard.events.start()
    # Events are not stored, so the port opens only after the subscription. A task sent after that is not missed.
    if not await asyncio.to_thread(dashboard.events.subscribed.wait, SUBSCRIBE_TIMEOUT):
        logger.warning("Redis at %s does not answer yet", public_url(redis_url))
    listener = listen(address.host, settings.flower_port, "--flower-port")
    listener.setblocking(False)
    UserCheckingServer(dashboard, max_body_size=2**20).add_socket(listener)
    logger.info("listening on %s", http_url(address.host, settings.flower_port))
    while True:
        await asyncio.sleep(TIDY_INTERVAL)
        for name in dashboard.events.forget_departed():
            dashboard.workers.pop(name, None)


def run_flower(
    redis_url: str, connection: ConnectionSettings, address: ListenSettings, settings: FlowerSettings
) -> None:
    """Serve until a signal ends the process. Flower stores nothing, so it needs no orderly shutdown."""
    os.environ["FLOWER_UNAUTHENTICATED_API"] = "true"  # `find_handler` has already checked the key.
    logging.getLogger("flower.inspector").setLevel(logging.ERROR)  # It would warn about each consumer that leaves.
    options.read_only = True
    options.purge_offline_workers = OFFLINE_WORKER_AGE
    options.tasks_columns = "name,uuid,state,kwargs,result,received,runtime,worker"
    asyncio.run(_serve(redis_url, connection, address, settings))
