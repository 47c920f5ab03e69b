"""One step of the cpu back end: each call adds a job to the step's program."""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.attention import Attention
from workers.backends.cpu import attention, dense, lora, program, sampler
from workers.backends.cpu.lora_packing import PackedAdapter
from workers.backends.cpu.packing import Packed
from workers.backends.cpu.pool import Pool
from workers.backends.cpu.target import LINE, PANEL
from workers.backends.memory import reserve
from workers.backends.paddle_tensors import Tensor, as_tensor
from workers.model import decoder
from workers.model.adapters import Adapter
from workers.model.batch import AdaptedRows, Batch
from workers.model.draws import Drawn, Draws, mask_words
from workers.model.interface import Pending, StepResult
from workers.model.rotary import Rotary
from workers.model.weights import Layer, Weights


class Rows(NamedTuple):
    """A view of one of the back end's working tensors."""

    address: int
    stride: int
    height: int
    width: int


class _Recording(NamedTuple):
    """The jobs of the layers, which a later batch reuses if it has the same height, addresses and LoRA ranks."""

    key: tuple[int, ...]
    jobs: np.ndarray
    hidden: Rows
    in_use: list[object]


class Workspace:
    """What a back end's steps share, and keep from one to the next."""

    def __init__(self, architecture: Architecture, per_word: int, block_size: int, team: program.ThreadTeam) -> None:
        self.architecture, self.block_size, self.team = architecture, block_size, team
        self.per_word = per_word
        """How many of a matmul's inputs, or of the pool's values, a 32-bit word holds."""
        self.epsilon = np.array([architecture.rms_norm_eps], np.float64)
        self.rotary = Rotary(architecture)
        self.pool: Pool | None = None
        self.recordings: dict[int, _Recording] = {}
        """The last pass over each base, by the `id` of its weights."""
        self.drawn: np.ndarray | None = None
        """Where the last step puts the tokens of its plan."""
        self._working: dict[Hashable, Tensor] = {}

    def working(self, role: Hashable, size: int) -> Tensor:
        """At least `size` floats, kept from step to step so that their pages and cache lines are warm."""
        tensor = self._working.get(role)
        if tensor is None or tensor.shape[0] < size:
            tensor = self._working[role] = as_tensor(reserve((1 << size.bit_length(),)))
        return tensor

    def release(self) -> None:
        if self.pool:
            self.pool.close()
        self.pool, self.recordings, self._working = None, {}, {}


