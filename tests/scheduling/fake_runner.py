"""Runs plans with token ids in place of KV, so that a wrongly shared or reused block changes the output."""

import zlib
from collections import Counter

from workers.scheduling.scheduler import Scheduler
from workers.scheduling.sequence import Sequence


def next_token(context, name):
    """Three values only, so that sequences often share prefixes by chance."""
    return zlib.crc32(repr((context, name)).encode()) % 3


class FakeRunner:
    def __init__(self, num_blocks=64, block_size=4, max_num_seqs=8, token_budget=64):
        self.scheduler = Scheduler(
            num_blocks=num_blocks, block_size=block_size, max_num_seqs=max_num_seqs, token_budget=token_budget
        )
        self.block_size = block_size
        self.versions = Counter()
        """By lane."""
        self.slots = {}
        self.names = {}
        self.lengths = {}
        """The length at which each unfinished sequence ends."""
        self.scored = {}
        """For each scoring sequence, the version that gave the logits of each position."""
        self.computed_tokens = 0
        self.ahead = None
        """The plan that has run ahead, and its tokens."""

    def add(self, prompt, new_tokens, salt=b"", scoring=False, lane=""):
        sequence = Sequence(list(prompt), len(prompt), salt, scoring, lane=lane)
        self.names[sequence] = len(self.names)
        self.lengths[sequence] = len(prompt) + new_tokens
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        del self.lengths[sequence]
        self.scheduler.remove(sequence)

    def update(self, keep_kv, lane=""):
        self.abandon()
        self.versions[lane] += 1
        self.scheduler.invalidate(lane, keep_kv=keep_kv)

    def step(self, run_ahead=False):
        """With `run_ahead`, the next step is planned and run before this one's tokens are committed."""
        plan, tokens = self.ahead or self._run(self.scheduler.plan(), {})
        self.ahead = None
        if run_ahead and not any(sequence.scoring for sequence in self.lengths):
            self.ahead = self._run(self.scheduler.plan(plan), tokens)
        live = plan._replace(draws=tuple(draw for draw in plan.draws if draw.sequence in self.lengths))
        self.scheduler.commit(live, [tokens[sequence] for sequence, _ in live.draws])
        for sequence, _ in live.draws:
            if len(sequence.tokens) == self.lengths[sequence]:
                self.remove(sequence)
        return plan

    def abandon(self):
        if self.ahead:
            self.scheduler.abandon(self.ahead[0])
        self.ahead = None

    def _run(self, plan, still_drawing):
        for sequence, start, end in plan.work:
            self.computed_tokens += end - start
            version = self.versions[sequence.lane]
            if sequence.scoring:
                self.scored.setdefault(sequence, [])[start:] = [version] * (end - start)
            known = [*sequence.tokens, still_drawing.get(sequence)]
            for position in range(start, end):
                self.slots[self._slot(sequence, position)] = (known[position], version, sequence.salt, sequence.lane)
        contexts = [self.read(sequence, end) for sequence, _, end in plan.work]
        for source, target in plan.copies:
            for offset in range(self.block_size):
                self.slots[target, offset] = self.slots.get((source, offset))
        for sequence, _ in plan.draws:
            version = self.versions[sequence.lane]
            assert not sequence.scoring or self.scored[sequence] == [version] * sequence.prompt_length
        return plan, {sequence: next_token(contexts[source], self.names[sequence]) for sequence, source in plan.draws}

    def finish(self):
        self.abandon()
        while self.lengths:
            assert self.step().work

    def read(self, sequence, end):
        """The tokens in a sequence's blocks, which must be of its salt and lane and, unless it is stale, current."""
        entries = [self.slots[self._slot(sequence, position)] for position in range(end)]
        assert all((salt, lane) == (sequence.salt, sequence.lane) for _, _, salt, lane in entries)
        assert sequence.stale or all(version == self.versions[lane] for _, version, _, lane in entries)
        return [token for token, *_ in entries]

    def _slot(self, sequence, position):
        return sequence.blocks[position // self.block_size], position % self.block_size
