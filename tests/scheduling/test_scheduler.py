import sys

import pytest

from tests.scheduling.fake_runner import FakeRunner


@pytest.mark.parametrize("length", [3, 8, 10])
@pytest.mark.parametrize("budget", [4, 64])
def test_a_group_computes_its_prompt_once(length, budget):
    runner = FakeRunner(token_budget=budget)
    for _ in range(4):
        runner.add(range(length), 3)
    runner.finish()
    assert runner.computed_tokens == length + 4 * 2
    stats = runner.scheduler.stats()
    assert (stats.prompt_tokens, stats.prefix_hit_tokens, stats.generated_tokens) == (4 * length, 3 * length, 12)


def test_a_group_may_be_larger_than_the_running_limit():
    runner = FakeRunner(max_num_seqs=2)
    group = [runner.add(range(9), 3) for _ in range(7)]
    runner.finish()
    assert [len(one.tokens) for one in group] == [12] * 7
    assert runner.scheduler.stats().peak_running == 2


def test_prompts_admitted_in_one_step_share_their_common_blocks():
    runner = FakeRunner()
    runner.add([*range(8), 1], 2)
    runner.add([*range(8), 2], 2)
    assert [(start, end) for _, start, end in runner.step().work] == [(0, 9), (8, 9)]


@pytest.mark.parametrize(("salt", "update", "hits"), [(b"", False, 8), (b"other", False, 0), (b"", True, 0)])
def test_cached_blocks_need_the_same_salt_and_weights(salt, update, hits):
    runner = FakeRunner()
    runner.add(range(10), 1)
    runner.finish()
    assert runner.scheduler.stats().kv_blocks_used == 0
    if update:
        runner.update(keep_kv=True)
    runner.add(range(10), 1, salt)
    runner.finish()
    assert runner.scheduler.stats().prefix_hit_tokens == hits


def test_a_prompt_begun_on_older_weights_is_not_forked():
    runner = FakeRunner(token_budget=8)
    stale, fresh = runner.add(range(13), 4), runner.add(range(13), 4)
    runner.step()
    runner.update(keep_kv=True)
    plan = runner.step()
    assert (stale.stale, fresh.stale) == (True, False)
    assert plan.work == ((stale, 8, 13), (fresh, 0, 3))


def test_blocks_filled_over_kept_kv_are_not_published():
    runner = FakeRunner()
    stale = runner.add(range(3), 8)
    runner.step()
    runner.update(keep_kv=True)
    runner.finish()
    runner.add(stale.tokens, 1)
    runner.finish()
    assert runner.scheduler.stats().prefix_hit_tokens == 0


def test_the_end_of_a_cached_prefix_is_evicted_before_its_start():
    runner = FakeRunner(num_blocks=4)
    for prompt in (range(13), range(20, 27), range(13)):
        runner.add(prompt, 1)
        runner.finish()
    assert runner.scheduler.stats().prefix_hit_tokens == 8


def test_the_last_row_preempts_itself_and_holds_nothing():
    runner = FakeRunner(num_blocks=3)
    first, last = runner.add(range(5), 4), runner.add(range(10, 14), 4)
    runner.step()
    assert [sequence for sequence, _, _ in runner.step().work] == [first]
    stats = runner.scheduler.stats()
    assert (stats.running, stats.waiting, stats.preemptions, stats.kv_blocks_used, stats.starved) == (1, 1, 1, 2, True)
    assert not last.block_table
    runner.finish()
    assert not runner.scheduler.stats().starved


@pytest.mark.parametrize("abort", [False, True])
def test_finishing_or_aborting_around_a_preemption_leaks_no_block(abort):
    runner = FakeRunner(num_blocks=2)
    runner.add(range(4), 2)
    victim = runner.add(range(10, 13), 4)
    runner.step()
    runner.step()
    assert (runner.scheduler.stats().preemptions, list(runner.lengths)) == (1, [victim])
    if abort:
        runner.remove(victim)
    runner.finish()
    assert sorted(runner.cache.pool.allocate() for _ in range(2)) == [0, 1]


def test_freed_blocks_are_used_again_before_untouched_ones():
    runner = FakeRunner(num_blocks=10**9)
    for token in range(20):
        runner.add([token], 2)
        runner.finish()
    assert {block for block, _ in runner.slots} == {0}


def test_a_step_runs_the_same_lines_whatever_the_length_of_the_queue():
    def lines_run(queued):
        runner, lines = FakeRunner(), []
        for index in range(queued):
            runner.add([index, 1, 2], 3)

        def trace(frame, event, argument):
            # Other code can run on this thread too, such as a callback of the garbage collector.
            if not frame.f_globals["__name__"].startswith("workers.scheduling"):
                return None
            lines.append(event)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            for _ in range(6):
                runner.step()
                runner.scheduler.stats()
        finally:
            sys.settrace(previous)
        return len(lines)

    assert lines_run(50) == lines_run(5000) > 100


@pytest.mark.parametrize("overlap", [False, True])
def test_blocks_that_decoding_fills_are_found_again(overlap):
    runner = FakeRunner()
    first = runner.add([1, 2], 12)
    while runner.lengths:
        runner.step(overlap)
    runner.add(first.tokens, 1)
    runner.finish()
    assert runner.scheduler.stats().prefix_hit_tokens == 12


def test_a_step_that_is_rolled_back_is_computed_again_and_changes_no_token():
    def run(interrupted):
        runner = FakeRunner(token_budget=6)
        sequences = [runner.add(prompt, 5) for prompt in (range(8), range(8), range(20, 33))]
        while runner.lengths:
            runner.step(overlap=interrupted)
            runner.roll_back()
        return [one.tokens for one in sequences], runner.computed_tokens

    (plain, once), (interrupted, twice) = run(False), run(True)
    assert interrupted == plain and twice > once


def test_a_commit_gives_a_sequence_several_tokens_until_it_ends():
    runner = FakeRunner()
    short, long = runner.add([1, 2], 2), runner.add([2], 12)
    runner.scheduler.plan()
    accepted = runner.scheduler.commit([short] * 3 + [long] * 2, [5, 6, 7, 8, 9], runner._on_token)
    assert (accepted, short.tokens, long.tokens) == ([0, 1, 3, 4], [1, 2, 5, 6], [2, 8, 9])
    assert runner.scheduler.stats().generated_tokens == 4
