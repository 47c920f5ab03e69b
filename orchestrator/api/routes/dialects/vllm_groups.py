"""vLLM's routes for full weights from a trainer's process group, as TRL calls them, and prime-rl's form of them."""

from typing import Annotated, Literal

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field

from orchestrator.api.http.bodies import Fields, Json
from orchestrator.api.http.replies import reply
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
from orchestrator.api.routes.dialects.steps import Control, Scoped
from orchestrator.collective.calls import VLLM_GROUP, Bucket, Leave, Signal
from orchestrator.errors import InvalidRequest
from orchestrator.protocol import operations
from orchestrator.protocol.rollouts import Label

router = APIRouter()


class _InitInfo(Fields):
    master_address: Host
    master_port: Port
    rank_offset: Rank
    world_size: Rank
    packed: bool = False
    packed_buffer_size_bytes: Annotated[int, Field(ge=1024)] = 2**30


class _UpdateInfo(Fields):
    tensors: Names = Field(default_factory=list, validation_alias=AliasChoices("names"))
    dtype_names: Names = Field(default_factory=list)
    shapes: Shapes = Field(default_factory=list)
    src: Rank = 0
    packed: bool = False


class _Init(Scoped):
    init_info: Json
    """`master_address`, `master_port`, `rank_offset`, `world_size`, `packed` and `packed_buffer_size_bytes`."""


class _Finish(Scoped):
    weight_version: Label | None = None
    """The new version's label. The default is the next free integer."""
    baseline: None = None
    """Weights are not compared with one."""


class _Update(Scoped):
    update_info: Json | None = None
    """The `names`, `dtype_names` and `shapes` of the tensors that the trainer is broadcasting."""
    weight_dir: str | None = None
    """The checkpoint's folder, on the coordinator's disk. It is not read after `/init_broadcaster`."""
    weight_version: Label | None = None
    """The new version's label. The default is the next free integer."""


class _Broadcaster(Scoped):
    host: Host
    """The host of the trainer's store, which by default must be the caller's own."""
    port: Port
    """The store's port."""
    rank_offset: Rank = 0
    """The receiver's rank, less one."""
    inference_world_size: Rank = 1
    """The number of ranks beside the trainer's, of which the fleet is one."""
    quantize_in_weight_transfer: Literal[False] = False
    """Quantized weights are not received."""


@router.post("/init_weight_transfer_engine")
async def init_weight_transfer_engine(call: Control[_Init]) -> Response:
    """Join a trainer's process group as one rank, in place of any earlier group."""
    info, packing = _InitInfo.parse(call.asked.init_info), call.services.settings.packed_layout
    layout = "separate" if not info.packed else "packed" if packing == "auto" else packing
    fields = {"port": info.master_port, "layout": layout, "chunk_bytes": info.packed_buffer_size_bytes}
    await join(call, info.master_address, info.rank_offset, info.world_size, name=VLLM_GROUP, **fields)
    return reply({"message": "the receiver has joined the group"})


@router.post("/init_broadcaster")
async def init_broadcaster(call: Control[_Broadcaster]) -> Response:
    """Join prime-rl's process group as one rank, from which `/update_weights` then receives the weights."""
    asked = call.asked
    fields = {"name": VLLM_GROUP, "port": asked.port, "sends_layers": True}
    await join(call, asked.host, asked.rank_offset + 1, asked.inference_world_size + 1, **fields)
    return reply({"status": "ok"})


@router.post("/start_weight_update")
async def start_weight_update(call: Control[Scoped]) -> Response:
    """Begin a transfer that `/finish_weight_update` will end."""
    await tell(call, Signal(do="begin"))
    return reply({"message": "the transfer has begun"})


@router.post("/update_weights")
async def update_weights(call: Control[_Update]) -> Response:
    """Receive the tensors in `update_info`, or else serve prime-rl's weights and return their `weight_version`."""
    asked = call.asked
    if asked.update_info is not None:
        async with reading_bucket(call):
            info = _UpdateInfo.parse(asked.update_info)
            tensors = announced(info.tensors, info.dtype_names, info.shapes)
        # Before 0.28, vLLM said here that tensors are packed, and packed them whole.
        bucket = Bucket(name=VLLM_GROUP, tensors=tensors, source=info.src, layout="whole" if info.packed else None)
        version = await tell(call, bucket.model_copy(update={"version": asked.weight_version}))
    elif (version := await tell(call, Signal(do="layers"), asked.weight_version)) is None:
        if asked.weight_dir is None:
            raise InvalidRequest("weight_dir: give a checkpoint's folder, or update_info", "weight_dir")
        result = await call.run(operations.UPDATE_WEIGHTS, model_path=asked.weight_dir, version=asked.weight_version)
        version = result["version"]
    return reply({"status": "ok", "weight_version": version})


@router.post("/finish_weight_update")
async def finish_weight_update(call: Control[_Finish]) -> Response:
    """Serve the transfer as a new version if all of it has come, and return its `weight_version`."""
    version = await tell(call, Signal(do="finish"), call.asked.weight_version)
    return reply({"message": f"the fleet serves version {version}", "weight_version": version})


@router.post("/shutdown_weight_transfer_engine")
async def shutdown_weight_transfer_engine(call: Control[Scoped]) -> Response:
    """Leave the group."""
    await tell(call, Leave(name=VLLM_GROUP))
    return reply({"message": "the receiver has left the group"})
