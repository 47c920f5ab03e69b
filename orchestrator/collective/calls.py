"""What a route asks of a policy's receiver. Each call is plain data, since another API process may have the group."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

Layout = Literal["separate", "flat", "whole", "split", "packed"]
"""How tensors share broadcasts. `whole` and `split` are vLLM's two packings, and `packed` is either of them."""
Announced = tuple[str, str, tuple[int, ...]]
"""A tensor's name, its type as PyTorch spells it, and its shape."""

VLLM_GROUP = ""
"""The name of the one group that has none, which is vLLM's or prime-rl's."""


class Join(BaseModel):
    do: Literal["join"] = "join"
    name: str
    host: str
    port: int
    rank: int
    world_size: int
    backend: str = ""
    layout: Layout = "separate"
    chunk_bytes: int = 0
    sends_layers: bool = False
    """Whether the trainer announces its tensors through the group, as prime-rl does."""
    python: str
    timeout: float
    api_host: str


class Leave(BaseModel):
    do: Literal["leave"] = "leave"
    name: str


class Bucket(BaseModel):
    do: Literal["bucket"] = "bucket"
    name: str
    tensors: list[Announced]
    """If this is empty, they are those that the source announced last."""
    layout: Layout | None = None
    source: int = 0
    version: str | None = None
    abort_all: bool = False


class Refused(BaseModel):
    """A route could not read a bucket's announcement, whose trainer is broadcasting all the same."""

    do: Literal["refused"] = "refused"
    cause: str


class Paused(BaseModel):
    do: Literal["paused"] = "paused"
    mark: str | None
    """What tells this pause from every other, or `None` if it only repeated one."""


class Settled(BaseModel):
    """The update of a transfer has ended with this version or this error."""

    do: Literal["settled"] = "settled"
    upload: str | None = None
    version: str | None = None
    error: str | None = None


class Signal(BaseModel):
    do: Literal["begin", "finish", "layers", "resumed"]


Call = Annotated[Join | Leave | Bucket | Refused | Paused | Settled | Signal, Field(discriminator="do")]


class Answer(BaseModel):
    upload: str | None = None
    """A transfer is complete, and waits for its update."""
    version: str | None = None
    abort_all: bool = False
    pause: str | None = None
    """The mark of the pause that the trainer before this one never ended."""
