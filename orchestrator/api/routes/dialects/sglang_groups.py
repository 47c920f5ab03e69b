"""SGLang's routes for full weights from a trainer's process group, as AReaL and slime call them."""

from typing import Literal

from fastapi import Response
from pydantic import AliasChoices, ConfigDict, Field

from orchestrator.api.http.replies import router_with_errors
from orchestrator.api.http.schemas import takes
from orchestrator.api.routes.dialects.receiving import (
    Host,
    Names,
    Port,
    Rank,
    Shapes,
    announced,
    join,
    reading_bucket,
    tell,
)
from orchestrator.api.routes.dialects.sglang import failure, success
from orchestrator.api.routes.dialects.steps import Control, Scoped
from orchestrator.collective.calls import Bucket, Leave, Signal
from orchestrator.protocol.rollouts import Label

router = router_with_errors(failure)


class _Group(Scoped):
    group_name: str = Field(default="weight_update_group", min_length=1, max_length=255)
    """The group's name. Each policy has its own names."""


class _JoinGroup(_Group):
    master_address: Host
    """The host of the trainer's store, which by default must be the caller's own."""
    master_port: Port
    """The store's port."""
    rank_offset: Rank
    """The receiver's rank."""
    world_size: Rank
    """The number of ranks, of which the fleet is one."""
    backend: Literal["nccl", "gloo"] = "nccl"
    """PyTorch's back end."""


class _Bucket(_Group):
    tensors: Names = Field(min_length=1, validation_alias=AliasChoices("names"))
    """The tensors, in the order of their broadcasts."""
    dtypes: Names
    """Each one's type: `float32`, `float16` or `bfloat16`."""
    shapes: Shapes
    """Each one's shape."""
    load_format: Literal["auto", "flattened_bucket"] = "auto"
    """`flattened_bucket` sends all of them in one broadcast."""
    weight_version: Label | None = None
    """The new version's label. The default is the next free integer."""
    abort_all_requests: bool = False
    """Aborts the running rollouts, if the weights are accepted."""


class _Unread(Scoped):
    model_config = ConfigDict(extra="allow")


@router.post("/init_weights_update_group")
async def init_weights_update_group(call: Control[_JoinGroup]) -> Response:
    """Join a trainer's process group as one rank, in place of any earlier group of that name."""
    asked = call.asked
    fields = {"name": asked.group_name, "port": asked.master_port, "backend": asked.backend}
    await join(call, asked.master_address, asked.rank_offset, asked.world_size, **fields)
    return success("the receiver has joined the group")


@router.post("/begin_weight_update")
async def begin_weight_update(call: Control[Scoped]) -> Response:
    """Begin a transfer that `/end_weight_update` will end."""
    await tell(call, Signal(do="begin"))
    return success("the transfer has begun")


@router.post("/update_weights_from_distributed")
@takes(_Bucket)
async def update_weights_from_distributed(call: Control[_Unread]) -> Response:
    """Receive a bucket of tensors.

    Without `/begin_weight_update`, the bucket that completes the model also updates it, and returns `weight_version`.
    """
    async with reading_bucket(call):
        asked = _Bucket.parse(call.asked.model_extra or {})
        tensors = announced(asked.tensors, asked.dtypes, asked.shapes)
    bucket = Bucket(
        name=asked.group_name,
        tensors=tensors,
        layout="flat" if asked.load_format == "flattened_bucket" else "separate",
        version=asked.weight_version,
        abort_all=asked.abort_all_requests,
    )
    version = await tell(call, bucket)
    return success(f"the fleet serves version {version}" if version else "more must come", weight_version=version)


@router.post("/end_weight_update")
async def end_weight_update(call: Control[Scoped]) -> Response:
    """Serve the transfer as a new version if all of it has come, and return its `weight_version`."""
    version = await tell(call, Signal(do="finish"))
    return success(f"the fleet serves version {version}", weight_version=version)


@router.post("/destroy_weights_update_group")
async def destroy_weights_update_group(call: Control[_Group]) -> Response:
    """Leave a group."""
    await tell(call, Leave(name=call.asked.group_name))
    return success("the receiver has left the group")
