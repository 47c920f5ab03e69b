"""The Celery app that trainers, the API, the coordinator and the workers all use."""

from collections.abc import Callable
from typing import Any

from celery import Celery
from kombu import Queue, pools

from orchestrator.broker import transport
from orchestrator.ledger.connection import CONNECT_TIMEOUT, REPLY_TIMEOUT, SERVER_REPLY_TIMEOUT, Connection
from orchestrator.ledger.envelope import PROMPT, describe
from orchestrator.ledger.urls import celery_url
from orchestrator.protocol.operations import ARGUMENTS, QUEUES, queue_for
from orchestrator.protocol.token_ids import TokenIds


class _Producers(pools.PoolGroup):  # type: ignore[misc]
    def create(self, connection: Any, limit: int) -> Any:
        return pools.ProducerPool(_CONNECTIONS[connection], limit=limit)


_CONNECTIONS, _PRODUCERS = pools.Connections(limit=64), _Producers(limit=64)


class _App(Celery):  # type: ignore[misc]
    """Kombu's own pools share one limit in a process, so this app and the user's would resize each other's."""

    @property
    def pool(self) -> Any:
        return self.producer_pool.connections

    @property
    def producer_pool(self) -> Any:
        if self.amqp._producer_pool is None:  # Celery resets this after a fork.
            self._ensure_after_fork()
            self.amqp._producer_pool = _PRODUCERS[self.connection_for_write()]
        return self.amqp._producer_pool

    def send_task(self, name: str, args: Any = None, kwargs: Any = None, *rest: Any, **options: Any) -> Any:
        if name in ARGUMENTS and isinstance(kwargs, dict):
            options.setdefault("kwargsrepr", describe(kwargs))
            options.setdefault("argsrepr", "()")
            if isinstance(kwargs.get("prompt_token_ids"), TokenIds):
                kwargs = dict(kwargs)
                options["headers"] = (options.get("headers") or {}) | {PROMPT: kwargs.pop("prompt_token_ids")}
        return super().send_task(name, args, kwargs, *rest, **options)


def _runs_elsewhere(*_args: Any, **_kwargs: Any) -> None:
    raise RuntimeError("Regatta's tasks run in the fleet: use delay(), apply_async() or a signature")


def create_app(
    redis_url: str, *, body: Callable[..., Any] | None = None, connection: Connection | None = None, **task_options: Any
) -> Any:
    """A Celery app whose `regatta.*` tasks get their result record before they are enqueued.

    A trainer passes only the URL. A consumer also passes the `body` that runs its tasks, and its `connection`.
    """
    consuming = body is not None
    url = celery_url(redis_url)
    app = _App("regatta", set_as_current=False, fixups=())
    backend = f"{transport.__name__}:Backend+{url.replace('redis+socket:', 'socket:')}"
    # Celery lets CELERY_BROKER_URL and CELERY_RESULT_BACKEND override the plain settings, but not these.
    app.backend_cls = backend
    app.conf.update(
        broker_read_url=url,
        broker_write_url=url,
        broker_url=url,
        broker_transport=f"{transport.__name__}:Transport",
        broker_transport_options={
            "app_number": transport.register(redis_url, connection),
            "socket_timeout": SERVER_REPLY_TIMEOUT if consuming else REPLY_TIMEOUT,
            "socket_connect_timeout": CONNECT_TIMEOUT,
            "max_retries": None if consuming else 0,
            "interval_start": 0.1,
            "interval_step": 0.1,
            "interval_max": 0.5,
        },
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        task_publish_retry=consuming,  # A trainer or the API gets the error at once instead.
        task_publish_retry_policy={"max_retries": 10_000, "interval_start": 0.1, "interval_max": 0.5},
        result_backend_thread_safe=True,
        redis_max_connections=4096,
        accept_content=["json"],
        task_queues=[Queue(name, routing_key=name, exchange=name) for name in QUEUES],
        task_routes={name: {"queue": queue_for(name)} for name in ARGUMENTS},
        task_acks_late=True,
        task_send_sent_event=True,
        worker_send_task_events=True,
        worker_prefetch_multiplier=0,
        worker_enable_prefetch_count_reduction=False,
        worker_disable_rate_limits=True,
    )
    for name in ARGUMENTS:
        app.task(name=name, bind=True, shared=False, lazy=False, typing=False, **task_options)(body or _runs_elsewhere)
    return app
