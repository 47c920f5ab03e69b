"""The sizes in the pools, which follow from the layer specs. Each back end chooses how it orders the values."""

from collections.abc import Callable

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.attention import LatentAttention
from orchestrator.checkpoints.delta_net import DeltaNet
from workers.backends.setup import ITEM_BYTES
from workers.scheduling.pools import Pools

FULL, WINDOWED, RECURRENT = range(3)
"""The index of each pool in `Pools`."""


class KvGeometry:
    def __init__(
        self,
        architecture: Architecture,
        block_size: int,
        dtype: str,
        *,
        latent_copies: int = 1,
        state_values: Callable[[DeltaNet], int] = lambda net: net.state_values,
    ) -> None:
        """`dtype` is that of the KV. A recurrent state is always float32, and a back end may pad it."""
        self.layer_pools: list[int] = []
        self.layer_values: list[int] = []
        """For each layer, how many numbers it has in one block or state of its pool."""
        self.layer_starts: list[int] = []
        """For each layer, how many numbers the layers before it have there."""
        totals = [0, 0, 0]
        for spec in (layer.attention for layer in architecture.layers):
            if isinstance(spec, DeltaNet):
                pool, values = RECURRENT, state_values(spec)
            else:
                copies = latent_copies if isinstance(spec, LatentAttention) else 2
                pool, values = (
                    WINDOWED if spec.window else FULL,
                    copies * block_size * spec.num_kv_heads * spec.head_dim,
                )
            self.layer_pools.append(pool)
            self.layer_values.append(values)
            self.layer_starts.append(totals[pool])
            totals[pool] += values
        self.unit_values = full, windowed, recurrent = Pools(*totals)
        self.unit_bytes = Pools(full * ITEM_BYTES[dtype], windowed * ITEM_BYTES[dtype], recurrent * 4)
