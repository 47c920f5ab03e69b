"""One policy's groups, and the transfer that they fill together. A trainer with pipeline stages has several groups.

A transfer that breaks ends every group. The trainer's broadcasts then fail instead of hanging, and none of its later
buckets can be taken for a part of the next update.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.collective import calls, pickles
from orchestrator.collective.calls import VLLM_GROUP, Announced, Answer, Layout
from orchestrator.collective.group import Group
from orchestrator.collective.layouts import Piece, broadcasts, length
from orchestrator.collective.transfer import TWINS, Expected, Transfer
from orchestrator.errors import Conflict, InvalidCheckpoint, InvalidRequest, RegattaError

logger = logging.getLogger(__name__)
_chores: set[asyncio.Task[None]] = set()


def no_group(cause: str | None = None) -> Conflict:
    known = cause or "the trainer has not joined it, or did so at an API that has ended or is on another host"
    return Conflict(f"the receiver is in no such process group: {known}")


class Receiver:
    """It runs on the event loop, so its state changes only between two awaits."""

    def __init__(self, policy: str, expected: Expected, store_root: Path) -> None:
        self.groups: dict[str, Group] = {}
        self._policy, self._expected, self._store_root = policy, expected, store_root
        self._turn = asyncio.Lock()
        self._transfer: Transfer | None = None
        self._idle: asyncio.TimerHandle | None = None
        self._pause_order: int | None = None
        self._forget_trainer()

    def _forget_trainer(self) -> None:
        self._outcome = calls.Settled()
        self._last_tensors: dict[int, list[Announced]] = {}
        self._twins: set[str] = set()
        """Which of the embedding and the head the trainer has sent. Of a tied pair, it may send either or both."""
        self._has_restarted = False

    async def answer(self, call: calls.Call) -> Answer:
        match call:
            case calls.Join():
                return await self._join(call)
            case calls.Bucket():
                return await self._bucket(call)
            case calls.Leave():
                self._pause_order = None
                if group := self.groups.get(call.name):
                    group.end("the trainer has left the group")
            case calls.Refused():
                self._break(call.cause)
            case calls.Paused() if self.groups:
                self._pause_order = call.order
            case calls.Settled():
                self._outcome = call
            case calls.Signal(do="begin"):
                async with self._using(None):
                    self._begin(is_explicit=True)
            case calls.Signal(do="finish"):
                async with self._turn:
                    return await self._finish()
            case calls.Signal(do="layers") if (group := self.groups.get(VLLM_GROUP)) and group.joined.sends_layers:
                return await self._layers()
            case calls.Signal(do="resumed") if self._transfer and not self._transfer.is_explicit:
                if not self._turn.locked() and (missing := self._transfer.missing() or sorted(self._twins)):
                    raise Conflict(self._break(f"generation went on before tensor {missing[0]} had come"))
        return Answer()

    async def _join(self, call: calls.Join) -> Answer:
        if earlier := self.groups.get(call.name):
            earlier.end("another trainer has joined under the group's name")
        answer = Answer()
        if not self.groups:
            answer.pause_order = self._pause_order
            self._forget_trainer()
        group = self.groups[call.name] = Group(call, self._on_end)
        try:
            await group.join()
        except Conflict as error:
            size = f"rank {call.rank} of {call.world_size}"
            raise Conflict(f"the receiver could not join {call.host}:{call.port} as {size}: {error}") from None
        except BaseException:
            group.end("the caller left while the receiver was joining")
            raise
        logger.info("policy %s: joined group %r at %s over %s", self._policy, call.name, call.host, group.backend)
        return answer

    def _on_end(self, group: Group) -> None:
        _chores.add(group.process_ended)
        group.process_ended.add_done_callback(_chores.discard)
        if self.groups.get(group.joined.name) is not group:
            return
        if self._transfer:
            self._break(str(group.cause))
        else:
            del self.groups[group.joined.name]
            self._outcome = self._outcome.model_copy(update={"error": self._outcome.error or group.cause})

    def _break(self, cause: str) -> str:
        """End the transfer and every group, and return what the trainer is told."""
        groups, self.groups = list(self.groups.values()), {}
        message = self._discard(cause, groups)
        for group in groups:
            group.end(cause)
        return message

    def _discard(self, cause: str, writers: Sequence[Group] = ()) -> str:
        message = f"the transfer broke, and the weights have not changed: {cause}"
        logger.error("policy %s: %s", self._policy, message)
        self._outcome = calls.Settled(error=message)
        if transfer := self._take():
            _remove_soon(transfer, writers)
        return message

    def _take(self) -> Transfer | None:
        transfer, self._transfer = self._transfer, None
        if self._idle:
            self._idle.cancel()
        return transfer

    def _begin(self, *, is_explicit: bool) -> Transfer:
        if self._transfer:
            self._discard("the trainer began another")
        self._transfer = Transfer(self._expected, self._store_root, is_explicit=is_explicit)
        return self._transfer

    @asynccontextmanager
    async def _using(self, name: str | None) -> AsyncIterator[Group]:
        """Yield this group, or any. A failure in the block breaks the transfer, and so does a long wait after it."""
        group = next(iter(self.groups.values()), None) if name is None else self.groups.get(name)
        async with self._turn:
            if group is None or group.cause:
                self._outcome = calls.Settled(error=self._outcome.error)  # A finish must not report the update before.
                raise no_group(self._outcome.error)
            if self._idle:
                self._idle.cancel()
            try:
                yield group
            except BaseException as error:
                cause = error.message if isinstance(error, RegattaError) else "its caller left, or the API is stopping"
                if group.cause is None:  # A group that has ended has dealt with its transfer, and may have a successor.
                    self._break(cause)
                if isinstance(error, RegattaError):
                    raise type(error)(f"the transfer broke, and the weights have not changed: {cause}") from None
                raise
            if self._transfer:
                stall = f"its next call did not come within {group.joined.timeout:g} s (--collective-timeout)"
                self._idle = asyncio.get_running_loop().call_later(group.joined.timeout, self._break, stall)

    async def _bucket(self, call: calls.Bucket) -> Answer:
        async with self._using(call.name) as group:
            if not 0 <= call.source < group.joined.rank:
                raise InvalidRequest(f"src: a trainer's rank is below the receiver's, {group.joined.rank}")
            tensors = call.tensors or self._last_tensors.get(call.source)
            if not tensors:
                raise InvalidRequest("names: the bucket has no tensors")
            self._last_tensors[call.source] = tensors
            is_first, transfer = self._transfer is None, self._transfer_for(call, tensors)
            await self._receive(group, transfer, tensors, call.layout or group.joined.layout, call.source)
            if transfer.is_explicit:
                return Answer()
            if is_first and self._twins and transfer.stored.keys() <= TWINS - self._twins:
                # The update was complete without these tensors. The next one waits for a tied head, and compares it.
                self._twins |= transfer.stored.keys()
                _remove_soon(self._take() or transfer)
                return Answer(version=self._outcome.version)
            if await asyncio.to_thread(transfer.missing) or self._twins - transfer.stored.keys():
                return Answer()
            return await self._finish()

    def _transfer_for(self, call: calls.Bucket, tensors: list[Announced]) -> Transfer:
        transfer = self._transfer or self._begin(is_explicit=False)
        is_other = bool(call.version and transfer.version and call.version != transfer.version)
        if is_other or (not transfer.is_explicit and tensors == transfer.first_bucket):
            # A trainer may start again, but one that never sends everything must hear of it.
            if transfer.is_explicit or self._has_restarted:
                raise Conflict(f"another update began before tensor {(transfer.missing() or ['lm_head'])[0]} had come")
            transfer, self._has_restarted = self._begin(is_explicit=False), True
        transfer.version = call.version or transfer.version
        transfer.abort_all |= call.abort_all
        return transfer

    async def _receive(
        self, group: Group, transfer: Transfer, tensors: list[Announced], layout: Layout, source: int = 0
    ) -> None:
        sizes, places = await asyncio.to_thread(transfer.announce, tensors)
        if layout == "packed":
            plan = await _either_packing(group, sizes, source)
        else:
            plan = await asyncio.to_thread(broadcasts, layout, sizes, group.joined.chunk_bytes)
        await group.ask("copy", path=str(transfer.path), broadcasts=_placed(plan, places), source=source)
        if self._transfer is not transfer:
            raise Conflict(str(group.cause))

    async def _layers(self) -> Answer:
        """prime-rl sends the number of layers, and for each its list of tensors, and then those of each type."""
        async with self._using(VLLM_GROUP) as group:

            async def number(most: int) -> int:
                if not 0 < (value := int.from_bytes(bytes.fromhex(await group.ask("read", size=8)), "little")) <= most:
                    raise InvalidCheckpoint(f"the trainer announced {value} layers or bytes, and the most is {most}")
                return value

            transfer = self._begin(is_explicit=True)
            for _ in range(await number(len(self._expected.shapes))):
                listing = bytes.fromhex(await group.ask("read", size=await number(pickles.MAX_BYTES)))
                for tensors in await asyncio.to_thread(pickles.read_layer, listing):
                    await self._receive(group, transfer, tensors, "flat")
            return await self._finish()

    async def _finish(self) -> Answer:
        if (transfer := self._take()) is None:
            if self._outcome.version is None:
                raise Conflict(self._outcome.error or "no transfer has ended in an update")
            return Answer(version=self._outcome.version)  # The last bucket has ended it, or this call is a repeat.
        self._outcome = calls.Settled(error="the transfer's update has not ended; /v1/operations has its outcome")
        try:
            await asyncio.to_thread(transfer.seal)
        except BaseException as error:
            _remove_soon(transfer)
            self._discard(str(error))
            raise
        self._twins, self._has_restarted = transfer.stored.keys() & TWINS, False
        return Answer(upload=transfer.upload, version=transfer.version, abort_all=transfer.abort_all)


async def _either_packing(group: Group, sizes: list[int], source: int) -> list[list[Piece]]:
    """vLLM does not say which packing it sends. Where they differ, so does the size of their first broadcast."""
    chunk_bytes = group.joined.chunk_bytes
    whole, split = await asyncio.to_thread(lambda: [broadcasts(one, sizes, chunk_bytes) for one in ("whole", "split")])
    if [[piece for piece in pieces if piece.size] for pieces in whole] == split:
        return whole
    by_size = {length(plan[0]): plan for plan in (whole, split) if plan}
    # NCCL cannot take a broadcast of unknown size, and in a larger group gloo would pass ours on to another rank.
    if group.backend != "gloo" or group.joined.world_size > 2 or len(by_size) < 2:
        raise InvalidRequest(
            "the trainer does not say how it packs tensors; start the API with --packed-layout whole if it has vLLM "
            "up to 0.34, or split from 0.35"
        )
    return by_size[await group.ask("measure", sizes=list(by_size), source=source)]


def _placed(plan: list[list[Piece]], places: list[int | None]) -> list[Any]:
    def kept(pieces: list[Piece]) -> list[tuple[int, int, int]]:
        return [(one.start, one.size, at + one.first) for one in pieces if (at := places[one.tensor]) is not None]

    return [(length(pieces), kept(pieces)) for pieces in plan]


def _remove_soon(transfer: Transfer, writers: Sequence[Group] = ()) -> None:
    async def remove() -> None:
        await asyncio.gather(*(group.process_ended for group in writers))
        with suppress(OSError):  # The coordinator sweeps what is left.
            await asyncio.to_thread(transfer.remove)

    _chores.add(task := asyncio.create_task(remove()))
    task.add_done_callback(_chores.discard)
