"""Every array that a step uses besides the weights and the KV. Each keeps one address, which graphs depend on."""

from itertools import accumulate

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.attention import Attention, LatentAttention
from orchestrator.checkpoints.delta_net import DeltaNet
from orchestrator.checkpoints.weight_specs import ExpertMatmul, Matmul, Norm
from workers.backends.cuda.kernels.adapters import MOST_RANKS, pieces
from workers.backends.cuda.launch import Pointer, aligned, padded
from workers.backends.cuda.staging import Offsets
from workers.backends.cuda.tuning import ADAPTED_ROWS, TILE_QUERIES
from workers.backends.geometry import KvGeometry
from workers.backends.setup import CUDA_LIMITS, ITEM_BYTES, Setup, Unsuitable
from workers.model.draws import FIELD, MAX_TOP_LOGPROBS, SCORED_ROWS, mask_words
from workers.model.share import Bounds, Share

_GRAPH_STEP, _FINE_GRAPHS = 64, 512
_SPARE_PARTIALS = 8192
"""Room for this many partial results of attention, beyond one for each row of the largest step."""
_UNROUNDED = {"hidden", "logits", "router_logits", "experts_results", "shared", "query_latent", "projected"}
"""These results of matmuls stay in float32. The others go on to a matmul or to attention, in the compute dtype."""

Arrays = dict[str, tuple[str, int]]
"""The type and the greatest length of each array."""


def graph_rows(rows: int) -> int:
    """The height of the graph that runs a batch of this many rows. Programs beyond the real rows end at once.

    Up to a few hundred rows, one more tile of rows can change which tiling fills the device best.
    """
    return rows + -rows % _GRAPH_STEP if rows <= _FINE_GRAPHS else padded(rows)


def graph_heights(most_rows: int) -> list[int]:
    return sorted({graph_rows(rows) for rows in range(1, most_rows + 1, _GRAPH_STEP)})


def slots(model: Architecture, spec: Matmul) -> int:
    """How many of a stack's matrices a row goes through. It is 1 for a single matrix."""
    return model.router.top_k if model.router and isinstance(spec, ExpertMatmul) else spec.count or 1


def stack_kind(spec: Matmul) -> str:
    """Stacks of one kind share their lists of pairs."""
    return "expert" if isinstance(spec, ExpertMatmul) else "head"


def padded_values(spec: Attention) -> int:
    """The width of a head's partial result."""
    return padded(spec.unrotated if isinstance(spec, LatentAttention) else spec.head_dim, 16)


def pool_prefix(window: int | None) -> str:
    """The layers that have a window have block tables and tasks of their own, whose names start with this."""
    return "window_" if window else ""


