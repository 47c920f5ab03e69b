"""What the dialects' routes share to receive weights from a trainer's process group."""

import asyncio
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from importlib.util import find_spec
from typing import Annotated, Any

from pydantic import Field

from orchestrator.api.http.context import Services
from orchestrator.api.routes.dialects.steps import Control
from orchestrator.collective import calls
from orchestrator.collective.hosts import FORWARDING_HEADERS, allowed_address
from orchestrator.collective.keeper import Keeper
from orchestrator.errors import InvalidRequest, RegattaError, Unavailable
from orchestrator.protocol import operations
from orchestrator.protocol.senders import superseded
from orchestrator.store.files import remove_folder
from orchestrator.store.uploads import Uploads

Host = Annotated[str, Field(min_length=1, max_length=255)]
Port = Annotated[int, Field(ge=1, le=65_535)]
Rank = Annotated[int, Field(ge=0, le=4096)]
Names = list[Annotated[str, Field(max_length=512)]]
Shapes = list[Annotated[tuple[Annotated[int, Field(ge=0, lt=2**40)], ...], Field(max_length=8)]]
_Call = Control[Any]


def receivers_python(services: Services) -> str | None:
    """Return the Python that runs the receiver, or `None` if there is none with PyTorch."""
    named = services.settings.collective_python
    return str(named.absolute()) if named else sys.executable if find_spec("torch") else None


def _scope(call: _Call, is_fenced: bool = False) -> tuple[str, str | None]:
    """Return the fleet's name for the call's policy, and the mark of any pause that the caller's resume would end."""
    name, address = call.asked.policy, call.services.address
    state, model = call.services.client.fleet.snapshot().started()
    policy = state.policies.get(key := model.policy_key(name))
    if is_fenced and policy and call.asked.sender_run not in (None, policy.run):
        raise superseded(name or "default", policy)
    # An address shows its policy's pause as the fleet's, but the order stays with the policy.
    paused, ordered = policy if key else state, policy if name or address else state
    mark = f"{state.generation}/{ordered.pause_order}" if ordered and paused and paused.pause else None
    return address.outer(name) if address else key or "default", mark


async def _ask(call: _Call, asked: calls.Call) -> calls.Answer:
    services = call.services
    # A superseded trainer must not end its successor's group. The other calls go with an operation, which checks that.
    is_fenced = asked.do not in ("paused", "resumed", "layers", "settled")
    policy, _ = await services.pools.control.run(_scope, call, is_fenced)
    keeper: Keeper = call.request.app.state.keeper
    async with services.waits.interruptible(call.request.receive):
        return await keeper.ask(policy, asked)


async def _pause_mark(call: _Call) -> str | None:
    return (await call.services.pools.control.run(_scope, call))[1]


async def pause(call: _Call, **arguments: Any) -> None:
    """Pause, and tell the receiver. For a trainer that marks neither end of an update, this marks its beginning."""
    if not call.request.app.state.keeper.may_have_groups:
        await call.run(operations.PAUSE, **arguments)
        return
    earlier = await _pause_mark(call)
    await call.run(operations.PAUSE, **arguments)
    await _ask(call, calls.Paused(mark=None if earlier else await _pause_mark(call)))


async def resume(call: _Call) -> None:
    """Resume, and then fail if a transfer that has no end of its own was left incomplete."""
    await call.run(operations.RESUME)
    if call.request.app.state.keeper.may_have_groups:
        await _ask(call, calls.Signal(do="resumed"))


async def join(call: _Call, host: str, rank: int, world_size: int, **fields: Any) -> None:
    request, settings = call.request, call.services.settings
    if (python := receivers_python(call.services)) is None:
        raise InvalidRequest(
            "receiving weights from a process group needs PyTorch: install regatta-rl[collective] for the API, "
            "or name the trainer's Python in its --collective-python"
        )
    if not 0 < rank < world_size:
        raise InvalidRequest(f"rank_offset: the receiver cannot be rank {rank} of {world_size}", "rank_offset")
    is_direct = not any(header in request.headers for header in FORWARDING_HEADERS)
    peer = request.client.host if request.client and is_direct else None
    fields["host"] = await asyncio.to_thread(allowed_address, host, peer, settings.collective_networks)
    fields |= {"python": python, "timeout": settings.collective_timeout, "api_host": socket.gethostname()}
    answer = await _ask(call, calls.Join(rank=rank, world_size=world_size, **fields))
    # AReaL samples before its first update, so it would wait for ever in the pause that a dead trainer has left.
    if answer.pause and answer.pause == await _pause_mark(call):
        await call.run(operations.RESUME)


@asynccontextmanager
async def reading_bucket(call: _Call) -> AsyncIterator[None]:
    """A refusal in the block ends the group, or the next call would take the broadcast that is already on its way."""
    try:
        yield
    except InvalidRequest as error:
        await _ask(call, calls.Refused(cause=error.message))
        raise


def announced(names: Sequence[str], dtypes: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> list[calls.Announced]:
    if not len(names) == len(dtypes) == len(shapes):
        raise InvalidRequest(f"names: {len(names)} came with {len(dtypes)} types and {len(shapes)} shapes", "names")
    return list(zip(names, dtypes, shapes, strict=True))


async def tell(call: _Call, asked: calls.Call, label: str | None = None) -> str | None:
    """Pass on a call. If it ends a transfer, run the ordinary update, and return its version."""
    answer = await _ask(call, asked)
    if answer.upload is None:
        return answer.version
    arguments = {"upload": answer.upload, "version": label or answer.version, "abort_all": answer.abort_all}
    try:
        version = str((await call.run(operations.UPDATE_WEIGHTS, None, **arguments))["version"])
    except Unavailable:  # The update may still run, so the coordinator is left to remove its upload.
        raise
    except RegattaError as error:
        await _settle(call, answer.upload, error=error.message)
        raise
    await _settle(call, answer.upload, version=version)
    return version


async def _settle(call: _Call, upload: str, **outcome: Any) -> None:
    services = call.services
    await asyncio.to_thread(remove_folder, Uploads(services.connection.store_dir).root / upload)
    with suppress(RegattaError):  # The caller must still hear how its update ended.
        await _ask(call, calls.Settled(upload=upload, **outcome))
