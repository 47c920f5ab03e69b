"""The client's waiting calls for asyncio. The logic stays in `Client`."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack

from orchestrator.client.handle import attending
from orchestrator.client.prompts import Prompt
from orchestrator.client.shapes import RolloutResult, Sampling

if TYPE_CHECKING:
    from orchestrator.client.trainer import Client

P = ParamSpec("P")
T = TypeVar("T")


def _on_a_thread(call: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Each call has its own, since in a full pool a resume could queue behind the calls that wait for it."""

    @functools.wraps(call)
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        thread = ThreadPoolExecutor(1, "regatta")
        future = thread.submit(call, *args, **kwargs)
        thread.shutdown(wait=False)
        return await asyncio.wrap_future(future)

    return run


class AsyncCalls:
    """`await client.aio.publish(...)` and so on. Cancelling ends a rollout, but not an operation."""

    def __init__(self, client: "Client") -> None:
        self._client = client
        self.publish = _on_a_thread(client.publish)
        self.update_weights = _on_a_thread(client.update_weights)
        self.rollback = _on_a_thread(client.rollback)
        self.pause = _on_a_thread(client.pause)
        self.resume = _on_a_thread(client.resume)
        self.abort = _on_a_thread(client.abort)
        self.sleep = _on_a_thread(client.sleep)
        self.wakeup = _on_a_thread(client.wakeup)
        self.status = _on_a_thread(client.status)

    async def generate(self, prompt: Prompt | None = None, **sampling: Unpack[Sampling]) -> RolloutResult:
        """Holds no thread while it waits, so thousands can be gathered."""
        ids = None if prompt is None else await asyncio.to_thread(self._client.encode, prompt)
        with attending(lambda: self._client.rollout(ids, **sampling)) as handle:
            return await handle
