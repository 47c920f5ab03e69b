"""The sizes in the KV pool, which follow from the layer specs. Each back end chooses how it orders the values."""

from itertools import accumulate

from orchestrator.checkpoints.architecture import Architecture
from workers.backends.setup import ITEM_BYTES


class KvGeometry:
    def __init__(self, architecture: Architecture, block_size: int, dtype: str) -> None:
        attentions = (layer.attention for layer in architecture.layers)
        self.layer_values = [2 * block_size * spec.num_kv_heads * spec.head_dim for spec in attentions]
        """For each layer, how many numbers its keys and values in one block are."""
        *self.layer_starts, self.block_values = accumulate(self.layer_values, initial=0)
        self.block_bytes = self.block_values * ITEM_BYTES[dtype]
