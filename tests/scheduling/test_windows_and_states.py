"""What is found again, kept and let go when a model has a window or a recurrent state."""

import random

import pytest

from tests.scheduling.fake_runner import FakeRunner
from workers.scheduling import states

RECURRENT, WINDOWED = {"num_states": 32}, {"window": 6, "num_window_blocks": 32}
each_kind = pytest.mark.parametrize("kinds", [RECURRENT, WINDOWED, RECURRENT | WINDOWED])


def hits(runner, prompt, new_tokens=1):
    before = runner.scheduler.stats().prefix_hit_tokens
    runner.add(prompt, new_tokens)
    runner.finish()
    return runner.scheduler.stats().prefix_hit_tokens - before


def held(kind):
    return kind.pool.total - kind.pool.free


@each_kind
@pytest.mark.parametrize("length", [3, 8, 10])
def test_a_group_computes_its_prompt_once(kinds, length):
    runner = FakeRunner(token_budget=4, **kinds)
    for _ in range(4):
        runner.add(range(length), 3)
    runner.finish()
    assert runner.computed_tokens == length + 4 * 2


@each_kind
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("new_tokens", range(9, 13))
def test_a_prompt_and_a_turn_are_found_again_up_to_their_last_full_blocks(kinds, overlap, new_tokens):
    runner = FakeRunner(**kinds)
    first = runner.add(range(10, 24), new_tokens)
    while runner.lengths:
        runner.step(overlap)
    assert hits(runner, [*first.tokens, 7, 7]) >= (len(first.tokens) - 1) // 4 * 4
    assert hits(runner, range(10, 24)) == hits(runner, [*range(10, 23), *[7] * 9]) == 12


def test_a_system_prompt_gets_a_snapshot_once_two_prompts_have_parted_there():
    runner = FakeRunner(token_budget=200, **RECURRENT)
    sequences = [runner.add([*range(16), *[index] * 9], 2) for index in range(20, 25)]
    assert [(start, end) for _, start, end in runner.step().work] == [(0, 25), (0, 25)]
    assert runner.step().work[2:] == tuple((sequence, 16, 25) for sequence in sequences[2:])


def test_a_long_prefill_leaves_snapshots(monkeypatch):
    monkeypatch.setattr(states, "_SNAPSHOT_INTERVAL", 5)
    runner = FakeRunner(token_budget=17, **RECURRENT)
    assert (hits(runner, range(90)), hits(runner, [*range(70), 0])) == (0, 60)


def test_decoding_writes_in_place_and_keeps_only_its_latest_snapshot():
    runner = FakeRunner(**RECURRENT)
    sequence, in_place = runner.add([1], 100), 0
    while runner.step() and runner.lengths:
        in_place += sequence.states[sequence.computed] == sequence.state_source
    assert in_place > 70 and len(runner.states) <= 3


@each_kind
def test_nothing_that_was_computed_over_kept_kv_is_found_again(kinds):
    runner = FakeRunner(**kinds)
    stale = runner.add(range(3), 20)
    runner.step()
    runner.update(keep_kv=True)
    while len(stale.tokens) < 14:
        runner.step()
    for token in range(7, 10):
        runner.add([*stale.tokens, *[token] * 6], 1)
    runner.finish()  # The runner refuses to read anything stale for the new sequences.
    assert runner.scheduler.stats().prefix_hit_tokens >= 12


@each_kind
@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_that_may_be_thrown_away_costs_only_itself(kinds, overlap):
    runner = FakeRunner(**kinds)
    sequence = runner.add(range(30), 9)
    runner.redrawable.add(sequence)
    for _ in range(4):
        runner.step(overlap, unready={sequence})
        runner.roll_back()
        runner.step(overlap=True)
        runner.roll_back()
    assert (len(sequence.tokens), runner.computed_tokens) == (34, 29 + 4 * 3)


def test_a_roll_back_to_a_state_that_is_gone_starts_again_from_a_snapshot():
    runner = FakeRunner(**RECURRENT)
    sequence = runner.add(range(10), 9)
    runner.step()
    runner.step(unready={sequence})
    assert list(runner.scheduler.waiting) == [sequence]
    assert runner.step().work == ((sequence, 8, 11),)


@pytest.mark.parametrize("overlap", [False, True])
def test_snapshots_and_forks_cause_no_preemption(overlap):
    runner = FakeRunner(num_blocks=200, num_states=7)
    for index in range(12):
        runner.add([index // 3] * 9, 5 + index)
    while runner.lengths:
        runner.step(overlap)
    stats = runner.scheduler.stats()
    assert stats.preemptions == 0 and stats.peak_running >= 4 and not held(runner.cache.states)


def test_a_window_holds_few_blocks_however_long_its_sequence_is():
    runner = FakeRunner(window=6, num_window_blocks=3)
    sequence = runner.add(range(100), 100)
    while runner.lengths:
        assert runner.step().work
    assert (len(sequence.tokens), runner.computed_tokens, held(runner.cache.windows)) == (200, 199, 0)


def test_blocks_behind_a_window_are_evicted_before_the_windows_in_which_turns_ended():
    runner = FakeRunner(num_blocks=200, window=6, num_window_blocks=16)
    first = runner.add(range(10), 30)
    runner.finish()
    runner.add([5], 300)
    runner.finish()
    assert (hits(runner, first.tokens), hits(runner, range(10))) == (36, 8)


@pytest.mark.parametrize("overlap", [False, True])
def test_an_episode_needs_one_snapshot_between_its_turns(overlap):
    episodes, slots, chance = 12, 4, random.Random(0)
    runner = FakeRunner(1000, 4, slots, num_states=episodes + 2 * slots + 2)
    turns, reusable = {runner.add([9 + index] * 20, 12): 1 for index in range(episodes)}, 0
    while turns:
        runner.step(overlap)
        for ended in [sequence for sequence in turns if sequence not in runner.lengths]:
            if (number := turns.pop(ended)) < 8:
                turns[runner.add(ended.tokens + [7] * chance.randint(1, 9), chance.randint(1, 19))] = number + 1
                reusable += len(ended.tokens) - 1
    assert runner.scheduler.stats().prefix_hit_tokens >= 0.9 * reusable


def test_drafts_leave_the_snapshots_of_open_episodes():
    runner = FakeRunner(1000, 4, max_num_seqs=32, num_states=16)
    turns = [runner.add([9 + index] * 3, 10) for index in range(10)]
    runner.finish()
    straggler = runner.add([1], 60)
    while runner.lengths:
        runner.step(drafts={straggler: runner.guess(straggler, 12)})
    assert runner.scheduler.stats().accepted_tokens >= 30
    assert [hits(runner, [*turn.tokens, 7]) for turn in turns] == [12] * 10
