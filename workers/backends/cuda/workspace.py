"""Every array that a step uses besides the weights and the KV. Each keeps one address, which graphs depend on."""

from dataclasses import dataclass
from functools import cached_property

import triton

from orchestrator.checkpoints.architecture import Architecture
from workers.backends.cuda.kernels.adapters import MOST_MODULES, MOST_RANKS
from workers.backends.cuda.launch import Pointer, aligned, item_bytes
from workers.backends.cuda.tuning import ADAPTED_ROWS, TILE_QUERIES
from workers.backends.setup import Setup
from workers.model.adapters import head_site
from workers.model.draws import FIELD, MAX_ALTERNATIVES, SCORED_ROWS, mask_words

SMALLEST_GRAPH = 64
SPARE_PARTIALS = 4096
"""Room for this many partial results of attention, beyond one for each row."""


def graph_rows(rows: int) -> int:
    """The rows that the graph for so many is captured for. Programs beyond the real rows end at once."""
    return max(SMALLEST_GRAPH, int(triton.next_power_of_2(rows)))


@dataclass(frozen=True)
class Layout:
    """The sizes that follow from a model and the engine's settings."""

    architecture: Architecture
    dtype: str
    block_size: int
    max_rows: int
    max_sequences: int
    max_length: int

    @classmethod
    def of(cls, setup: Setup) -> "Layout":
        settings, model = setup.settings, setup.architecture
        longest = settings.max_model_len or model.max_positions
        rows = min(settings.max_num_batched_tokens, settings.max_num_seqs * longest)
        return cls(model, setup.weights_dtype, settings.block_size, rows, settings.max_num_seqs, longest)

    @property
    def max_draws(self) -> int:
        return max(self.max_sequences, SCORED_ROWS)

    @property
    def padded_head_dim(self) -> int:
        return max(16, int(triton.next_power_of_2(self.architecture.head_dim)))

    @property
    def layer_values(self) -> int:
        """The keys and values of one layer in one KV block."""
        return 2 * self.architecture.num_kv_heads * self.block_size * self.architecture.head_dim

    @cached_property
    def arrays(self) -> dict[str, tuple[str, int]]:
        """The type and the greatest length of each array."""
        model, rows, draws = self.architecture, self.max_rows, self.max_draws
        queries, partials = model.num_heads * model.head_dim, (rows + SPARE_PARTIALS) * model.num_heads
        penalties = draws * model.vocab_size
        tiles = -(-model.num_heads // model.num_kv_heads // TILE_QUERIES)
        return {
            "batch_counts": ("int32", 3),  # Rows, attention tasks and block copies.
            "draw_counts": ("int32", 3),  # Rows of logits, draws and alternatives.
            "adapter_task_count": ("int32", 1),
            "adapter_tasks": ("int64", 3 * (self.max_sequences + max(rows, draws) // ADAPTED_ROWS)),
            "sites": ("int32", head_site(model.num_layers) + 1),  # Each holds its index, so launches can name one.
            "token_ids": ("int32", rows),
            "positions": ("int32", rows),
            "table_starts": ("int32", rows),
            "block_tables": ("int32", self.max_sequences * -(-self.max_length // self.block_size)),
            "tasks": ("int32", 4 * (rows + SPARE_PARTIALS) * tiles),
            "first_partials": ("int32", rows + 1),
            "copies": ("int32", 2 * self.max_sequences),
            "logit_rows": ("int32", draws),
            "draws": ("float64", draws * len(FIELD)),
            "penalised_ids": ("int32", penalties),
            "penalty_amounts": ("float32", penalties),
            "allowed_bits": ("int32", draws * mask_words(model.vocab_size)),
            "last_drawn": ("int32", draws),
            "results": ("float32", draws * 2 * (1 + MAX_ALTERNATIVES)),
            "mask_bits": ("int32", draws * mask_words(model.vocab_size)),
            "rotations": ("float32", self.max_length * model.head_dim),
            "hidden": ("float32", rows * model.hidden_size),
            "picked": ("float32", draws * model.hidden_size),
            "normed": (self.dtype, max(rows, draws) * model.hidden_size),
            "qkv": (self.dtype, rows * (queries + 2 * model.num_kv_heads * model.head_dim)),
            "attended": (self.dtype, rows * queries),
            "gated": (self.dtype, rows * model.intermediate_size),
            "reduced": (self.dtype, max(rows, draws) * MOST_MODULES * MOST_RANKS),
            "ungated": ("float32", rows * 2 * model.intermediate_size),
            "partial_sums": ("float32", partials * self.padded_head_dim),
            "partial_totals": ("float32", partials * 2),
            "logits": ("float32", 2 * draws * model.vocab_size),  # The second half is for penalised copies.
        }

    @property
    def workspace_bytes(self) -> int:
        return sum(aligned(item_bytes(dtype) * length) for dtype, length in self.arrays.values())

    def pointers(self, address: int) -> dict[str, Pointer]:
        """Where each array lies in a workspace that starts at `address`."""
        found = {}
        for name, (dtype, length) in self.arrays.items():
            found[name] = Pointer(address, dtype)
            address += aligned(item_bytes(dtype) * length)
        return found
