"""One policy's groups, and the transfer that they fill together. A trainer with pipeline stages has several groups.

A transfer that breaks ends every group. The trainer's broadcasts then fail instead of hanging, and none of its later
buckets can be taken for a part of the next update.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from orchestrator.checkpoints.reader import NOT_TIED
from orchestrator.collective import buckets, calls
from orchestrator.collective.calls import VLLM_GROUP, Announced, Answer
from orchestrator.collective.group import Group
from orchestrator.collective.pauses import TrainersPause
from orchestrator.collective.transfer import TWINS, Expected, Transfer
from orchestrator.errors import Conflict, InvalidCheckpoint, InvalidRequest, RegattaError

_BROKE = "the transfer broke, and the weights have not changed: "
_RETRY_SECONDS = 60
"""AReaL repeats a resume that fails, and would go on with the old weights if a repeat succeeded."""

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
        self._pause = TrainersPause(store_root, policy)
        self._forget_trainer()

    def _forget_trainer(self) -> None:
        self._outcome = calls.Settled()
        self._last_tensors: dict[int, list[Announced]] = {}
        self._twins: set[str] = set()
        """Which of the embedding and the head the trainer has sent. Of a tied pair, it may send either or both."""
        self._has_restarted = False
        self._last: Transfer | None = None
        """The transfer that has ended since the last pause. A bucket of it may still come."""
        self._refuse_resumes_until = 0.0

    async def answer(self, call: calls.Call) -> Answer:
        match call:
            case calls.Join():
                return await self._join(call)
            case calls.Bucket():
                return await self._bucket(call)
            case calls.Leave():
                self._pause.take()
                if group := self.groups.get(call.name):
                    group.end("the trainer has left the group")
            case calls.Refused():
                self._break(call.cause)
            case calls.Paused():
                self._pause.latest, self._last, self._refuse_resumes_until = call.mark, None, 0.0
                self._outcome = calls.Settled(error=self._outcome.error)  # A finish must not report the update before.
                if self._transfer:
                    self._transfer.is_outdated = True
            case calls.Settled() if call.upload == self._outcome.upload:
                self._outcome = call
            case calls.Signal(do="begin"):
                async with self._using(None) as group:
                    self._begin(group, is_explicit=True)
            case calls.Signal(do="finish"):
                async with self._turn:
                    return await self._finish()
            case calls.Signal(do="layers") if (group := self.groups.get(VLLM_GROUP)) and group.joined.sends_layers:
                return await self._layers()
            case calls.Signal(do="resumed"):
                self._resumed()
        return Answer()

    def _resumed(self) -> None:
        self._pause.take()
        if (transfer := self._transfer) and not transfer.is_explicit and not self._turn.locked():
            self._break(f"generation went on before tensor {self._awaited(transfer)[0]} had come")
            self._refuse_resumes_until = time.monotonic() + _RETRY_SECONDS
        if time.monotonic() < self._refuse_resumes_until:
            raise Conflict(str(self._outcome.error))

    async def _join(self, call: calls.Join) -> Answer:
        # Only SGLang's trainers have several groups, so a group of vLLM's shares a policy with no other.
        for name in [name for name in self.groups if name == call.name or VLLM_GROUP in (name, call.name)]:
            if earlier := self.groups.get(name):
                earlier.end("another trainer has joined in the group's place")
        is_successor = not self.groups
        if is_successor:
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
        return Answer(pause=self._pause.take() if is_successor else None)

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

    def _break(self, cause: str, preface: str = _BROKE) -> None:
        """End the transfer and every group."""
        groups, self.groups = list(self.groups.values()), {}
        self._discard(preface + cause, groups)
        for group in groups:
            group.end(cause)

    def _discard(self, message: str, writers: Sequence[Group] = ()) -> None:
        logger.error("policy %s: %s", self._policy, message)
        self._outcome = calls.Settled(error=message)
        if transfer := self._take():
            _remove_soon(transfer, writers)

    def _take(self) -> Transfer | None:
        transfer, self._transfer = self._transfer, None
        if self._idle:
            self._idle.cancel()
        return transfer

    def _begin(self, group: Group, *, is_explicit: bool) -> Transfer:
        if self._transfer:
            if len(self.groups) > 1:  # Another group may be another trainer's, or may go on with the earlier weights.
                raise Conflict("another update began before it had ended; give each trainer a policy of its own")
            self._discard(f"{_BROKE}the trainer began another")
        if group.joined.name or group.joined.sends_layers:  # TRL may send without a pause, and so under anybody's.
            self._pause.claim()
        self._transfer = Transfer(self._expected, self._store_root, is_explicit=is_explicit)
        return self._transfer

    @asynccontextmanager
    async def _using(self, name: str | None) -> AsyncIterator[Group]:
        """Yield this group, or any. A failure in the block breaks the transfer, and so does a long wait after it."""
        if (group := next(iter(self.groups.values()), None) if name is None else self.groups.get(name)) is None:
            self._outcome = calls.Settled(error=self._outcome.error)
            raise no_group(self._outcome.error)
        try:
            if group.has_call:  # Layers have equal shapes, so they would change places unnoticed.
                raise Conflict("two calls came at once for one group, whose broadcasts could be either's")
            group.has_call = True
            async with self._turn:
                if group.cause:
                    raise Conflict(group.cause)
                if self._idle:
                    self._idle.cancel()
                yield group
        except BaseException as error:
            cause = error.message if isinstance(error, RegattaError) else "its caller left, or the API is stopping"
            if group.cause is None:  # A group that has ended has dealt with its transfer, and may have a successor.
                self._break(cause)
            self._outcome = self._outcome if self.groups else calls.Settled(error=self._outcome.error)
            if isinstance(error, RegattaError):
                raise type(error)(_BROKE + cause) from None
            raise
        group.has_call = False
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
            last, transfer = None if self._transfer else self._last, self._transfer_for(group, call, tensors)
            await buckets.receive(group, transfer, tensors, call.layout or group.joined.layout, call.source)
            if transfer.is_explicit:
                return Answer()
            if last is None or not transfer.trails(last):
                return Answer() if await asyncio.to_thread(self._awaited, transfer) else await self._finish(group)
            await asyncio.to_thread(transfer.hash_lone_twin)
            _remove_soon(transfer)
            if self._transfer is transfer:
                self._take()
            if not transfer.stored or transfer.twin_checksum == last.twin_checksum:
                self._twins |= transfer.stored.keys()  # The next update waits for it.
                return Answer(version=self._outcome.version)
            self._break(NOT_TIED, "the update was made before the last of its tensors had come, and ")
        raise InvalidCheckpoint(str(self._outcome.error))

    def _awaited(self, transfer: Transfer) -> list[str]:
        return transfer.missing() or sorted(self._twins - transfer.stored.keys())

    def _transfer_for(self, group: Group, call: calls.Bucket, tensors: list[Announced]) -> Transfer:
        transfer = self._transfer or self._begin(group, is_explicit=False)
        is_other = bool(call.version and transfer.version and call.version != transfer.version)
        if is_other or (not transfer.is_explicit and (transfer.is_outdated or tensors == transfer.first_bucket)):
            # A trainer may start again, but one that never sends everything must hear of it.
            if transfer.is_explicit or self._has_restarted:
                raise Conflict(f"another update began before {(self._awaited(transfer) or ['its end'])[0]} had come")
            transfer, self._has_restarted = self._begin(group, is_explicit=False), True
        transfer.version = call.version or transfer.version
        transfer.abort_all |= call.abort_all
        return transfer

    async def _layers(self) -> Answer:
        async with self._using(VLLM_GROUP) as group:
            transfer = self._begin(group, is_explicit=True)
            async for tensors in buckets.announced_in(group, len(self._expected.shapes)):
                await buckets.receive(group, transfer, tensors, "flat")
            return await self._finish(group)

    async def _finish(self, group: Group | None = None) -> Answer:
        if group and group.cause:
            raise Conflict(group.cause)
        if (transfer := self._take()) is None:
            if self._outcome.version is None:
                raise Conflict(self._outcome.error or "no transfer has ended in an update")
            return Answer(version=self._outcome.version)  # The last bucket has ended it, or this call is a repeat.
        running = "the transfer's update has not ended; /v1/operations has its outcome"
        self._last, self._outcome = transfer, calls.Settled(upload=transfer.upload, error=running)
        try:
            await asyncio.to_thread(transfer.seal, may_lack_twin=not self._twins and not transfer.is_explicit)
        except BaseException as error:
            _remove_soon(transfer)
            if len(self.groups) > 1:  # Another group may go on with these weights, in the next transfer.
                self._break(str(error))
            else:
                self._discard(f"{_BROKE}{error}")
            raise
        self._twins, self._has_restarted = transfer.stored.keys() & TWINS, False
        return Answer(upload=transfer.upload, version=transfer.version, abort_all=transfer.abort_all)


def _remove_soon(transfer: Transfer, writers: Sequence[Group] = ()) -> None:
    async def remove() -> None:
        await asyncio.gather(*(group.process_ended for group in writers))
        with suppress(OSError):  # The coordinator sweeps what is left.
            await asyncio.to_thread(transfer.remove)

    _chores.add(task := asyncio.create_task(remove()))
    task.add_done_callback(_chores.discard)
