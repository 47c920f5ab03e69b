"""Continuous batching: each step spends one token budget on tokens that have no KV yet."""

from collections import OrderedDict
from collections.abc import Iterable

from workers.scheduling.blocks import BlockPool
from workers.scheduling.plan import Draw, Plan, Work
from workers.scheduling.sequence import Sequence
from workers.scheduling.stats import EngineStats


class Scheduler:
    """A sequence is in exactly one of `waiting` and `running`, and holds blocks only while it runs.

    Both are ordered oldest first. Only the youngest is ever preempted, so the oldest always makes progress, provided
    that no sequence outgrows the whole pool.
    """

    def __init__(self, *, num_blocks: int, block_size: int, max_num_seqs: int, token_budget: int) -> None:
        self.pool = BlockPool(num_blocks)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self._block_size = block_size
        self._max_num_seqs = max_num_seqs
        self._token_budget = token_budget
        self._starved = False
        self._peak_running = self._preemptions = 0
        self._prompt_tokens = self._prefix_hit_tokens = self._generated_tokens = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._vacate(sequence)
        else:
            del self.waiting[sequence]

    def plan(self) -> Plan:
        """Choose a step. The plan must be run and committed before anything else is asked of the scheduler."""
        work: list[Work] = []
        draws: list[Draw] = []
        copies: list[tuple[int, int]] = []
        budget = self._token_budget
        self._starved = False

        def schedule(sequence: Sequence) -> int:
            start = sequence.computed
            end = min(len(sequence.tokens), start + budget)
            if end == len(sequence.tokens):
                draws.append(Draw(sequence, len(work)))
            work.append(Work(sequence, start, end))
            self._publish(sequence, start, end)
            return end - start

        for sequence in list(self.running):
            if not budget or sequence not in self.running or not self._grow(sequence):
                break
            budget -= schedule(sequence)

        while self.waiting and len(self.running) < self._max_num_seqs and not self._starved:
            sequence = next(iter(self.waiting))
            if work and _can_fork(work[-1], sequence):
                if self._fork(work[-1].sequence, sequence, copies):
                    draws.append(Draw(sequence, len(work) - 1))
            elif not budget:
                break
            elif self._admit_over_cached_prefix(sequence):
                budget -= schedule(sequence)
        return Plan(tuple(work), tuple(draws), tuple(copies))

    def commit(self, plan: Plan, tokens: Iterable[int]) -> None:
        """Record that the plan ran. `tokens` has one entry for each of its draws."""
        for sequence, _, end in plan.work:
            sequence.computed = end
        for (sequence, _), token in zip(plan.draws, tokens, strict=True):
            sequence.tokens.append(token)
            sequence.scoring = False
        self._generated_tokens += len(plan.draws)

    def invalidate(self, *, keep_kv: bool) -> None:
        """The KV computed so far no longer matches the weights. Running sequences go on over it, or start again."""
        self.pool.unpublish_all()
        for sequence in reversed(list(self.running)):
            if keep_kv and not sequence.scoring:
                sequence.stale = True
            else:
                self._requeue(sequence)

    def stats(self) -> EngineStats:
        return EngineStats(
            running=len(self.running),
            waiting=len(self.waiting),
            peak_running=self._peak_running,
            preemptions=self._preemptions,
            kv_blocks_used=self.pool.used,
            kv_blocks_total=self.pool.total,
            prompt_tokens=self._prompt_tokens,
            prefix_hit_tokens=self._prefix_hit_tokens,
            generated_tokens=self._generated_tokens,
            starved=self._starved and bool(self.waiting),
        )

    def _grow(self, sequence: Sequence) -> bool:
        """Make room for the token drawn last. False if that preempted the sequence itself."""
        if len(sequence.blocks) * self._block_size >= len(sequence.tokens):
            return True
        while not self.pool.free:
            youngest = next(reversed(self.running))
            self._requeue(youngest)
            self._preemptions += 1
            self._starved = True
            if youngest is sequence:
                return False
        sequence.blocks.append(self.pool.allocate())
        return True

    def _admit_over_cached_prefix(self, sequence: Sequence) -> bool:
        hits: list[int] = []
        # The last token is always computed, because the draw needs its logits.
        for index in range(0 if sequence.scoring else (len(sequence.tokens) - 1) // self._block_size):
            block = self.pool.find(sequence.digest(index, self._block_size))
            if block is None:
                break
            hits.append(block)
        return self._admit(sequence, hits, computed=len(hits) * self._block_size)

    def _fork(self, twin: Sequence, sequence: Sequence, copies: list[tuple[int, int]]) -> bool:
        """Share the twin's full blocks and copy its last one, so that a group computes its prompt exactly once."""
        full, rest = divmod(len(sequence.tokens), self._block_size)
        admitted = self._admit(sequence, twin.blocks[:full], computed=len(sequence.tokens))
        if admitted and rest:
            copies.append((twin.blocks[full], sequence.blocks[full]))
        return admitted

    def _admit(self, sequence: Sequence, shared: list[int], computed: int) -> bool:
        """Blocks for all of its tokens are taken at once, so that a long prefill never preempts anyone."""
        fresh = -(-len(sequence.tokens) // self._block_size) - len(shared)
        if fresh + sum(not self.pool.holders(block) for block in shared) > self.pool.free:
            self._starved = True
            return False
        for block in shared:
            self.pool.share(block)
        sequence.blocks = shared + [self.pool.allocate() for _ in range(fresh)]
        sequence.computed = computed
        del self.waiting[sequence]
        self.running[sequence] = None
        self._peak_running = max(self._peak_running, len(self.running))
        if not sequence.admitted_before:
            sequence.admitted_before = True
            self._prompt_tokens += sequence.prompt_length
            self._prefix_hit_tokens += min(computed, sequence.prompt_length)
        return True

    def _publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Blocks are published when planned, so that sequences admitted later in the same step share them."""
        if not sequence.stale:
            for index in range(start // self._block_size, end // self._block_size):
                self.pool.publish(sequence.blocks[index], sequence.digest(index, self._block_size))

    def _requeue(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _vacate(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.stale = [], 0, False


def _can_fork(work: Work, sequence: Sequence) -> bool:
    twin = work.sequence
    return (
        work.end == len(twin.tokens)
        and not twin.stale
        and not sequence.scoring
        and twin.salt == sequence.salt
        and twin.tokens == sequence.tokens
    )
