"""Thread pools for blocking calls. Each kind of work has its own pool, so that none queues behind another."""

import asyncio
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from orchestrator.errors import InvalidRequest, Unavailable

T = TypeVar("T")
LARGE_BODY_BYTES = 2**21


class ThreadPool:
    def __init__(self, name: str, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads, thread_name_prefix=name)
        self._outage = (-1.0, "")

    def start(self, call: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._executor.submit(self._attempt, time.monotonic(), call, arguments)

    async def run(self, call: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self.start(call, *arguments))

    def _attempt(self, queued_at: float, call: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        # If Redis hangs, each call takes a whole timeout. So calls that queued behind a failed one fail with its error.
        failed_at, cause = self._outage
        if queued_at < failed_at:
            raise Unavailable(cause)
        try:
            return call(*arguments)
        except InvalidRequest as error:
            traceback.clear_frames(error.__traceback__)  # They would keep a refused body until a garbage collection.
            raise
        except Unavailable as error:
            self._outage = time.monotonic(), error.message
            raise

    def close(self) -> None:
        self._executor.shutdown()


class ThreadPools:
    """The busy pools have few threads, because those compete with the event loop for the GIL."""

    def __init__(self) -> None:
        self.control = ThreadPool("control", 8)
        self.submit = ThreadPool("submit", 2)
        self.large = ThreadPool("large", 1)
        self.render = ThreadPool("render", 1)
        self.episodes = ThreadPool("episodes", 2)
        self.archive = ThreadPool("archive", 2)
        self.scoring = ThreadPool("scoring", 16)

    def for_body(self, size: int) -> ThreadPool:
        """A large body can take seconds and many times its size to read, so those take turns and hold up no others."""
        return self.large if size > LARGE_BODY_BYTES else self.submit

    def close(self) -> None:
        for pool in (self.control, self.submit, self.large, self.render, self.episodes, self.archive, self.scoring):
            pool.close()