class Layout:
    """The sizes that follow from a model and the engine's settings."""

    def __init__(
        self, model: Architecture, dtype: str, block_size: int, max_rows: int, max_sequences: int, max_length: int
    ) -> None:
        self.architecture, self.dtype, self.block_size = model, dtype, block_size
        self.max_rows, self.max_sequences, self.max_length = max_rows, max_sequences, max_length
        self.max_draws = max(max_sequences, SCORED_ROWS)
        self.max_partials = max_rows + _SPARE_PARTIALS
        self.group, *others = {spec.group for spec in model.attentions} or {1}
        if others:  # One list of attention tasks serves every layer.
            raise Unsuitable("it needs every layer to have the same number of query heads for each KV head")
        self.share = share = model if isinstance(model, Share) else None
        self.hidden_width = len(share.own(share.hidden_bounds)) if share else model.hidden_size
        """How many columns of the hidden state this rank keeps."""
        divisions = sorted({share.hidden_bounds, share.vocab_bounds, *share.input_bounds.values()}) if share else []
        self.bounds: dict[Bounds, int] = {bounds: index * len(bounds) for index, bounds in enumerate(divisions)}
        """Where each way of dividing columns among the ranks lies in the array `rank_bounds`."""
        self.kv = KvGeometry(model, block_size, dtype)
        self.offsets = Offsets(model, dtype)
        arrays = self._matmul_arrays() | self._common_arrays() | self._attention_arrays() | self._delta_net_arrays()
        arrays |= self._rank_arrays(share) if share else {}
        self.arrays = {name: array for name, array in arrays.items() if array[1]}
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

    def _common_arrays(self) -> Arrays:
        model, rows, draws = self.architecture, self.max_rows, self.max_draws
        penalties, pairs = draws * model.vocab_size, rows * model.router.top_k if model.router else 0
        widest_norm = max(spec.size for spec in model.weights() if isinstance(spec, Norm))
        mixed = max(layer["output"].inputs for layer in model.layer_weights if isinstance(layer["output"], Matmul))
        attended = max([mixed, *(spec.num_heads * spec.head_dim for spec in model.attentions)])
        return {
            "batch_counts": ("int32", 3),  # Rows, and block copies in each of the two pools.
            "draw_counts": ("int32", 3),  # Rows of logits, draws and top log-probabilities.
            "adapter_counts": ("int32", 2),  # Tasks and runs.
            "adapter_tasks": ("int64", 4 * (self.max_sequences + max(rows, draws) // ADAPTED_ROWS)),
            "adapter_runs": ("int64", 3 * self.max_sequences),
            "lora_targets": ("int32", len(model.lora_targets)),  # Each holds its index, so launches can name one.
            "token_ids": ("int32", rows),
            "logit_rows": ("int32", draws),
            "draws": ("float64", draws * len(FIELD)),
            "penalised_ids": ("int32", penalties),
            "penalty_amounts": ("float32", penalties),
            "allowed_bits": ("int32", draws * mask_words(model.vocab_size)),
            "last_drawn": ("int32", draws),
            "results": ("float32", draws * 2 * (1 + MAX_TOP_LOGPROBS)),
            "mask_bits": ("int32", draws * mask_words(model.vocab_size)),
            "picked": ("float32", draws * model.hidden_size),
            "normed": (self.dtype, max(rows, draws) * widest_norm),
            "attended": (self.dtype, rows * attended),
            "routed_experts": ("int16", pairs * len(model.layers)),
            "pair_weights": ("float32", pairs),
            "logits": ("float32", 2 * draws * model.vocab_size),  # The second half is for penalised copies.
        }

    def _matmul_arrays(self) -> Arrays:
        arrays: Arrays = {}

        def need(name: str, dtype: str, length: int) -> None:
            arrays[name] = max(arrays.get(name, (dtype, 0)), (dtype, length))

        model = self.architecture
        for spec in model.lora_targets:
            pairs = self.max_draws if spec is model.head else self.max_rows * slots(model, spec)
            dtype = "float32" if spec.writes in _UNROUNDED else self.dtype
            need(spec.writes, dtype, pairs * (spec.outputs // 2 if spec.gated else spec.outputs))
            need("ungated", "float32", pairs * spec.outputs * spec.gated)
            need("reduced", "float32", pairs * len(spec.modules) * pieces(spec)[0] * MOST_RANKS)
            if spec.count:
                listed = spec.count * self.max_rows
                for name, length in {
                    "counts": spec.count,
                    "lists": listed,
                    "list_ends": listed,
                    "task_count": 1,
                }.items():
                    need(f"{stack_kind(spec)}_{name}", "int32", length)
                need(f"{stack_kind(spec)}_tasks", "int64", 4 * pairs)
        return arrays

    def _rank_arrays(self, share: Share) -> Arrays:
        rows, draws = graph_rows(self.max_rows), graph_rows(self.max_draws)
        gathering = (share.lora_targets[target] for target in share.input_bounds)
        return {
            "rank_bounds": ("int32", sum(map(len, self.bounds))),
            "whole_hidden": ("float32", max(rows, draws) * share.hidden_size),
            "whole_inputs": (self.dtype, rows * max(slots(share, spec) * spec.inputs for spec in gathering)),
            # This comes last, so that an exchange which reads beyond its source stays inside the workspace.
            "parts": ("float32", share.ranks * share.most_sent(rows, draws)),
        }

    def _attention_arrays(self) -> Arrays:
        specs, rows = self.architecture.attentions, self.max_rows
        heads = max((spec.num_heads for spec in specs), default=0)
        values = max((spec.num_heads * padded_values(spec) for spec in specs), default=0)
        shared = {
            "positions": ("int32", rows),
            "table_starts": ("int32", rows),
            "rotations": ("float32", self.max_length * self.architecture.rotary_dim),
            "partial_sums": ("float32", self.max_partials * values),
            "partial_totals": ("float32", self.max_partials * heads * 2),
        }
        for_each_pool = {
            "block_tables": self.max_sequences * -(-self.max_length // self.block_size),
            "copies": 2 * self.max_sequences,
            "tasks": 4 * self.max_partials * -(-self.group // TILE_QUERIES),
            "task_bounds": 3,  # The prefills' tasks lie between the last two.
            "first_partials": rows + 1,
            "split_partials": rows,
        }
        prefixes = sorted({pool_prefix(spec.window) for spec in specs})
        return shared | {start + name: ("int32", size) for start in prefixes for name, size in for_each_pool.items()}

    def _delta_net_arrays(self) -> Arrays:
        nets = [layer.attention for layer in self.architecture.layers if isinstance(layer.attention, DeltaNet)]
        if not nets:
            return {}
        rows, sequences = self.max_rows, self.max_sequences
        return {
            "sequence_count": ("int32", 1),
            "bounds": ("int32", sequences + 1),
            "row_sequences": ("int32", rows),
            "state_sources": ("int32", sequences),
            "first_segments": ("int32", sequences + 1),
            "segments": ("int32", 2 * rows),
            "mixed": ("float32", rows * max(net.channels + 2 * net.num_value_heads for net in nets)),
            "recurred": ("float32", rows * max(net.num_value_heads * net.value_dim for net in nets)),
        }
