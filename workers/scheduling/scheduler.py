"""Continuous batching: each step spends one token budget on tokens that have no KV yet."""

from collections import OrderedDict
from collections.abc import Iterable

from workers.scheduling.blocks import BlockPool
from workers.scheduling.plan import Draw, Plan, Work, new_tuple
from workers.scheduling.sequence import Sequence
from workers.scheduling.stats import EngineStats


class Scheduler:
    """A sequence is in exactly one of `waiting` and `running`, and holds blocks only while it runs.

    Both are ordered oldest first. Only the youngest is ever preempted, so the oldest always makes progress, provided
    that no sequence outgrows the whole pool. A sequence that starts again for new weights counts as younger than those
    that run on, and older than those that wait.
    """

    def __init__(
        self, *, num_blocks: int, block_size: int, max_num_seqs: int, token_budget: int, first_block: int = 0
    ) -> None:
        self.pool = BlockPool(num_blocks, first_block)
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

    def plan(self, after: Plan | None = None) -> Plan:
        """Choose a step. Its plan must be committed or abandoned before the KV is invalidated.

        `after` is a plan that is running and not yet committed. The new plan assumes that no sequence ends in it.
        """
        if after:
            self._mark_computed(after)
        work: list[Work] = []
        draws: list[Draw] = []
        copies: list[tuple[int, int]] = []
        budget, block_size = self._token_budget, self._block_size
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
            if not budget or not sequence.block_table:  # An older sequence has preempted this one and all after it.
                break
            position = sequence.computed
            if position < len(sequence.tokens) - 1:
                budget -= schedule(sequence)
                continue
            # The sequence is decoding: it computes its last token, or the one that it is still drawing in `after`.
            if position == len(sequence.block_table) * block_size and not self._grow(sequence):
                break
            draws.append(new_tuple(Draw, (sequence, len(work))))
            work.append(new_tuple(Work, (sequence, position, position + 1)))
            if (position + 1) % block_size < 2:  # The token ends a block, or the one before it did.
                self._publish(sequence, position, position + 1)
            budget -= 1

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
        self._mark_computed(plan)
        for (sequence, _), token in zip(plan.draws, tokens, strict=True):
            sequence.tokens.append(token)
            sequence.scoring = False
        self._generated_tokens += len(plan.draws)

    def abandon(self, plan: Plan) -> None:
        """Record that the plan ran, but that its tokens were thrown away. A later plan draws them again."""
        for sequence, _ in plan.draws:
            # A sequence that was forked has nothing left to compute, and a draw needs its last token's logits.
            sequence.computed = min(sequence.computed, len(sequence.tokens) - 1)

    def invalidate(self, lane: str = "", *, keep_kv: bool) -> None:
        """A lane's KV no longer matches its weights. Its running sequences go on over that KV, or start again."""
        self.pool.unpublish(lane)
        for sequence in reversed([sequence for sequence in self.running if sequence.lane == lane]):
            if keep_kv and not sequence.scoring:
                sequence.stale = True
            else:
                self._requeue(sequence)

    def restart(self, sequence: Sequence, salt: bytes) -> None:
        """Compute a sequence again under another salt. Its KV is suspect, and so is what its lane has cached."""
        self.pool.unpublish(sequence.lane)
        if sequence in self.running:
            self._requeue(sequence)
        sequence.change_salt(salt)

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

    def _mark_computed(self, plan: Plan) -> None:
        for sequence, _, end in plan.work:
            if sequence.block_table:  # It has not been removed or preempted since the plan was made.
                sequence.computed = end

    def _grow(self, sequence: Sequence) -> bool:
        """Give a sequence one more block. Returns False if that preempted the sequence itself."""
        while not self.pool.free:
            youngest = next(reversed(self.running))
            self._requeue(youngest)
            self._preemptions += 1
            self._starved = True
            if youngest is sequence:
                return False
        sequence.block_table.append(self.pool.allocate())
        return True

    def _admit_over_cached_prefix(self, sequence: Sequence) -> bool:
        hits: list[int] = []
        # The last token is always computed, because the draw needs its logits.
        for index in range(
            (sequence.scored_from if sequence.scoring else len(sequence.tokens) - 1) // self._block_size
        ):
            block = self.pool.find(sequence.lane, sequence.digest(index, self._block_size))
            if block is None:
                break
            hits.append(block)
        return self._admit(sequence, hits, computed=len(hits) * self._block_size)

    def _fork(self, sibling: Sequence, sequence: Sequence, copies: list[tuple[int, int]]) -> bool:
        """Share a sibling's full blocks and copy its last one, so that a group computes its prompt exactly once."""
        full, rest = divmod(len(sequence.tokens), self._block_size)
        admitted = self._admit(sequence, sibling.blocks[:full], computed=len(sequence.tokens))
        if admitted and rest:
            copies.append((sibling.block_table[full], sequence.block_table[full]))
        return admitted

    def _admit(self, sequence: Sequence, shared: list[int], computed: int) -> bool:
        """Blocks for all of its tokens are taken at once, so that a long prefill never preempts anyone."""
        fresh = -(-len(sequence.tokens) // self._block_size) - len(shared)
        if fresh + sum(not self.pool.holders(block) for block in shared) > self.pool.free:
            self._starved = True
            return False
        for block in shared:
            self.pool.share(block)
        sequence.block_table.extend(shared + [self.pool.allocate() for _ in range(fresh)])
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
        """Blocks are published when planned, so that sequences admitted later in the same step share them.

        A block whose last token is still being drawn has no digest yet. The sequence's next work publishes it.
        """
        if not sequence.stale:
            size = self._block_size
            for index in range(max(start - 1, 0) // size, min(end, len(sequence.tokens)) // size):
                self.pool.publish(sequence.block_table[index], sequence.lane, sequence.digest(index, size))

    def _requeue(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _vacate(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.pool.release(sequence.block_table)
        del sequence.block_table[:]
        sequence.computed, sequence.stale = 0, False


def _can_fork(work: Work, sequence: Sequence) -> bool:
    sibling = work.sequence
    return (
        work.end == len(sibling.tokens)
        and not sibling.stale
        and not sequence.scoring
        and sibling.lane == sequence.lane
        and sibling.salt == sequence.salt
        and sibling.tokens == sequence.tokens
    )
