import sys

import pytest

from tests.scheduling.fake_runner import FakeRunner
from workers.scheduling.scheduler import Scheduler
from workers.scheduling.sequence import Sequence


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


def test_urgent_sequences_wait_in_front_of_others_but_not_for_ever():
    scheduler = Scheduler(num_blocks=8, block_size=4, max_num_seqs=1, token_budget=8)
    for token, priority in enumerate([1, 0, 1, 0, -1, 0, 0]):
        scheduler.add(Sequence([token], 1, priority=priority))
    assert [sequence.tokens[0] for sequence in scheduler.waiting] == [4, 1, 3, 5, 0, 6, 2]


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


def undrafted(prompt, new_tokens):
    runner = FakeRunner()
    sequence = runner.add(prompt, new_tokens)
    runner.finish()
    return sequence.tokens


@pytest.mark.parametrize(("right", "wrong"), [(0, 3), (2, 4), (6, 0)])
def test_a_step_accepts_the_right_drafts_and_one_token_more(right, wrong):
    runner = FakeRunner()
    sequence = runner.add(range(3), 12)
    plan = runner.step(drafts={sequence: runner.guess(sequence, right, wrong)})
    assert [position for _, _, position in plan.draws] == list(range(3, 4 + right + wrong))
    assert runner.accepted == list(range(right + 1)) and sequence.computed == 3 + right
    stats = runner.scheduler.stats()
    assert (stats.generated_tokens, stats.kv_blocks_used) == (right + 1, -(-(4 + right) // 4))
    runner.finish()
    assert sequence.tokens == undrafted(range(3), 12)
    runner.add(sequence.tokens, 1)
    runner.finish()
    assert runner.scheduler.stats().prefix_hit_tokens == 12


@pytest.mark.parametrize("ending", ["limit", "stop"])
def test_an_ending_among_the_drafts_drops_the_rest(ending):
    expected, runner = undrafted([1, 2], 12), FakeRunner(max_num_seqs=16)
    count = next(count for count in range(2, 6) if expected[1 + count] not in expected[2 : 1 + count])
    first, second = runner.add([1, 2], count if ending == "limit" else 12), runner.add([2], 12)
    if ending == "stop":
        runner.stops[first] = expected[1 + count]
    runner.step(drafts={first: runner.guess(first, 6), second: runner.guess(second, 1)})
    assert first.tokens == expected[: 2 + count] and list(runner.lengths) == [second]
    assert runner.accepted == [*range(count), 7, 8]
    assert runner.scheduler.stats().kv_blocks_used == 1


@pytest.mark.parametrize(
    ("limits", "taken"), [({"token_budget": 8}, [2]), ({"max_num_seqs": 5}, [3]), ({"num_blocks": 2}, []), ({}, [4, 2])]
)
def test_drafts_take_only_what_the_step_has_left_over(limits, taken):
    runner = FakeRunner(**limits)
    sequences = [runner.add([token] * 3, 9) for token in range(2)]
    plan = runner.step(drafts={one: runner.guess(one, 4) for one in sequences})
    assert [sequence for sequence, _, _ in plan.work] == sequences
    assert list(map(len, plan.drafts.values())) == taken and not runner.scheduler.stats().preemptions
