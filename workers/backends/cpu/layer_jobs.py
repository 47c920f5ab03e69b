"""A layer's calls as the jobs of a program."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.delta_net import DeltaNet
from orchestrator.checkpoints.weight_specs import HeadMatmul
from workers.backends.cpu import attention, dense, experts, lora, program
from workers.backends.cpu.packing import Packed, Values
from workers.backends.cpu.simd import as_argument
from workers.backends.cpu.target import LINE, PANEL
from workers.backends.cpu.workspace import Rows, Workspace
from workers.model.share import Bounds
from workers.model.weights import Layer


class Inputs(NamedTuple):
    """A batch's sizes, and the addresses of its arrays in working memory. Jobs depend on nothing else of the batch."""

    height: int
    token_ids: int
    rotations: int
    adapters: int
    positions: int
    table_starts: int
    block_tables: int
    window_tables: int = 0
    sequences: int = 0
    bounds: int = 0
    state_sources: int = 0
    state_targets: int = 0
    routing: int = 0
    """Where the routers put `StepResult.routed_experts`."""


class _Sorted(NamedTuple):
    """The addresses of what `experts.sort` makes of a batch whose rows have `k` choices each."""

    k: int
    places: int
    bands: int
    adapters: int
    most_bands: int


class LayerJobs:
    inputs: Inputs
    """The step sets it, once it has queued the copy of its batch."""

    def __init__(self, space: Workspace, ranks: list[int]) -> None:
        """`ranks` has the longest `A @ x` that any row has for each LoRA target. It is empty without adapters."""
        self.program = program.Program()
        self.in_use: list[object] = []
        """The program holds only addresses, so these must be kept alive until it has run."""
        self._space, self._ranks = space, ranks
        self._rows: dict[tuple[Hashable, int, int], Rows] = {}

    def embed(self, table: Packed) -> Rows:
        model, share = self._space.architecture, self._space.share
        out = self.output("whole_hidden" if share else "hidden", self.inputs.height, model.hidden_size)
        tokens = share.own(share.vocab_bounds) if share else range(model.vocab_size)
        arrays, scale = (out.address, out.stride, self.inputs.token_ids), as_argument(model.embedding_scale)
        self.program.add(program.EMBED, out.height, *arrays, *table.layout, out.width, scale, tokens.start, tokens.stop)
        if not share:
            return out
        columns, size = share.own(share.hidden_bounds), 4 * out.width
        own, memory = self.output("hidden", out.height, len(columns)), self._offer(out, size)
        self._for_rows(program.ADD_UP, own.height, *memory, *own[:2], size, 4 * columns.start, own.width)
        return own

    def norm(self, rows: Rows, weight: Values) -> Rows:
        if (share := self._space.share) and rows.width < weight.tensor.shape[0]:
            rows = self.gathered(rows, share.hidden_bounds, self.output("whole_hidden", rows.height, share.hidden_size))
        out = self._operand("norm", rows.height, rows.width)
        arrays = (out.address, out.stride, rows.address, rows.stride, _address(weight))
        self._for_rows(program.NORM, rows.height, *arrays, rows.width, weight.epsilon, self._space.per_word)
        return out

    def linear(self, rows: Rows, matrix: Packed) -> Rows:
        return self._matmul(self.output(matrix.spec.writes, rows.height, matrix.outputs), rows, matrix, dense.REPLACE)

    def add_linear(self, residual: Rows, rows: Rows, matrix: Packed) -> Rows:
        return self._matmul(residual, rows, matrix, dense.ADD)

    def gated_linear(self, rows: Rows, matrix: Packed) -> Rows:
        return self._matmul(self._operand(matrix.spec.writes, rows.height, matrix.outputs), rows, matrix, dense.GATE)

    def head_linear(self, rows: Rows, stack: Packed) -> Rows:
        """The keys' half takes float32 and gives it to attention. The values' half takes and gives operands."""
        spec, per_word = stack.spec, self._space.per_word
        assert isinstance(spec, HeadMatmul)
        order, inputs = (
            self._sort(spec.count, spec.count),
            self._operand("sorted", rows.height * spec.count, spec.inputs),
        )
        width = spec.inputs if spec.for_keys else inputs.width
        self._move(order, rows, width, inputs, width, per_word if spec.for_keys else 1, back=False)
        results = self._stack_matmul(order, inputs, stack, "head_results")
        out = (self.output if spec.for_keys else self._operand)(spec.writes, rows.height, spec.count * spec.outputs)
        self._move(order, out, spec.outputs, results, spec.outputs, 1 if spec.for_keys else per_word, back=True)
        return out

    def add_experts(
        self, residual: Rows, rows: Rows, logits: Rows, shared: Rows | None, index: int, layer: Layer
    ) -> Rows:
        model, height = self._space.architecture, rows.height
        assert model.router
        router, k = model.router, model.router.top_k
        choices = (self.inputs.routing + 2 * index * k, len(model.layers) * k)
        weights = self._array("expert_weights", height * k)
        least_total = experts.NO_TOTAL if router.least_total is None else router.least_total
        rule = (router.sigmoid, _address(layer.get("choice_bias")), router.num_groups, router.top_groups)
        arrays = (logits.address, logits.stride, *choices, weights, k, router.num_experts)
        self._for_rows(program.ROUTE, height, *arrays, *rule, as_argument(least_total), as_argument(router.scale))

        order, inputs = (
            self._sort(k, router.num_experts, *choices),
            self._operand("sorted", height * k, model.hidden_size),
        )
        self._move(order, rows, 0, inputs, rows.width, 1, back=False)
        inner = self._stack_matmul(order, inputs, layer["experts_gate_up"], "experts_gated")
        results = self._stack_matmul(order, inner, layer["experts_down"], "experts_results")
        gates = logits.address + 4 * router.num_experts if logits.width > router.num_experts else 0
        terms = (residual.address, results.address, shared.address if shared else 0, residual.stride, residual.width)
        self._for_rows(program.COMBINE, height, k, order.places, weights, *terms, gates, logits.stride)
        return residual

    def attend(self, qkv: Rows, index: int, layer: Layer) -> Rows:
        spec = self._space.architecture.layers[index].attention
        assert isinstance(spec, Attention)
        size = 4 * spec.num_heads * spec.head_dim
        queries = qkv._replace(address=qkv.address + size * spec.output_gate)
        keys = (queries.address + size, qkv.stride, spec.num_kv_heads * spec.head_dim)
        return self._attend(spec, index, layer, queries, keys, qkv.address if spec.output_gate else 0)

    def attend_latent(self, queries: Rows, latent: Rows, index: int, layer: Layer) -> Rows:
        spec = self._space.architecture.layers[index].attention
        assert isinstance(spec, Attention)
        return self._attend(spec, index, {"key_norm": layer["latent_norm"]}, queries, (*latent[:2], 0), 0)

    def recur(self, projected: Rows, index: int, layer: Layer) -> Rows:
        space, inputs = self._space, self.inputs
        net = space.architecture.layers[index].attention
        assert isinstance(net, DeltaNet)
        out = self._operand("attended", projected.height, net.num_value_heads * net.value_dim)
        states = (inputs.bounds, inputs.state_sources, inputs.state_targets, space.layer_addresses[index])
        sizes = (net.num_key_heads, net.group, net.key_dim, net.value_dim, net.taps)
        weights = (_address(layer[role]) for role in ("convolution", "a_log", "dt_bias", "state_norm"))
        arguments = (*projected[:2], *out[:2], *states, *sizes, *weights, layer["state_norm"].epsilon, space.per_word)
        self.program.add(program.RECUR, inputs.sequences * net.num_key_heads, *arguments)
        return out

    def attention_span(self, spec: Attention) -> int:
        """The number of rows in a task of attention."""
        return attention.rows_per_task(self.inputs.height, spec.num_kv_heads, spec.group, self._space.team.size)

    def rank(self, matrix: Packed) -> int:
        """The length of the longest `A @ x` that any row has for this matrix. It is 0 if no adapter changes it."""
        return self._ranks[matrix.spec.lora_target] if self._ranks else 0

    def output(self, role: Hashable, height: int, width: int) -> Rows:
        """The working rows for a role."""
        rows = self._rows.get((role, height, width))
        if rows is None:
            # A row has room for a whole last panel. The stride is then padded by a twelfth, and to an odd number of
            # cache lines, to avoid cache-set conflicts between rows.
            lines = -(-(width + -width % PANEL) // LINE)
            stride = ((lines + lines // 12) | 1) * LINE
            rows = self._rows[role, height, width] = Rows(self._array(role, height * stride), stride, height, width)
        return rows

    def gathered(self, own: Rows, bounds: Bounds, out: Rows, per_word: int = 1) -> Rows:
        """Put every rank's columns of these rows side by side in `out`."""
        assert self._space.share
        value_bytes = 4 // per_word
        memory = self._offer(own, value_bytes * len(self._space.share.own(bounds)))
        self.in_use.append(in_bytes := value_bytes * np.array(bounds))
        self._for_rows(program.COLLECT, out.height, *memory, *out[:2], in_bytes.ctypes.data)
        return out

    def _offer(self, rows: Rows, size: int) -> tuple[int, ...]:
        """Give the other ranks `size` bytes of each row, and wait for theirs. Returns where kernels find them."""
        shared = self._space.shared_memory
        assert shared and rows.height * size <= shared.slot_size
        memory = (shared.rank, shared.ranks, shared.counters, shared.slots, shared.slot_size)
        self._for_rows(program.OFFER, rows.height, *memory, *rows[:2], size)
        self.program.add(program.MEET, 1, *memory)
        return memory

    def _whole_inputs(self, rows: Rows, matrix: Packed) -> Rows:
        share, spec = self._space.share, matrix.spec
        if not (bounds := share and share.input_bounds.get(spec.lora_target)):
            return rows
        return self.gathered(rows, bounds, self._operand("gathered", rows.height, spec.inputs), self._space.per_word)

    def _operand(self, role: str, height: int, width: int) -> Rows:
        """Rows that only matmuls read. They are in the compute dtype, and their width counts words.

        A matmul also reads the padding after each row. Each width has its own memory, so that the padding stays zero.
        """
        return self.output((role, width), height, -(-width // self._space.per_word))

    def _array(self, role: Hashable, words: int) -> int:
        self.in_use.append(tensor := self._space.working(role, words))
        return int(tensor.data_ptr())

    def _for_rows(self, kind: int, height: int, *arguments: int) -> None:
        """Add a job whose kernel takes a span of rows, with a task for each thread."""
        span = -(-height // self._space.team.size)
        self.program.add(kind, -(-height // span), height, span, *arguments)

    def _attend(
        self, spec: Attention, index: int, layer: Layer, queries: Rows, keys: tuple[int, ...], gates: int
    ) -> Rows:
        """`keys` has the address and stride of the new keys, and the words from each to its value."""
        space, inputs, span = self._space, self.inputs, self.attention_span(spec)
        out = self._operand("attended", inputs.height, spec.num_heads * spec.head_dim)
        tables = (inputs.positions, inputs.table_starts, inputs.window_tables if spec.window else inputs.block_tables)
        sizes = (space.block_size, spec.num_kv_heads, spec.group, spec.head_dim, space.per_word, span)
        tasks = spec.num_kv_heads * -(-inputs.height // span)
        shared = (tasks, *queries[:3], *tables, space.layer_addresses[index], *sizes)
        key_norm = layer.get("key_norm")
        unnormed, epsilon = (spec.head_dim - key_norm.tensor.shape[0], key_norm.epsilon) if key_norm else (0, 0)
        norms = (_address(layer.get("query_norm")), _address(key_norm), unnormed, epsilon)
        self.program.add(
            program.ROTATE_AND_STORE, *shared, *keys, inputs.rotations, spec.rotary_dim * spec.rotates, *norms
        )
        options = (as_argument(spec.score_scale), spec.window or attention.NO_WINDOW, _address(layer.get("sinks")))
        self.program.add(program.ATTEND, *shared, out.address, out.stride, *options, gates)
        return out

    def _matmul(self, out: Rows, rows: Rows, matrix: Packed, action: int) -> Rows:
        rows = self._whole_inputs(rows, matrix)
        update = self._shrink(rows, matrix, self.inputs.adapters)
        tasks, *division = dense.plan_tasks(rows.height, matrix.turns, matrix.num_panels, self._space.team.size)
        self.program.add(program.MATMUL, tasks, *out[:2], *rows[:3], *division, *matrix.arguments, action, *update)
        return out

    def _shrink(self, rows: Rows, matrix: Packed, adapters: int) -> tuple[int, ...]:
        """Queue each row's `A @ x`, if any has one. Returns what a matmul needs in order to add the rest."""
        if not (rank := self.rank(matrix)):
            return ()
        per_word, records = self._space.per_word, (adapters, self._space.first_records[matrix.spec.lora_target])
        out = self.output("shrunk", rows.height, -(-rank // per_word))
        tasks, vectors = lora.shrink_tasks(rows.height, rank)
        self.program.add(program.SHRINK, tasks, *out[:2], *rows[:3], vectors, *records, per_word)
        return out.address, out.stride, *records

    def _sort(self, k: int, count: int, choices: int = 0, choices_stride: int = 0) -> _Sorted:
        height = self.inputs.height
        most_bands = experts.most_bands(height * k, count)
        places, adapters = (self._array(role, 2 * height * k) for role in ("places", "sorted_adapters"))
        bands = self._array("bands", 2 * (1 + dense.BAND_SIZE * most_bands))
        arrays = (choices, choices_stride, places, bands, self.inputs.adapters, adapters)
        self.program.add(program.SORT, 1, height, k, count, *arrays)
        return _Sorted(k, places, bands, adapters, most_bands)

    def _move(
        self, order: _Sorted, rows: Rows, step: int, in_order: Rows, width: int, per_word: int, back: bool
    ) -> None:
        arrays = (order.k, order.places, *rows[:2], step, *in_order[:2])
        self._for_rows(program.MOVE, rows.height, *arrays, width, per_word, back)

    def _stack_matmul(self, order: _Sorted, rows: Rows, stack: Packed, role: str) -> Rows:
        spec, tasks = stack.spec, dense.stack_tasks(order.most_bands, stack.num_panels)
        out = (self._operand if spec.gated else self.output)(role, rows.height, stack.outputs)
        ending = (dense.GATE if spec.gated else dense.REPLACE, *map(as_argument, spec.clamp or (0, 0)))
        rows = self._whole_inputs(rows, stack)
        update = self._shrink(rows, stack, order.adapters)
        arrays = (*out[:2], *rows[:2], tasks, order.bands)
        self.program.add(program.STACK_MATMUL, tasks, *arrays, *stack.arguments, *ending, *update)
        return out


def _address(vector: Values | None) -> int:
    return 0 if vector is None else int(vector.tensor.data_ptr())
