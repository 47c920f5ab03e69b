"""Every array that a step uses besides the weights and the KV. Each keeps one address, which graphs depend on."""

from itertools import accumulate

import triton

from orchestrator.checkpoints.architecture import Architecture
from workers.backends.cuda.kernels.adapters import MOST_MODULES, MOST_RANKS, pieces
from workers.backends.cuda.launch import Pointer, aligned
from workers.backends.cuda.staging import Offsets
from workers.backends.cuda.tuning import ADAPTED_ROWS, TILE_QUERIES
from workers.backends.geometry import KvGeometry
from workers.backends.setup import CUDA_LIMITS, ITEM_BYTES, Setup, Unsuitable
from workers.model.draws import FIELD, MAX_TOP_LOGPROBS, SCORED_ROWS, mask_words

_GRAPH_STEP, _FINE_GRAPHS = 64, 512
_SPARE_PARTIALS = 8192
"""Room for this many partial results of attention, beyond one for each row of the largest step."""


def graph_rows(rows: int) -> int:
    """The height of the graph that runs a batch of this many rows. Programs beyond the real rows end at once.

    Up to a few hundred rows, one more tile of rows can change which tiling fills the device best.
    """
    return rows + -rows % _GRAPH_STEP if rows <= _FINE_GRAPHS else int(triton.next_power_of_2(rows))


def graph_heights(most_rows: int) -> list[int]:
    return sorted({graph_rows(rows) for rows in range(1, most_rows + 1, _GRAPH_STEP)})


class Layout:
    """The sizes that follow from a model and the engine's settings."""

    def __init__(
        self, model: Architecture, dtype: str, block_size: int, max_rows: int, max_sequences: int, max_length: int
    ) -> None:
        self.architecture, self.dtype, self.block_size = model, dtype, block_size
        self.max_rows, self.max_sequences, self.max_length = max_rows, max_sequences, max_length
        self.max_draws = max(max_sequences, SCORED_ROWS)
        self.max_partials = max_rows + _SPARE_PARTIALS
        self.padded_head_dim = max(16, int(triton.next_power_of_2(model.rotary_dim)))
        self.group, *others = {spec.group for spec in model.attentions}
        if others:  # One list of attention tasks serves every layer.
            raise Unsuitable("it needs every layer to have the same number of query heads for each KV head")
        self.kv = KvGeometry(model, block_size, dtype)
        self.offsets = Offsets(model, dtype)
        self.arrays = self._arrays()
        sizes = (aligned(ITEM_BYTES[dtype] * length) for dtype, length in self.arrays.values())
        *self._starts, self.workspace_bytes = accumulate(sizes, initial=0)

    @classmethod
    def of(cls, setup: Setup) -> "Layout":
        settings, model = setup.settings, setup.architecture
        longest = settings.max_model_len or model.max_positions
        sequences, tokens = setup.limits(CUDA_LIMITS)
        rows = min(tokens, sequences * longest)
        return cls(model, setup.weights_dtype, settings.block_size, rows, sequences, longest)

    def pointers(self, address: int) -> dict[str, Pointer]:
        """Where each array lies in a workspace that starts at `address`."""
        places = zip(self.arrays.items(), self._starts, strict=True)
        return {name: Pointer(address + start, dtype) for (name, (dtype, _)), start in places}

    def _arrays(self) -> dict[str, tuple[str, int]]:
        """The type and the greatest length of each array."""
        model, rows, draws = self.architecture, self.max_rows, self.max_draws
        heads = max(spec.num_heads for spec in model.attentions)
        partials, penalties = self.max_partials * heads, draws * model.vocab_size
        tiles = -(-self.group // TILE_QUERIES)
        widths: dict[str, int] = {}
        for spec in model.lora_targets:
            widths[spec.writes] = max(widths.get(spec.writes, 0), spec.outputs // 2 if spec.gated else spec.outputs)
        ungated = max((spec.outputs for spec in model.lora_targets if spec.gated), default=0)
        most_pieces = max(pieces(spec.inputs)[0] for spec in model.lora_targets)
        # The entries for `hidden` and `logits` below replace the general ones, since those two are in float32.
        return {name: (self.dtype, rows * width) for name, width in widths.items()} | {
            "batch_counts": ("int32", 2),  # Rows and block copies.
            "task_bounds": ("int32", 3),  # The prefills' tasks lie between the last two.
            "draw_counts": ("int32", 3),  # Rows of logits, draws and top log-probabilities.
            "adapter_task_count": ("int32", 1),
            "adapter_tasks": ("int64", 3 * (self.max_sequences + max(rows, draws) // ADAPTED_ROWS)),
            "lora_targets": ("int32", len(model.lora_targets)),  # Each holds its index, so launches can name one.
            "token_ids": ("int32", rows),
            "positions": ("int32", rows),
            "table_starts": ("int32", rows),
            "block_tables": ("int32", self.max_sequences * -(-self.max_length // self.block_size)),
            "tasks": ("int32", 4 * self.max_partials * tiles),
            "first_partials": ("int32", rows + 1),
            "copies": ("int32", 2 * self.max_sequences),
            "logit_rows": ("int32", draws),
            "draws": ("float64", draws * len(FIELD)),
            "penalised_ids": ("int32", penalties),
            "penalty_amounts": ("float32", penalties),
            "allowed_bits": ("int32", draws * mask_words(model.vocab_size)),
            "last_drawn": ("int32", draws),
            "results": ("float32", draws * 2 * (1 + MAX_TOP_LOGPROBS)),
            "mask_bits": ("int32", draws * mask_words(model.vocab_size)),
            "rotations": ("float32", self.max_length * model.rotary_dim),
            "hidden": ("float32", rows * model.hidden_size),
            "picked": ("float32", draws * model.hidden_size),
            "normed": (self.dtype, max(rows, draws) * model.hidden_size),
            "attended": (self.dtype, rows * heads * model.rotary_dim),
            "reduced": ("float32", max(rows, draws) * MOST_MODULES * most_pieces * MOST_RANKS),
            "ungated": ("float32", rows * ungated),
            "partial_sums": ("float32", partials * self.padded_head_dim),
            "partial_totals": ("float32", partials * 2),
            "logits": ("float32", 2 * draws * model.vocab_size),  # The second half is for penalised copies.
        }
