from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.scheduling.fake_runner import FakeRunner, next_token
from workers.scheduling.windows import NO_BLOCK, window_span

LANES = st.sampled_from(["", "other"])


class SchedulerMachine(RuleBasedStateMachine):
    """The pools are small, so that steps preempt often."""

    runner = None

    @initialize(
        num_blocks=st.integers(2, 16),
        block_size=st.integers(1, 4),
        slots=st.integers(1, 5),
        budget=st.integers(1, 12),
        window=st.none() | st.integers(1, 7),
        spare_blocks=st.integers(0, 8),
        num_states=st.none() | st.integers(2, 14),
    )
    def start(self, num_blocks, block_size, slots, budget, window, spare_blocks, num_states):
        kinds = {"num_states": num_states} if num_states else {}
        if window:
            kinds |= {"window": window, "num_window_blocks": window_span(window, block_size) + spare_blocks}
        self.runner = FakeRunner(num_blocks, block_size, slots, budget, **kinds)
        self.scheduler = self.runner.scheduler
        self.longest, self.slots, self.budget = num_blocks * block_size, slots, budget
        self.paused = False

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=10),
        n=st.integers(1, 6),
        new_tokens=st.integers(1, 12),
        salt=st.sampled_from([b"", b"other"]),
        scoring=st.booleans(),
        lane=LANES,
        redrawable=st.booleans(),
        follows=st.none() | st.integers(0, 30),
    )
    def add(self, prompt, n, new_tokens, salt, scoring, lane, redrawable, follows):
        if follows is not None and (earlier := list(self.runner.names)):
            last_turn = earlier[follows % len(earlier)]
            prompt, salt, lane = last_turn.tokens + prompt[:3], last_turn.salt, last_turn.lane
        prompt = prompt[: self.longest - 1]
        for index in range(n):
            one = self.runner.add(
                prompt, min(new_tokens, self.longest - len(prompt)), salt, scoring and not index, lane
            )
            if redrawable:
                self.runner.redrawable.add(one)

    @precondition(lambda self: not self.paused)
    @rule(count=st.integers(1, 4))
    def step(self, count):
        for _ in range(count):
            oldest = None if self.runner.ahead else next(iter(self.runner.lengths), None)
            plan = self.runner.step()
            assert sum(end - start for _, start, end in plan.work) <= self.budget
            assert all(start < end for _, start, end in plan.work)
            assert oldest is None or plan.work[0][0] is oldest
            self.holds_together()

    @precondition(lambda self: not self.paused)
    @rule(count=st.integers(1, 6))
    def step_with_overlap(self, count):
        for _ in range(count):
            self.runner.step(overlap=True)
            self.holds_together()

    @precondition(lambda self: not self.paused)
    @rule(right=st.integers(0, 4), wrong=st.integers(0, 2), overlap=st.booleans(), stop=st.none() | st.integers(0, 2))
    def step_with_drafts(self, right, wrong, overlap, stop):
        self.runner.stops = dict.fromkeys(self.runner.lengths, stop)
        plan = self.runner.step(overlap, {one: self.runner.guess(one, right, wrong) for one in self.runner.lengths})
        assert sum(end - start for _, start, end in plan.work) <= self.budget and len(plan.draws) <= self.slots

    @precondition(lambda self: not self.paused)
    @rule(unready=st.sets(st.integers(0, 4)), held=st.sets(st.integers(0, 4)), overlap=st.booleans())
    def step_with_slow_masks(self, unready, held, overlap):
        def picked(places):
            return {one for place, one in enumerate(self.runner.lengths) if place in places}

        self.runner.step(overlap, unready=picked(unready), held=picked(held))
        self.note_restarts()

    @precondition(lambda self: not self.paused)
    @rule()
    def step_with_overflow(self):
        self.runner.step_with_overflow()
        self.note_restarts()

    @rule()
    def roll_back_the_step_ahead(self):
        self.runner.roll_back()
        self.note_restarts()

    @precondition(lambda self: not self.paused and len(self.scheduler.running) > 1)
    @rule()
    def step_until_preemption(self):
        before = self.scheduler.stats().preemptions
        while self.runner.lengths and self.scheduler.stats().preemptions == before:
            self.step(1)

    @precondition(lambda self: self.runner.lengths)
    @rule(data=st.data())
    def abort(self, data):
        unfinished = list(self.runner.lengths)
        self.runner.remove(unfinished[data.draw(st.integers(0, len(unfinished) - 1))])

    @rule(mode=st.sampled_from(["keep", "abort", "resume", "resume"]))
    def pause_or_resume(self, mode):
        self.paused = mode != "resume"
        if mode == "abort":
            for sequence in list(self.runner.lengths):
                self.runner.remove(sequence)

    @rule(keep_kv=st.booleans(), lane=LANES)
    def update(self, keep_kv, lane):
        self.roll_back_the_step_ahead()
        others = [one for one in self.scheduler.running if one.lane != lane]
        before = [(list(one.block_table), one.stale) for one in others]
        self.runner.update(keep_kv, lane)
        assert [(list(one.block_table), one.stale) for one in others] == before
        self.note_restarts()

    def note_restarts(self):
        """Those that start again now come after those that run on. The order is otherwise the same."""
        order = sorted(self.runner.lengths, key=lambda one: one not in self.scheduler.running)
        self.runner.lengths = {one: self.runner.lengths[one] for one in order}

    @invariant()
    def holds_together(self):
        running, waiting, pool = self.scheduler.running, self.scheduler.waiting, self.scheduler.cache.pool
        assert len(running) <= self.scheduler.stats().peak_running <= self.slots
        assert [*running, *waiting] == list(self.runner.lengths)
        assert all((list(one.block_table), one.computed, one.stale) == ([], 0, False) for one in waiting)
        held = Counter(block for one in running for block in one.block_table)
        assert held == Counter({block: pool.holders(block) for block in range(pool.total)})
        assert self.scheduler.stats().kv_blocks_used == len(held)
        tables = Counter(block for one in running for block in one.window_table if block != NO_BLOCK)
        states = Counter(slot for one in running for slot in one.states.values())
        for name, held in (("windows", tables), ("states", states)):
            if kind := getattr(self.scheduler.cache, name, None):
                assert held == Counter({block: kind.pool.holders(block) for block in range(kind.pool.end)})
        assert not any(one.window_table or one.states for one in waiting)
        for one in running:
            known = min(one.computed, len(one.tokens))  # The step ahead may hold drafts.
            assert self.runner.read(one, known) == one.tokens[:known]

    def teardown(self):
        if self.runner is None:
            return
        self.runner.finish()
        for sequence, name in self.runner.names.items():
            for position in range(sequence.prompt_length, len(sequence.tokens)):
                assert sequence.tokens[position] == next_token(sequence.tokens[:position], name)
        pool = self.scheduler.cache.pool
        assert sorted(pool.allocate() for _ in range(pool.total)) == list(range(pool.total))


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(
    max_examples=300, stateful_step_count=30, derandomize=True, database=None, deadline=None
)
