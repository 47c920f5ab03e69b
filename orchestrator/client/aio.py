"""Awaitable forms of the client's blocking calls."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

from orchestrator.client import continuing
from orchestrator.client.handle import abandon_on_interrupt, abandon_rollouts
from orchestrator.client.prompts import Prompt, arguments, encode
from orchestrator.client.shapes import RolloutResult
from orchestrator.client.submitting import Submitter
from orchestrator.protocol.constraints import grammar_field
from orchestrator.protocol.rollouts import Rollout

P = ParamSpec("P")
T = TypeVar("T")


def _start_thread(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """Give a call its own thread. In a full pool, a resume could queue behind calls that are waiting for it."""
    thread = ThreadPoolExecutor(1, "regatta")
    future = thread.submit(call, *args, **kwargs)
    thread.shutdown(wait=False)
    return future


def on_a_thread(call: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(call)
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(_start_thread(call, *args, **kwargs))

    return run


class AsyncRollouts:
    """The awaitable calls that sample. They hold no thread while they wait."""

    def __init__(self, client: Submitter) -> None:
        self._client = client

    async def generate(self, prompt: Prompt | None = None, **sampling: Any) -> RolloutResult:
        """Sample, and wait without holding a thread, so that thousands of calls can be gathered."""
        if sampling.get("continues") is not None:
            return await self._continue(prompt, sampling)
        client = self._client
        ids = None if prompt is None else await asyncio.to_thread(encode, prompt, client.text)
        if grammar_field(sampling):  # Compiling may take seconds. The client remembers the verdict.
            await asyncio.to_thread(lambda: client.check(Rollout.parse(arguments(ids, sampling, client.text))))
        with abandon_on_interrupt(client.tickets) as task_id:
            return await continuing.start_rollout(client, task_id, ids, sampling)

    async def continue_rollout(self, result: RolloutResult) -> RolloutResult:
        """Go on with a result's aborted samples, and wait without holding a thread."""
        return await self.generate(continues=result) if continuing.can_continue(result) else result.copy()

    async def _continue(self, prompt: Prompt | None, sampling: Mapping[str, Any]) -> RolloutResult:
        """Sending takes time in proportion to the earlier tokens, so it is kept off the event loop."""
        tickets = self._client.tickets
        with abandon_on_interrupt(tickets) as task_id:
            sending = _start_thread(continuing.start_rollout, self._client, task_id, prompt, sampling)
            try:
                handle = await asyncio.wrap_future(sending)
            except asyncio.CancelledError:  # The thread may still send the task.
                sending.add_done_callback(lambda _: abandon_rollouts(tickets, [task_id]))
                raise
            return await handle
