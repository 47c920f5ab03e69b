"""What the cpu back end's steps share, and keep from one to the next."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.delta_net import DeltaNet
from workers.backends.cpu import delta_net, dense, experts, program, sampler
from workers.backends.cpu.lora_packing import first_records
from workers.backends.cpu.pool import Pool
from workers.backends.exchange import SharedMemory
from workers.backends.geometry import RECURRENT, KvGeometry
from workers.backends.memory import reserve
from workers.backends.paddle_tensors import Tensor, as_tensor
from workers.model.rotary import Rotary
from workers.model.share import Share
from workers.scheduling.pools import Pools

_MOST_RECORDINGS = 128


class Rows(NamedTuple):
    """A view of one of the back end's working tensors."""

    address: int
    stride: int
    height: int
    width: int


class Recording(NamedTuple):
    """The jobs of the layers, which a later batch reuses if it has the same height, addresses and LoRA ranks."""

    jobs: np.ndarray
    hidden: Rows
    in_use: list[object]


class Workspace:
    def __init__(self, architecture: Architecture, per_word: int, block_size: int, team: program.ThreadTeam) -> None:
        self.architecture, self.block_size, self.team = architecture, block_size, team
        self.share = architecture if isinstance(architecture, Share) else None
        self.shared_memory: SharedMemory | None = None
        self.per_word = per_word
        """How many of a matmul's inputs, or of the KV's values, a 32-bit word holds."""
        self.rotary = Rotary(architecture)
        self.first_records = first_records(architecture.lora_targets)
        self.dense_layers = [index for index, layer in enumerate(architecture.layer_weights) if "router" not in layer]
        nets = [layer.attention for layer in architecture.layers if isinstance(layer.attention, DeltaNet)]
        self.least_scratch = max(
            dense.SCRATCH_FLOATS,
            sampler.scratch_floats(architecture.vocab_size),
            experts.scratch_floats(max(matmul.count for matmul in architecture.lora_targets)),
            *map(delta_net.scratch_floats, nets),
        )
        """The floats that each thread needs for every kernel but attention, whose need follows the batch."""
        self.pools: dict[int, Pool] = {}
        """The pools that any layer uses, by their indexes in `Pools`."""
        self.layer_addresses: dict[int, int] = {}
        """Where each layer begins in its pool."""
        self.recordings: LRUCache[tuple[int, ...], Recording] = LRUCache(_MOST_RECORDINGS)
        """Recent passes, by the `id` of their weights and their inputs. With drafts, each step has another height."""
        self.drawn: np.ndarray | None = None
        """Where the last step puts the tokens of its plan."""
        self._working: dict[Hashable, Tensor] = {}

    def join_ranks(self, memory: SharedMemory, most_rows: int) -> None:
        assert self.share
        memory.reserve(4 * self.share.most_sent(most_rows, most_rows))
        self.shared_memory = memory

    def allocate_pools(self, geometry: KvGeometry, counts: Pools) -> None:
        self.recordings.clear()
        for kind in set(geometry.layer_pools):
            layers = [index for index, own in enumerate(geometry.layer_pools) if own == kind]
            per_word = 1 if kind == RECURRENT else self.per_word
            pool = self.pools[kind] = Pool(counts[kind], [geometry.layer_values[index] // per_word for index in layers])
            self.layer_addresses.update(zip(layers, pool.addresses, strict=True))

    def working(self, role: Hashable, size: int) -> Tensor:
        """At least `size` floats, kept from step to step so that their pages and cache lines are warm."""
        tensor = self._working.get(role)
        if tensor is None or tensor.shape[0] < size:
            self.recordings.clear()  # They would keep the smaller tensor alive.
            tensor = self._working[role] = as_tensor(reserve((1 << size.bit_length(),)))
        return tensor

    def release(self) -> None:
        for pool in self.pools.values():
            pool.close()
        if self.shared_memory:
            self.shared_memory.release()
        self.pools, self._working = {}, {}
        self.recordings.clear()
