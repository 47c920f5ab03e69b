"""Awaitable forms of the client's blocking calls."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from orchestrator.client import continuing
from orchestrator.client.handle import Handle, abandon_on_interrupt, abandon_rollouts
from orchestrator.client.prompts import Prompt, arguments
from orchestrator.client.shapes import RolloutResult, UpdateResult
from orchestrator.protocol.constraints import grammar_field
from orchestrator.protocol.rollouts import Rollout

if TYPE_CHECKING:
    from orchestrator.client.trainer import Client

P = ParamSpec("P")
T = TypeVar("T")


def _start_thread(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """Give a call its own thread. In a full pool, a resume could queue behind calls that are waiting for it."""
    thread = ThreadPoolExecutor(1, "regatta")
    future = thread.submit(call, *args, **kwargs)
    thread.shutdown(wait=False)
    return future


def _on_a_thread(call: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(call)
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(_start_thread(call, *args, **kwargs))

    return run


class AsyncCalls(Generic[P]):
    """`await client.aio.publish(...)` and so on. Cancelling ends a rollout, but not an operation."""

    def __init__(
        self,
        client: "Client",
        publish: Callable[P, UpdateResult],
        encode: Callable[[Prompt], list[int]],
        start_rollout: Callable[[str, Prompt | None, Mapping[str, Any]], Handle[RolloutResult]],
    ) -> None:
        self._client, self._encode, self._start_rollout = client, encode, start_rollout
        self.publish = _on_a_thread(publish)
        self.update_weights = _on_a_thread(client.update_weights)
        self.rollback = _on_a_thread(client.rollback)
        self.pin = _on_a_thread(client.pin)
        self.unpin = _on_a_thread(client.unpin)
        self.drop_policy = _on_a_thread(client.drop_policy)
        self.take_over = _on_a_thread(client.take_over)
        self.audit = _on_a_thread(client.audit)
        self.pause = _on_a_thread(client.pause)
        self.resume = _on_a_thread(client.resume)
        self.abort = _on_a_thread(client.abort)
        self.sleep = _on_a_thread(client.sleep)
        self.wakeup = _on_a_thread(client.wakeup)
        self.status = _on_a_thread(client.status)
        self.record_scores = _on_a_thread(client.record_scores)
        self.episode = _on_a_thread(client.episode)
        self.read_episode = _on_a_thread(client.read_episode)
        self.end_episode = _on_a_thread(client.end_episode)

    async def generate(self, prompt: Prompt | None = None, **sampling: Any) -> RolloutResult:
        """Sample, and wait without holding a thread, so that thousands of calls can be gathered."""
        if sampling.get("continues") is not None:
            return await self._continue(prompt, sampling)
        ids = None if prompt is None else await asyncio.to_thread(self._encode, prompt)
        if grammar_field(sampling):  # Compiling may take seconds. The client remembers the verdict.
            await asyncio.to_thread(self._check, ids, sampling)
        with abandon_on_interrupt(self._client.tickets) as task_id:
            return await self._start_rollout(task_id, ids, sampling)

    def _check(self, ids: list[int] | None, sampling: Mapping[str, Any]) -> None:
        self._client.check(Rollout.parse(arguments(ids, sampling, self._client.text)))

    async def continue_rollout(self, result: RolloutResult) -> RolloutResult:
        return await self.generate(continues=result) if continuing.can_continue(result) else result.copy()

    async def _continue(self, prompt: Prompt | None, sampling: Mapping[str, Any]) -> RolloutResult:
        """Sending takes time in proportion to the earlier tokens, so it is kept off the event loop."""
        tickets = self._client.tickets
        with abandon_on_interrupt(tickets) as task_id:
            sending = _start_thread(self._start_rollout, task_id, prompt, sampling)
            try:
                handle = await asyncio.wrap_future(sending)
            except asyncio.CancelledError:  # The thread may still send the task.
                sending.add_done_callback(lambda _: abandon_rollouts(tickets, [task_id]))
                raise
            return await handle
