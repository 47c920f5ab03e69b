"""Runs plans with token ids in place of KV, so that a wrongly shared or reused block changes the output.

A recurrent state is the list of everything that it has taken in, so a token that is computed twice shows too.
"""

import zlib
from collections import Counter
from functools import partial

from workers.model.batch import NO_STATE, Batch
from workers.scheduling.scheduler import Scheduler
from workers.scheduling.sequence import Sequence


def next_token(context, name):
    """Three values only, so that sequences often share prefixes by chance."""
    return zlib.crc32(repr((context, name)).encode()) % 3


class FakeRunner:
    def __init__(self, num_blocks=64, block_size=4, max_num_seqs=8, token_budget=64, **kinds):
        """`kinds` are the scheduler's arguments for a window and for states."""
        self.scheduler = Scheduler(
            num_blocks=num_blocks, block_size=block_size, max_num_seqs=max_num_seqs, token_budget=token_budget, **kinds
        )
        self.cache = self.scheduler.cache
        self.window, self.is_recurrent = kinds.get("window"), "num_states" in kinds
        self.block_size = block_size
        self.versions = Counter()
        """By lane."""
        self.slots, self.window_slots, self.states = {}, {}, {}
        self.redrawable = set()
        self.names = {}
        self.lengths = {}
        """The length at which each unfinished sequence ends."""
        self.stops = {}
        """The token that ends a sequence early, for some sequences."""
        self.accepted = []
        """What the last commit returned."""
        self.scored = {}
        """For each scoring sequence, the version that gave the logits of each position."""
        self.computed_tokens = 0
        self.ahead = None
        """The plan that has run before the last one was committed, and its tokens."""

    def add(self, prompt, new_tokens, salt=b"", scoring=False, lane=""):
        sequence = Sequence(list(prompt), len(prompt), lane, salt, scoring=scoring)
        self.names[sequence] = len(self.names)
        self.lengths[sequence] = len(prompt) + new_tokens
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        del self.lengths[sequence]
        self.scheduler.remove(sequence)

    def update(self, keep_kv, lane=""):
        self.roll_back()
        self.versions[lane] += 1
        self.scheduler.invalidate(lane, keep_kv=keep_kv)

    def guess(self, sequence, right, wrong=0):
        """Return a draft of this many right tokens, followed by wrong ones."""
        tokens = list(sequence.tokens)
        for index in range(right + wrong):
            tokens.append((next_token(tokens, self.names[sequence]) + (index >= right)) % 3)
        return tokens[len(sequence.tokens) :]

    def step(self, overlap=False, drafts=None, unready=(), held=()):
        """With `overlap`, the next step is planned and run before this one's tokens are committed.

        The draws of the sequences in `unready` are void, and those in `held` sit the step out, as with slow masks.
        """
        planned = partial(self.scheduler.plan, drafts or {}, redrawable=self.redrawable)
        plan, tokens = self.ahead or self._run(planned(held))
        self.ahead, void = None, [sequence for sequence in plan.drawing if sequence in unready]
        if overlap and not plan.drafts and not any(sequence.scoring for sequence in self.lengths):
            self.ahead = self._run(planned({*held, *void}, overlaps=True), plan, tokens)
        self.accepted = self.scheduler.commit(plan, tokens, self._on_token, void)
        self.scheduler.redraw(void)
        return plan

    def step_with_overflow(self):
        """The first draw is not finite, which the engine learns only once the next step has run."""
        plan, tokens = self.ahead or self._run(self.scheduler.plan())
        self.ahead = None
        if not (plan.drafts or any(sequence.scoring for sequence in self.lengths)):
            self.ahead = self._run(self.scheduler.plan(overlaps=True), plan, tokens)
        self.scheduler.commit(plan, tokens, self._on_token, void := plan.drawing[:1])
        self.roll_back()
        for sequence in self.lengths.keys() & void:
            self.scheduler.restart(sequence, sequence.salt + b"again")

    def _on_token(self, sequence, token):
        if len(sequence.tokens) == self.lengths[sequence] or token == self.stops.get(sequence):
            self.remove(sequence)
        return sequence in self.lengths

    def roll_back(self):
        if self.ahead:
            self.scheduler.roll_back(self.ahead[0])
        self.ahead = None

    def _run(self, plan, after=None, still_drawing=()):
        batch, rows = Batch.from_plan(plan, after), []
        token_ids = (token if token >= 0 else still_drawing[-1 - token] for token in batch.token_ids.tolist())
        for sequence, start, end in plan.work:
            self.computed_tokens += end - start
            version = self.versions[sequence.lane]
            if sequence.scoring:
                self.scored.setdefault(sequence, [])[start:] = [version] * (end - start)
            for position in range(start, end):
                rows.append((next(token_ids), None if sequence.stale else version, sequence.salt, sequence.lane))
                self.slots[self._slot(sequence, position)] = rows[-1]
        contexts = [self.read(sequence, end) for sequence, _, end in plan.work]
        if self.window:
            self._attend_in_windows(plan, batch, rows, contexts)
        if self.is_recurrent:
            self._recur(plan, batch, rows, contexts)
        for slots, copies in ((self.slots, plan.copies), (self.window_slots, plan.window_copies)):
            for source, target in copies:
                for offset in range(self.block_size):
                    slots[target, offset] = slots.get((source, offset))
        for sequence, _, _ in plan.draws:
            version = self.versions[sequence.lane]
            assert (
                not sequence.scoring
                or self.scored[sequence][: sequence.prompt_length] == [version] * sequence.prompt_length
            )
        return plan, [next_token(contexts[work][:position], self.names[one]) for one, work, position in plan.draws]

    def _attend_in_windows(self, plan, batch, rows, contexts):
        assert len(batch.window_tables) == len(batch.block_tables)

        def slot(row, position):
            block = batch.window_tables[batch.table_starts[row] + position // self.block_size]
            assert 0 < block < self.cache.sizes.window_blocks
            return block, position % self.block_size

        for row, entry in enumerate(rows):
            self.window_slots[slot(row, batch.positions[row])] = entry, batch.positions[row]
        for row, (sequence, start, end), context in zip(batch.bounds, plan.work, contexts, strict=False):
            seen = range(max(start + 1 - self.window, 0), end)
            entries, positions = zip(*(self.window_slots[slot(row, position)] for position in seen), strict=True)
            assert (self._tokens(sequence, entries), positions) == (context[seen.start :], tuple(seen))

    def _recur(self, plan, batch, rows, contexts):
        sources, targets = batch.state_sources.tolist(), batch.state_targets.tolist()
        written = [target for target in targets if target != NO_STATE]
        assert len(set(written)) == len(written) and all(0 <= slot < self.cache.sizes.states for slot in written)
        for place, (sequence, _, _) in enumerate(plan.work):
            source, (first, end) = sources[place], batch.bounds[place : place + 2]
            state = () if source == NO_STATE else self.states[source]
            for row in range(first, end):
                state += (rows[row],)
                if (target := targets[row]) != NO_STATE:
                    assert target not in sources or (target, row, sources.count(source)) == (source, end - 1, 1)
                    self.states[target] = state
            assert self._tokens(sequence, state) == contexts[place]

    def finish(self):
        self.roll_back()
        while self.lengths:
            assert self.step().work

    def read(self, sequence, end):
        """The tokens in a sequence's blocks."""
        return self._tokens(sequence, [self.slots[self._slot(sequence, position)] for position in range(end)])

    def _tokens(self, sequence, entries):
        """What a sequence reads must be of its salt and lane and, unless it is stale, current."""
        assert all((salt, lane) == (sequence.salt, sequence.lane) for _, _, salt, lane in entries)
        assert sequence.stale or all(version == self.versions[lane] for _, version, _, lane in entries)
        return [token for token, *_ in entries]

    def _slot(self, sequence, position):
        return sequence.block_table[position // self.block_size], position % self.block_size
