"""Runs plans with token ids in place of KV, so that a wrongly shared or reused block changes the output.

It also counts the tokens that each sequence's state has taken in, as a recurrent layer would. So it notices a token
that is computed twice without the cache having been told to roll back.
"""

import zlib
from collections import Counter

from workers.scheduling.blocks import BlockPool
from workers.scheduling.cache import KvCache
from workers.scheduling.scheduler import Scheduler
from workers.scheduling.sequence import Sequence


def next_token(context, name):
    """Three values only, so that sequences often share prefixes by chance."""
    return zlib.crc32(repr((context, name)).encode()) % 3


class CountingCache(KvCache):
    def __init__(self, pool, block_size):
        super().__init__(pool, block_size)
        self.taken_in = {}

    def allocate(self, sequence, shared):
        self.taken_in[sequence] = len(shared) * self._block_size
        return super().allocate(sequence, shared)

    def fork(self, parent, child, copies):
        has_room = super().fork(parent, child, copies)
        self.taken_in[child] = len(parent.tokens)
        return has_room

    def roll_back(self, sequence, length):
        self.taken_in[sequence] = min(self.taken_in[sequence], length)
        super().roll_back(sequence, length)


class FakeRunner:
    def __init__(self, num_blocks=64, block_size=4, max_num_seqs=8, token_budget=64):
        self.scheduler = Scheduler(
            num_blocks=num_blocks, block_size=block_size, max_num_seqs=max_num_seqs, token_budget=token_budget
        )
        self.cache = self.scheduler.cache = CountingCache(BlockPool(num_blocks), block_size)
        self.block_size = block_size
        self.versions = Counter()
        """By lane."""
        self.slots = {}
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
        sequence = Sequence(list(prompt), len(prompt), lane, salt, scoring)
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

    def step(self, overlap=False, drafts=None):
        """With `overlap`, the next step is planned and run before this one's tokens are committed."""
        plan, tokens = self.ahead or self._run(self.scheduler.plan(drafts or {}), {})
        self.ahead = None
        if overlap and not plan.drafts and not any(sequence.scoring for sequence in self.lengths):
            drawing = dict(zip(plan.drawing, tokens, strict=True))
            self.ahead = self._run(self.scheduler.plan(drafts or {}), drawing)
        self.accepted = self.scheduler.commit(plan, tokens, self._on_token)
        return plan

    def _on_token(self, sequence, token):
        if len(sequence.tokens) == self.lengths[sequence] or token == self.stops.get(sequence):
            self.remove(sequence)
        return sequence in self.lengths

    def roll_back(self):
        if self.ahead:
            self.scheduler.roll_back(self.ahead[0])
        self.ahead = None

    def _run(self, plan, still_drawing):
        for sequence, start, end in plan.work:
            assert self.cache.taken_in[sequence] == start
            self.cache.taken_in[sequence] = end
            self.computed_tokens += end - start
            version = self.versions[sequence.lane]
            if sequence.scoring:
                self.scored.setdefault(sequence, [])[start:] = [version] * (end - start)
            known = [*sequence.tokens, *plan.drafts.get(sequence, [still_drawing.get(sequence)])]
            for position in range(start, end):
                self.slots[self._slot(sequence, position)] = (known[position], version, sequence.salt, sequence.lane)
        contexts = [self.read(sequence, end) for sequence, _, end in plan.work]
        for source, target in plan.copies:
            for offset in range(self.block_size):
                self.slots[target, offset] = self.slots.get((source, offset))
        for sequence, _, _ in plan.draws:
            version = self.versions[sequence.lane]
            assert (
                not sequence.scoring
                or self.scored[sequence][: sequence.prompt_length] == [version] * sequence.prompt_length
            )
        return plan, [next_token(contexts[work][:position], self.names[one]) for one, work, position in plan.draws]

    def finish(self):
        self.roll_back()
        while self.lengths:
            assert self.step().work

    def read(self, sequence, end):
        """The tokens in a sequence's blocks, which must be of its salt and lane and, unless it is stale, current."""
        entries = [self.slots[self._slot(sequence, position)] for position in range(end)]
        assert all((salt, lane) == (sequence.salt, sequence.lane) for _, _, salt, lane in entries)
        assert sequence.stale or all(version == self.versions[lane] for _, version, _, lane in entries)
        return [token for token, *_ in entries]

    def _slot(self, sequence, position):
        return sequence.block_table[position // self.block_size], position % self.block_size