class CpuStep:
    def __init__(self, space: Workspace, batch: Batch, adapters: Sequence[Adapter]) -> None:
        assert space.pool is not None
        self._space, self._pool, self._batch, drawn_before = space, space.pool, batch, space.drawn
        self._pool.use(max([int(batch.block_tables.max()), *(target for _, target in batch.copies)]))
        self._packed: list[PackedAdapter] = [adapter.staged for adapter in adapters]
        self._program = program.Program()
        self._rows: dict[tuple[Hashable, int, int], Rows] = {}
        self._in_use: list[object] = [drawn_before]
        """The program holds only addresses, so these must be kept alive until it has run."""
        self._results: list[tuple[np.ndarray, np.ndarray | None]] = []
        height = len(batch.positions)
        self._epsilon = space.epsilon.ctypes.data
        rotations = space.rotary.rotations(batch.positions)
        ranks = [packed.records[:, lora.RANKS] for packed in self._packed]
        self._ranks: list[int] = np.max(ranks, axis=0).tolist() if ranks else []
        records, tables = self._records(batch.adapters, height), batch.block_tables.astype(np.int64)
        # The block tables come last, since only their size can change while the number of rows stays.
        self._token_ids, self._rotations, self._adapters, *arrays = self._copy_in(
            batch.token_ids, rotations, records, batch.positions, batch.table_starts, tables
        )
        if drawn_before is not None:
            drawn = (drawn_before.ctypes.data, drawn_before.strides[0])
            self._program.add(program.CARRY, 1, self._token_ids, height, *drawn)
        self._arrays = (height, *arrays)
        self._heads = {spec: self._head_sizes(spec, height) for spec in space.architecture.attentions}

    def layers(self, weights: Weights) -> Rows:
        """Queue the decoder's layers. If this base's last pass had as many rows, its jobs are used again."""
        space, key = self._space, (*self._arrays, self._pool.addresses[0], *self._ranks)
        opening, self._program = self._program.jobs(), program.Program()
        recording = space.recordings.get(id(weights))
        if recording is None or recording.key != key:
            hidden = decoder.run_layers(self, weights)
            recording = _Recording(key, self._program.jobs(), hidden, list(self._in_use))
            space.recordings[id(weights)] = recording
        self._in_use.append(recording)
        self._program = program.Program(opening, recording.jobs)
        return recording.hidden

    def embed(self, table: Packed) -> Rows:
        out = self._output("hidden", len(self._batch.token_ids), table.spec.inputs)
        self._program.add(program.EMBED, out.height, out.address, out.stride, self._token_ids, *table.layout, out.width)
        return out

    def norm(self, rows: Rows, weight: Tensor) -> Rows:
        address, stride, height, width = rows
        out = self._operand("norm", height, width)
        span = -(-height // self._space.team.size)
        arrays = (height, span, out.address, out.stride, address, stride, weight.data_ptr())
        self._program.add(program.NORM, -(-height // span), *arrays, width, self._epsilon, self._space.per_word)
        return out

    def linear(self, rows: Rows, matrix: Packed) -> Rows:
        return self._matmul(self._output(matrix.spec.writes, rows.height, matrix.outputs), rows, matrix, dense.REPLACE)

    def add_linear(self, residual: Rows, rows: Rows, matrix: Packed) -> Rows:
        return self._matmul(residual, rows, matrix, dense.ADD)

    def gated_linear(self, rows: Rows, matrix: Packed) -> Rows:
        return self._matmul(self._operand(matrix.spec.writes, rows.height, matrix.outputs), rows, matrix, dense.GATE)

    def attend(self, qkv: Rows, layer: int, weights: Layer) -> Rows:
        query_norm, key_norm = weights.get("query_norm"), weights.get("key_norm")
        spec = self._space.architecture.layers[layer].attention
        out, heads = self._operand("attended", qkv.height, spec.num_heads * spec.head_dim), self._heads[spec]
        tasks = spec.num_kv_heads * -(-qkv.height // heads[-1])
        shared = (qkv.address, qkv.stride, *self._arrays, self._pool.addresses[layer], *heads)
        norms, rotations = (_address(query_norm), _address(key_norm)), self._rotations if spec.rotates else 0
        self._program.add(program.ROTATE_AND_STORE, tasks, *shared, rotations, *norms, self._epsilon)
        self._program.add(program.ATTEND, tasks, *shared, out.address, out.stride)
        return out

    def pick(self, rows: Rows, draws: Draws) -> Rows:
        wanted = draws.logit_rows
        out = self._output("picked", len(wanted), rows.width)
        self._program.add(program.PICK, out.height, out.address, rows.address, rows.stride, wanted.ctypes.data)
        return out

    def draw(self, rows: Rows, head: Packed, draws: Draws) -> None:
        if self._rank(head):
            records = self._records(self._batch.picked_adapters(draws), rows.height)
            self._in_use.append(records)
            self._adapters = records.ctypes.data  # Only the picked rows are multiplied from here on.
        logits = self.linear(rows, head)
        draws = draws._replace(allowed_bits=np.ascontiguousarray(draws.allowed_bits))
        self._in_use.append(draws)
        self._results.append(add_draws(self._program, draws, logits.address, logits.stride, logits.width))

    def complete(
        self, weights: Weights, hidden: Rows, draws: tuple[Draws, ...], started: list[Callable[[], None]]
    ) -> Pending:
        """Queue the head and the copies of blocks, and start. `started` has what `start` has returned so far."""
        decoder.run_head(self, weights, hidden, draws)
        pool, results, copies = self._pool, self._results, self._batch.copies
        self._space.drawn = results[0][0] if results else None
        for layers, address, words in pool.equal_layers:
            for source, target in copies:
                places = (address + 4 * words * block for block in (target, source))
                self._program.add(program.COPY, layers, *places, pool.num_blocks * words, words)
        started = [*started, self.start(weights)]

        def wait() -> StepResult:
            for finish in started:
                finish()
            pool.rest()
            return StepResult([Drawn.from_pairs(*result) for result in results])

        return wait

    def start(self, weights: Weights) -> Callable[[], None]:
        """Start the jobs that are queued, as one program. It keeps the weights alive even if the engine goes."""
        space, jobs, self._program = self._space, self._program, program.Program()
        longest = int(self._batch.positions.max()) + 1
        needed = max(dense.SCRATCH_FLOATS, sampler.scratch_floats(space.architecture.vocab_size))
        for _, _, group, head_dim, _, span in self._heads.values():
            needed = max(needed, attention.scratch_floats(longest, span * group, head_dim))
        needed += -needed % LINE
        scratch = space.working("scratch", space.team.size * needed)
        return space.team.start(jobs, scratch.data_ptr(), 4 * needed, (self, weights, scratch))

    def _copy_in(self, *arrays: np.ndarray) -> list[int]:
        """Queue a copy of arrays into working memory, whose address stays the same from step to step.

        Returns their addresses there.
        """
        *offsets, size = accumulate((array.nbytes for array in arrays), initial=0)
        joined = np.frombuffer(b"".join(array.tobytes() for array in arrays), np.uint8)
        tensor = self._space.working("batch", size // 4)
        self._in_use += (joined, tensor)
        self._program.add(program.COPY, 1, tensor.data_ptr(), joined.ctypes.data, 0, size // 4)
        return [tensor.data_ptr() + offset for offset in offsets]

    def _records(self, adapted: tuple[AdaptedRows, ...], height: int) -> np.ndarray:
        """For each row, the address of its adapter's records, or 0."""
        addresses = np.zeros(height, np.int64)
        for adapter, start, end in adapted:
            addresses[start:end] = self._packed[adapter].records.ctypes.data
        return addresses

    def _head_sizes(self, spec: Attention, height: int) -> tuple[int, ...]:
        """The sizes that both attention kernels take. The last is the number of rows in a task."""
        space, kv_heads, group = self._space, spec.num_kv_heads, spec.group
        span = attention.rows_per_task(height, kv_heads, group, space.team.size)
        return space.block_size, kv_heads, group, spec.head_dim, space.per_word, span

    def _rank(self, matrix: Packed) -> int:
        """The length of the longest `A @ x` that any row has for this matrix. It is 0 if no adapter changes it."""
        return self._ranks[matrix.spec.lora_target] if self._ranks else 0

    def _matmul(self, out: Rows, rows: Rows, matrix: Packed, action: int) -> Rows:
        update = self._shrink(rows, rank, matrix.spec.lora_target) if (rank := self._rank(matrix)) else ()
        tasks, *division = dense.plan_tasks(rows.height, matrix.turns, matrix.num_panels, self._space.team.size)
        arrays = (out.address, out.stride, rows.address, rows.stride, rows.height)
        weights = (*matrix.layout, matrix.num_panels, _address(matrix.bias))
        self._program.add(program.MATMUL, tasks, *arrays, *division, *weights, action, *update)
        return out

    def _shrink(self, rows: Rows, rank: int, lora_target: int) -> tuple[int, ...]:
        """Queue each row's `A @ x`. Returns what `dense.matmul` needs in order to add the rest of the update."""
        per_word, records = self._space.per_word, (self._adapters, lora_target)
        out = self._output("shrunk", rows.height, -(-rank // per_word))
        tasks, vectors = lora.shrink_tasks(rows.height, rank)
        arrays = (out.address, out.stride, rows.address, rows.stride, rows.height)
        self._program.add(program.SHRINK, tasks, *arrays, vectors, *records, per_word)
        return out.address, out.stride, *records

    def _operand(self, role: str, height: int, width: int) -> Rows:
        """Rows that only matmuls read. They are in the compute dtype, and their width counts words.

        A matmul also reads the padding after each row. Each width has its own memory, so that the padding stays zero.
        """
        return self._output((role, width), height, -(-width // self._space.per_word))

    def _output(self, role: Hashable, height: int, width: int) -> Rows:
        """The working rows for a role."""
        rows = self._rows.get((role, height, width))
        if rows is None:
            # A row has room for a whole last panel. The stride is then padded by a twelfth, and to an odd number of
            # cache lines, to avoid cache-set conflicts between rows.
            lines = -(-(width + -width % PANEL) // LINE)
            stride = ((lines + lines // 12) | 1) * LINE
            tensor = self._space.working(role, height * stride)
            self._in_use.append(tensor)
            rows = self._rows[role, height, width] = Rows(tensor.data_ptr(), stride, height, width)
        return rows


def _address(vector: Tensor | None) -> int:
    return 0 if vector is None else int(vector.data_ptr())


def add_draws(
    jobs: program.Program, draws: Draws, logits: int, stride: int, vocab_size: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Queue the draws. Once the program has run, the returned arrays are what `Drawn.from_pairs` takes."""
    pairs = Drawn.blank_pairs(len(draws.table), draws.num_top_logprobs)
    addresses = (array.ctypes.data for array in (draws.table, draws.penalised_ids, draws.penalty_amounts, pairs))
    bits = np.zeros((draws.num_masks, mask_words(vocab_size)), np.uint32) if draws.num_masks else None
    masks = 0 if bits is None else bits.ctypes.data, draws.allowed_bits.ctypes.data
    jobs.add(program.SAMPLE, len(pairs), *addresses, pairs.strides[0], logits, stride, vocab_size, *masks)
    return pairs, bits
