"""Has a group's rank copy the tensors of one bucket into a transfer's file."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from orchestrator.collective import pickles
from orchestrator.collective.calls import Announced, Layout
from orchestrator.collective.group import Group
from orchestrator.collective.layouts import Piece, broadcasts, length
from orchestrator.collective.transfer import Transfer
from orchestrator.errors import Conflict, InvalidCheckpoint, InvalidRequest


async def receive(group: Group, transfer: Transfer, tensors: list[Announced], layout: Layout, source: int = 0) -> None:
    is_new = not transfer.first_bucket
    sizes, places = await asyncio.to_thread(transfer.announce, tensors)
    if layout == "packed":
        plan = await _either_packing(group, sizes, source)
    else:
        plan = await asyncio.to_thread(broadcasts, layout, sizes, group.joined.chunk_bytes)
    await group.ask("copy", path=str(transfer.path), broadcasts=_placed(plan, places), source=source, is_new=is_new)
    if group.cause:
        raise Conflict(group.cause)


async def announced_in(group: Group, most_layers: int) -> AsyncIterator[list[Announced]]:
    """prime-rl sends the number of layers, and for each its list of tensors, and then those of each type."""

    async def number(most: int) -> int:
        if not 0 < (value := int.from_bytes(bytes.fromhex(await group.ask("read", size=8)), "little")) <= most:
            raise InvalidCheckpoint(f"the trainer announced {value} layers or bytes, and the most is {most}")
        return value

    for _ in range(await number(most_layers)):
        listing = bytes.fromhex(await group.ask("read", size=await number(pickles.MAX_BYTES)))
        for tensors in await asyncio.to_thread(pickles.read_layer, listing):
            yield tensors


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
