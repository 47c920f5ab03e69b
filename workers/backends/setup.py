"""What a back end is opened with."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.families import text_config
from orchestrator.checkpoints.files import read_json
from orchestrator.errors import StartupError
from workers.backends import host
from workers.backends.exchange import SharedMemory
from workers.model.interface import BatchLimits, Memory, Precision
from workers.model.share import Share
from workers.scheduling.pools import Pools

if TYPE_CHECKING:
    from orchestrator.settings import EngineSettings

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8, "int16": 2, "int32": 4, "int64": 8}
_TWO_COPIES = "two copies of the weights (one to serve, one to stage)"
_HOST_WEIGHTS_SHARE, _GPU_WEIGHTS_SHARE = 0.5, 0.1
"""By default, pins, adapters and other policies may take this much of the memory that two copies leave."""

DEFAULT_LIMITS = BatchLimits(64, 512)
CUDA_LIMITS = BatchLimits(256, 4096)
"""A GPU's matmuls wait for memory until they have some hundreds of rows, and a prompt gains from several thousand."""


class Unsuitable(Exception):
    """A back end cannot serve this model on this device. The message is the cause."""


class Setup(NamedTuple):
    settings: "EngineSettings"
    architecture: Architecture
    base: Path
    """The folder that holds the model's configuration."""
    device: str
    """cpu or gpu:N."""
    shared_memory: SharedMemory | None = None
    """Only a rank has this. Its `architecture` is then its `Share`."""

    @property
    def share(self) -> Share | None:
        return self.architecture if isinstance(self.architecture, Share) else None

    @property
    def ranks(self) -> int:
        """They divide the worker's threads, and on a CPU its memory."""
        return self.share.ranks if self.share else 1

    @property
    def asked_dtype(self) -> str | None:
        return None if self.settings.dtype == "auto" else self.settings.dtype

    @property
    def weights_dtype(self) -> str:
        """The type that --dtype names, or else the one that the configuration names."""
        config = text_config(read_json(self.base / "config.json"))
        named = self.asked_dtype or config.get("dtype") or config.get("torch_dtype")
        return named if named in ("bfloat16", "float16") else "float32"

    @property
    def threads(self) -> int:
        return max((self.settings.threads or host.default_threads(self.settings.cpu_share)) // self.ranks, 1)

    def limits(self, default: BatchLimits = DEFAULT_LIMITS) -> BatchLimits:
        return BatchLimits(
            self.settings.max_num_seqs or default.max_num_seqs,
            self.settings.max_num_batched_tokens or default.max_num_batched_tokens,
        )

    def weight_bytes(self, dtype: str) -> int:
        return ITEM_BYTES[dtype] * sum(spec.size for spec in self.architecture.weights())

    def float32_precision(self) -> Precision:
        """For a back end that computes in float32: it takes weights as stored, unless --dtype rounds the matrices."""
        return Precision(self.asked_dtype, may_round=self.asked_dtype is not None)

    def memory_with_two_copies(self, free: int, weights_dtype: str, units: Pools, pool_share: float) -> Memory:
        """For a back end that stages the next version beside the served one."""
        copy, free = self.weight_bytes(weights_dtype), free // self.ranks
        if asked := self.asked_weights_memory(copy):
            purpose = "the weights that --weights-memory allows"
            return Memory(free, asked, purpose, units, int((free - asked) * pool_share), asked)
        spare = max(free - 2 * copy, 0)
        more = spare * (_HOST_WEIGHTS_SHARE if self.device == "cpu" else _GPU_WEIGHTS_SHARE)
        budget = 2 * copy + int(more * self.settings.memory_share)
        return Memory(free, 2 * copy, _TWO_COPIES, units, int(spare * pool_share), budget)

    def asked_weights_memory(self, copy: int) -> int | None:
        """The value of --weights-memory. `copy` is what the model's weights take once."""
        asked = self.settings.weights_memory
        if asked is not None and asked < 2 * copy:
            raise StartupError(f"--weights-memory {asked} is too small: {_TWO_COPIES} take {2 * copy} bytes")
        return asked
