"""Continuous batching: each step spends one token budget on tokens that have no KV yet."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Iterable
from itertools import filterfalse, takewhile
from operator import itemgetter

from workers.scheduling.blocks import BlockPool
from workers.scheduling.cache import KvCache
from workers.scheduling.mixed_cache import MixedCache
from workers.scheduling.plan import NO_DRAFTS, Copy, Drafts, Draw, Plan, Work
from workers.scheduling.sequence import Sequence
from workers.scheduling.states import States
from workers.scheduling.stats import EngineStats
from workers.scheduling.windows import Windows

OnToken = Callable[[Sequence, int], bool]
"""A commit calls this for each token that a sequence gains. It returns whether the step may give it another."""


class Scheduler:
    """A sequence is in exactly one of `waiting` and `running`, and holds blocks only while it runs.

    Both are ordered oldest first. Only the youngest is ever preempted, so the oldest always makes progress, provided
    that no sequence outgrows the whole pool. A sequence that starts again, for new weights or after a roll-back,
    counts as younger than those that run on, and older than those that wait.
    """

    def __init__(
        self,
        *,
        num_blocks: int,
        block_size: int,
        max_num_seqs: int,
        token_budget: int,
        first_block: int = 0,
        window: int | None = None,
        num_window_blocks: int = 0,
        num_states: int = 0,
        has_full_attention: bool = True,
    ) -> None:
        pool = BlockPool(num_blocks, first_block)
        windows = Windows(num_window_blocks, window, block_size) if window else None
        states = States(num_states, block_size) if num_states else None
        self.cache = MixedCache(pool, block_size, windows, states) if windows or states else KvCache(pool, block_size)
        self._reported_pool = windows.pool if windows and not has_full_attention else pool
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self._max_num_seqs = max_num_seqs
        self._token_budget = token_budget
        self._starved = False
        self._peak_running = self._preemptions = 0
        self._prompt_tokens = self._prefix_hit_tokens = self._generated_tokens = 0
        self._draft_tokens = self._accepted_tokens = 0

    @property
    def most_rows_next(self) -> int:
        """The next plan has no more rows than this, or else than the last plan, which an unfinished prefill fills."""
        return self._token_budget if self.waiting else len(self.running)

    @property
    def has_room_to_overlap(self) -> bool:
        return self.cache.has_room_to_overlap(len(self.running))

    def add(self, sequence: Sequence) -> None:
        """It waits in front of less urgent sequences, except those that several batches have overtaken already."""

        def gives_way(other: Sequence) -> bool:
            return other.priority > sequence.priority and other.overtaken < 4 * self._max_num_seqs

        behind = list(takewhile(gives_way, reversed(self.waiting)))
        self.waiting[sequence] = None
        for other in reversed(behind):
            other.overtaken += 1
            self.waiting.move_to_end(other)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._vacate(sequence)
        else:
            del self.waiting[sequence]

    def plan(
        self,
        drafts: Drafts = NO_DRAFTS,
        held: Container[Sequence] = (),
        *,
        overlaps: bool = False,
        redrawable: Container[Sequence] = (),
    ) -> Plan:
        """Choose a step. Its plan must be committed or rolled back before the KV is invalidated.

        The plan before may still be running, unless it has drafts. This one then assumes that no sequence ends in it.
        No draft may reach past the longest sequence that the model allows. The sequences in `held` keep their
        slots and blocks, but do not decode.

        A plan that `overlaps` the one before may be rolled back, and the sequences in `redrawable` may have to draw
        again. The cache keeps what makes that cheap. Without it, a sequence starts again from the prefix cache.
        """
        work: list[Work] = []
        draws: list[Draw] = []
        copies: list[Copy] = []
        window_copies: list[Copy] = []
        budget, advance = self._token_budget, self.cache.advance
        self._starved = False
        self.cache.begin_plan(held, overlaps, redrawable)

        def prefill(sequence: Sequence) -> int:
            start = sequence.computed
            end = self.cache.chunk_end(sequence, min(len(sequence.tokens), start + budget))
            if not (advance(sequence, end) or self._preempt_for(sequence, end)):
                return 0
            if end == len(sequence.tokens):
                draws.append((sequence, len(work), end))
            work.append((sequence, start, end))
            return end - start

        for sequence in list(self.running):
            if not budget or not sequence.block_table:  # An older sequence has preempted this one and all after it.
                break
            start = sequence.computed
            if start < len(sequence.tokens) - 1:
                budget -= prefill(sequence)
                continue
            if held and sequence in held:
                continue
            # The sequence is decoding: it computes its last token, or the one that the plan before is still drawing.
            end = start + 1
            if not (advance(sequence, end) or self._preempt_for(sequence, end)):
                break
            draws.append((sequence, len(work), end))
            work.append((sequence, start, end))
            budget -= 1

        while self.waiting and len(self.running) < self._max_num_seqs and not self._starved:
            sequence = next(iter(self.waiting))
            forks = bool(work) and _can_fork(work[-1], sequence)
            if not (forks or budget):
                break
            if forks:  # A group thus computes its prompt exactly once.
                self._starved = not self.cache.fork(work[-1][0], sequence, copies, window_copies)
            else:
                # The last token is always computed, because the draw needs its logits.
                limit = sequence.scored_from if sequence.scoring else len(sequence.tokens) - 1
                if (shared := self.cache.match(sequence, limit)) is None:
                    break
                self._starved = not self.cache.allocate(sequence, shared)
            if self._starved:
                break
            self._admit(sequence)
            if forks:
                draws.append((sequence, len(work) - 1, len(sequence.tokens)))
            else:
                budget -= prefill(sequence)
        taken = self._add_drafts(work, draws, drafts, budget) if drafts else NO_DRAFTS
        return Plan(tuple(work), tuple(draws), tuple(copies), taken, tuple(window_copies))

    def commit(
        self, plan: Plan, tokens: Iterable[int], on_token: OnToken = lambda *_: True, void: Iterable[Sequence] = ()
    ) -> list[int]:
        """Record that the plan ran, and return the indexes of the draws that were accepted.

        `tokens` has an entry for each draw. A sequence accepts its draws in order, up to the first that differs from
        its draft or for which `on_token` returns False. `on_token` may remove the sequence. A sequence accepts nothing
        if it has been removed, or if it is in `void`; the caller must then restart, redraw or remove it.
        """
        rejected, closed = set(), set(void)
        guesses = {sequence: iter(draft) for sequence, draft in plan.drafts.items()}
        for index, (sequence, token) in enumerate(zip(plan.drawing, tokens, strict=True)):
            # Planning the next step may have preempted the sequence, which keeps its token all the same.
            if (closed and sequence in closed) or not (sequence.block_table or sequence in self.waiting):
                rejected.add(index)
                continue
            sequence.tokens.append(token)
            sequence.scoring = False
            if not (guesses and sequence in guesses):
                on_token(sequence, token)
            elif token != next(guesses[sequence], None):
                # This comes first, or a sequence that ends here would offer its wrong draft's KV to the prefix cache.
                self.redraw([sequence])
                on_token(sequence, token)
                closed.add(sequence)
            elif on_token(sequence, token):
                self._accepted_tokens += 1
            else:
                self.redraw([sequence])
                closed.add(sequence)
        self._draft_tokens += sum(map(len, plan.drafts.values()))
        self._generated_tokens += len(plan.draws) - len(rejected)
        return list(filterfalse(rejected.__contains__, range(len(plan.draws))))

    def roll_back(self, plan: Plan) -> None:
        """Undo the last plan, which has run but is not committed. A later plan draws its tokens again."""
        # A sequence that was forked had no work of its own, and its draw needs the logits of its last token.
        lengths = {sequence: len(sequence.tokens) - 1 for sequence in plan.drawing}
        self._return_to(lengths | {one: min(start, len(one.tokens) - 1) for one, start, _ in plan.work})

    def redraw(self, sequences: Iterable[Sequence]) -> None:
        """Have a later plan compute each sequence's last token again. No plan that is under way may have them."""
        self._return_to({sequence: len(sequence.tokens) - 1 for sequence in sequences})

    def invalidate(self, lane: str, *, keep_kv: bool) -> None:
        """A lane's KV no longer matches its weights. Its running sequences go on over that KV, or start again."""
        self.cache.unpublish(lane)
        for sequence in reversed([sequence for sequence in self.running if sequence.lane == lane]):
            sequence.stale = True  # It may not publish what it has, even as it is freed.
            if sequence.scoring or not keep_kv:
                self._requeue(sequence)

    def restart(self, sequence: Sequence, salt: bytes) -> None:
        """Compute a sequence again under another salt. Its KV is suspect, and so is what its lane has cached."""
        if sequence in self.running:
            self._requeue(sequence)
        self.cache.unpublish(sequence.lane)
        sequence.change_salt(salt)

    def stats(self) -> EngineStats:
        return EngineStats(
            running=len(self.running),
            waiting=len(self.waiting),
            peak_running=self._peak_running,
            preemptions=self._preemptions,
            kv_blocks_used=self._reported_pool.total - self._reported_pool.free,
            kv_blocks_total=self._reported_pool.total,
            prompt_tokens=self._prompt_tokens,
            prefix_hit_tokens=self._prefix_hit_tokens,
            generated_tokens=self._generated_tokens,
            draft_tokens=self._draft_tokens,
            accepted_tokens=self._accepted_tokens,
            starved=self._starved and bool(self.waiting),
        )

    def _return_to(self, lengths: dict[Sequence, int]) -> None:
        """Roll each sequence back to its length. One that the cache cannot roll back starts again."""
        if lost := {sequence for sequence, length in lengths.items() if not self.cache.roll_back(sequence, length)}:
            for sequence in reversed([sequence for sequence in self.running if sequence in lost]):
                self._requeue(sequence)

    def _preempt_for(self, sequence: Sequence, end: int) -> bool:
        """Preempt until the sequence can advance to `end`. Return False if that has preempted the sequence itself."""
        self._starved = True
        while True:
            youngest = next(reversed(self.running))
            self._requeue(youngest)
            self._preemptions += 1
            if youngest is sequence or self.cache.advance(sequence, end):
                return youngest is not sequence

    def _admit(self, sequence: Sequence) -> None:
        del self.waiting[sequence]
        self.running[sequence] = None
        self._peak_running = max(self._peak_running, len(self.running))
        if not sequence.admitted_before:
            sequence.admitted_before = True
            self._prompt_tokens += sequence.prompt_length
            self._prefix_hit_tokens += min(sequence.computed, sequence.prompt_length)

    def _add_drafts(self, work: list[Work], draws: list[Draw], drafts: Drafts, budget: int) -> Drafts:
        """Extend the work and the draws, and return the drafts that fit.

        Drafts take only the tokens, draws and blocks that the step has left over, so they never hold a sequence back.
        """
        taken, spare = {}, self.cache.room_for_drafts(min(budget, self._max_num_seqs - len(draws)))
        draws_from = Counter(place for _, place, _ in draws)
        for place, (sequence, start, end) in enumerate(work):
            draft = drafts.get(sequence, [])[:spare]
            # A draft must follow a known token, and no fork may inherit it.
            may_draft = draft and end == len(sequence.tokens) and draws_from[place] == 1
            if may_draft and self.cache.advance(sequence, end + len(draft)):
                work[place], taken[sequence] = (sequence, start, end + len(draft)), draft
                draws += [(sequence, place, end + 1 + offset) for offset in range(len(draft))]
                spare -= len(draft)
        draws.sort(key=itemgetter(1))
        return taken

    def _requeue(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _vacate(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.cache.free(sequence)


def _can_fork(work: Work, sequence: Sequence) -> bool:
    sibling, _, end = work
    return (
        end == len(sibling.tokens)
        and not sibling.stale
        and not sequence.scoring
        and sibling.lane == sequence.lane
        and sibling.salt == sequence.salt
        and sibling.tokens == sequence.tokens
    )
