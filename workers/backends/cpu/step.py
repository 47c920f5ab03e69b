"""One step of the cpu back end: its batch in working memory, the layers' jobs, the draws, and its start."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from workers.backends.cpu import attention, program
from workers.backends.cpu.layer_jobs import Inputs, LayerJobs
from workers.backends.cpu.lora_packing import PackedAdapter
from workers.backends.cpu.packing import Packed
from workers.backends.cpu.target import LINE
from workers.backends.cpu.workspace import Recording, Rows, Workspace
from workers.backends.geometry import FULL, RECURRENT, WINDOWED
from workers.model import decoder
from workers.model.adapters import Adapter
from workers.model.batch import AdaptedRows, Batch
from workers.model.draws import Drawn, Draws, mask_words
from workers.model.interface import Pending, StepResult
from workers.model.weights import Weights


class CpuStep(LayerJobs):
    def __init__(self, space: Workspace, batch: Batch, adapters: Sequence[Adapter]) -> None:
        self._batch, self._pools = batch, space.pools
        self._packed: list[PackedAdapter] = [adapter.staged for adapter in adapters]
        self._results: list[tuple[np.ndarray, np.ndarray | None]] = []
        self._copies = {FULL: batch.copies, WINDOWED: batch.window_copies, RECURRENT: ()}
        ranks = np.max([packed.ranks for packed in self._packed], axis=0).tolist() if adapters else []
        super().__init__(space, ranks)
        self.inputs = self._copy_batch()
        if (drawn := space.drawn) is not None:
            self.in_use.append(drawn)
            rows = (self.inputs.token_ids, self.inputs.height)
            self.program.add(program.CARRY, 1, *rows, drawn.ctypes.data, drawn.strides[0])
        named = (batch.block_tables, batch.window_tables, np.append(batch.state_sources, batch.state_targets))
        for kind, pool in self._pools.items():
            pool.use(max([int(named[kind].max()), *(target for _, target in self._copies[kind])]))

    def layers(self, weights: Weights) -> Rows:
        """Queue the decoder's layers. If a recent pass over this base had as many rows, its jobs are used again."""
        space, key = self._space, (id(weights), *self.inputs, *self._ranks)
        opening, self.program = self.program.jobs(), program.Program()
        if (recording := space.recordings.get(key)) is None:
            hidden = decoder.run_layers(self, weights)
            recording = space.recordings[key] = Recording(self.program.jobs(), hidden, list(self.in_use))
        self.in_use.append(recording)
        self.program = program.Program(opening, recording.jobs)
        return recording.hidden

    def pick(self, rows: Rows, draws: Draws) -> Rows:
        wanted = draws.logit_rows
        out = self.output("picked", len(wanted), rows.width)
        self.program.add(program.PICK, out.height, out.address, rows.address, rows.stride, wanted.ctypes.data)
        return out

    def draw(self, rows: Rows, head: Packed, draws: Draws) -> None:
        if self.rank(head):
            records = self._records(self._batch.picked_adapters(draws), rows.height)
            self.in_use.append(records)
            # Only the picked rows are multiplied from here on.
            self.inputs = self.inputs._replace(adapters=records.ctypes.data)
        logits = self.linear(rows, head)
        if share := self._space.share:
            whole = self.output("whole_logits", rows.height, share.vocab_size)
            logits = self.gathered(logits, share.vocab_bounds, whole)
        draws = draws._replace(allowed_bits=np.ascontiguousarray(draws.allowed_bits))
        self.in_use.append(draws)
        self._results.append(add_draws(self.program, draws, logits.address, logits.stride, logits.width))

    def complete(
        self, weights: Weights, hidden: Rows, draws: tuple[Draws, ...], started: list[Callable[[], None]]
    ) -> Pending:
        """Queue the head and the copies of blocks, and start. `started` has what `start` has returned so far."""
        decoder.run_head(self, weights, hidden, draws)
        pools, results, routing = self._pools, self._results, self._copy_routing_out()
        self._space.drawn = results[0][0] if results else None
        for kind, pool in pools.items():
            for source, target in self._copies[kind]:
                for layers, address, words in pool.equal_layers:
                    places = (address + 4 * words * block for block in (target, source))
                    self.program.add(program.COPY, layers, *places, pool.num_blocks * words, words)
        started = [*started, self.start(weights)]

        def wait() -> StepResult:
            for finish in started:
                finish()
            for pool in pools.values():
                pool.rest()
            if routing is not None:
                routing[:, self._space.dense_layers] = -1
            return StepResult([Drawn.from_pairs(*result) for result in results], routing)

        return wait

    def start(self, weights: Weights) -> Callable[[], None]:
        """Start the jobs that are queued, as one program. It keeps the weights alive even if the engine goes."""
        space, jobs, self.program = self._space, self.program, program.Program()
        longest, needed = int(self._batch.positions.max()) + 1, space.least_scratch
        for spec in space.architecture.attentions:
            queries = self.attention_span(spec) * spec.group
            needed = max(needed, attention.scratch_floats(longest, queries, spec.head_dim))
        needed += -needed % LINE
        scratch = space.working("scratch", space.team.size * needed)
        return space.team.start(jobs, scratch.data_ptr(), 4 * needed, (self, weights, scratch))

    def _copy_batch(self) -> Inputs:
        batch, model, height = self._batch, self._space.architecture, len(self._batch.positions)
        rotations, records = self._space.rotary.rotations(batch.positions), self._records(batch.adapters, height)
        # The block tables come last, since only their size can change while the number of rows stays.
        arrays = (batch.token_ids, rotations, records, batch.positions, batch.table_starts)
        inputs = Inputs(height, *self._copy_in("batch", *arrays, batch.block_tables.astype(np.int64)))
        if WINDOWED in self._pools:
            inputs = inputs._replace(window_tables=self._copy_in("window", batch.window_tables.astype(np.int64))[0])
        if RECURRENT in self._pools:
            targets, sources, bounds = self._copy_in("states", batch.state_targets, batch.state_sources, batch.bounds)
            sequences = len(batch.state_sources)
            inputs = inputs._replace(sequences=sequences, bounds=bounds, state_sources=sources, state_targets=targets)
        if model.router:
            inputs = inputs._replace(routing=self._array("routing", height * len(model.layers) * model.router.top_k))
        return inputs

    def _copy_in(self, role: str, *arrays: np.ndarray) -> list[int]:
        """Queue a copy of arrays into working memory, whose address stays the same from step to step.

        Returns their addresses there.
        """
        *offsets, size = accumulate((array.nbytes for array in arrays), initial=0)
        joined = np.frombuffer(b"".join(array.tobytes() for array in arrays), np.uint8)
        address = self._array(role, size // 4)
        self.in_use.append(joined)
        self.program.add(program.COPY, 1, address, joined.ctypes.data, 0, size // 4)
        return [address + offset for offset in offsets]

    def _copy_routing_out(self) -> np.ndarray | None:
        """The next step may overwrite the working memory before this one is waited for."""
        model = self._space.architecture
        if not (self._batch.returns_routing and model.router):
            return None
        shape = (self.inputs.height, len(model.layers), model.router.top_k)
        self.in_use.append(words := np.empty(-(-math.prod(shape) // 2), np.int32))
        self.program.add(program.COPY, 1, words.ctypes.data, self.inputs.routing, 0, len(words))
        return np.ndarray(shape, np.int16, words)

    def _records(self, adapted: tuple[AdaptedRows, ...], height: int) -> np.ndarray:
        """For each row, the address of its adapter's records, or 0."""
        addresses = np.zeros(height, np.int64)
        for adapter, start, end in adapted:
            addresses[start:end] = self._packed[adapter].records.ctypes.data
        return addresses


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
