"""The engine drafts by itself, from what it has drawn before, and that changes no bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.driving import FreeRows, Run, generate, load, load_adapter, rollout, speculating, start, swap
from tests.tiny import OVERFLOWING_TOKEN, write_fragile_adapter, write_tiny_adapter, write_tiny_model
from workers.engine.ngrams import CONTEXT, Ngrams, Text, context_of
from workers.engine.speculation import Speculation
from workers.engine.step_cost import StepCost
from workers.scheduling.sequence import Sequence

SCHEMA = {"type": "array", "items": {"enum": ["the hat", "that", 7]}, "minItems": 3, "maxItems": 6}
FEATURES = [
    {},
    {"temperature": 0.0, "logprobs": 2},
    {"presence_penalty": 0.4, "frequency_penalty": 0.2, "repetition_penalty": 1.1},
    {"min_tokens": 9, "max_tokens": 40, "stop_token_ids": list(range(3, 60)), "logit_bias": {"70": 2.0}},
    {"structured_outputs": {"json": SCHEMA}, "ignore_eos": False},
    {"structured_outputs": {"regex": "(th[ae]t ){2,5}"}, "min_tokens": 30, "max_tokens": 40, "frequency_penalty": 0.3},
    {"allowed_token_ids": [5, 6, 7], "stop": ["\x02\x02\x03\x04"]},
    {"top_k": 2, "return_sampling_mask": True},
    {"policy": "adapted"},
]


def adapted(engine, folder):
    engine.assign("adapted", engine.lanes[""].weights, load_adapter(engine, folder), "1", 0, keep_kv=False)
    return engine


def steps_to_finish(engine, one):
    run, steps = Run(engine, one), 0
    while engine.has_work:
        run, steps = run.step(), steps + 1
    return steps


@pytest.fixture(scope="module", params=["llama", "qwen3_5_moe", "gpt_oss"])
def engines(request, tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("model"), model_type=request.param)
    adapter = write_tiny_adapter(tmp_path_factory.mktemp("adapter"), folder)
    drafting = speculating(folder, block_size=4, max_num_seqs=24, threads=2)
    return adapted(start(folder), adapter), adapted(drafting, adapter)


rollouts = st.builds(
    lambda features, **fields: rollout(**fields | features),
    st.sampled_from(FEATURES),
    prompt=st.sampled_from([(5, 17, 99), (9,) * 7]),
    n=st.integers(1, 3),
    seed=st.integers(0, 2),
    max_tokens=st.integers(1, 40),
    temperature=st.sampled_from([1.0, 0.3]),
)


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(batch=st.lists(rollouts, min_size=1, max_size=4))
def test_speculation_changes_no_sample(engines, batch):
    plain, drafting = engines
    expected = Run(plain, *batch).finish()
    for _ in range(2):  # The second time, most drafts are right.
        assert Run(drafting, *batch).finish() == expected
    assert drafting.stats().kv_blocks_used == plain.stats().draft_tokens == 0


def test_a_wrong_draft_in_the_place_of_an_end_token_is_not_cached_for_the_next_turn(engines, monkeypatch):
    plain, drafting = engines
    monkeypatch.setattr(drafting._stepper._speculation, "drafts", lambda decoding, _: {decoding[0]: [3]})
    first = rollout(range(40, 46), cache_salt="turns")
    reply = generate(plain, first)[0].token_ids[:2]  # It ends the second block.
    assert generate(drafting, first.model_copy(update={"stop_token_ids": reply[1:]}))[0].token_ids == reply
    second = rollout([*first.prompt_token_ids, *reply, 7], cache_salt="turns", max_tokens=1)
    assert generate(drafting, second) == generate(plain, second)


@pytest.mark.parametrize("features", FEATURES)
def test_an_earlier_sample_saves_steps_with_every_feature(model_a, tmp_path, features):
    engine = adapted(speculating(model_a), write_tiny_adapter(tmp_path, model_a))
    one = rollout(**{"max_tokens": 40} | features)
    (sample,), _ = generate(engine, one), generate(engine, one)
    before = engine.stats().accepted_tokens
    steps = steps_to_finish(engine, one)
    assert steps == len(sample.token_ids) - (engine.stats().accepted_tokens - before) <= 0.75 * len(sample.token_ids)


@pytest.mark.parametrize("keep_kv", [False, True])
def test_drafts_go_on_across_an_update(model_a, model_b, keep_kv):
    drafting, plain, one = speculating(model_a), start(model_a), rollout(max_tokens=60)
    generate(drafting, one)
    ours, theirs = Run(drafting, one).step(3), Run(plain, one)
    drawn = len(ours.samples()[0][0].token_ids)
    assert 3 < drawn < 60
    theirs.step(drawn)
    for engine in (drafting, plain):
        swap(engine, load(engine, model_b), "1", 1, keep_kv=keep_kv)
    assert ours.finish() == theirs.finish()


def test_another_salt_gets_no_drafts_from_a_sample(model_a):
    engine = speculating(model_a)
    generate(engine, rollout(max_tokens=30, cache_salt="a"))
    assert steps_to_finish(engine, rollout(max_tokens=30, cache_salt="b")) > 25
    assert steps_to_finish(engine, rollout(max_tokens=30, cache_salt="a")) < 15


def test_a_full_batch_has_no_drafts_and_overlaps(model_a):
    engine, one = speculating(model_a, max_num_seqs=4, threads=2), rollout(n=4, max_tokens=30)
    generate(engine, one)
    Run(engine, one).step(5)
    assert engine._stepper.overlapped is not None and engine.stats().draft_tokens == 0


@pytest.mark.parametrize("features", FEATURES)
def test_a_step_with_drafts_runs_on_between_calls_and_can_be_rolled_back(engines, features):
    (plain, drafting), one = engines, rollout(**{"n": 2, "max_tokens": 40, "cache_salt": str(features)} | features)
    expected, stepper, undone = Run(plain, one).finish(), drafting._stepper, 0
    generate(drafting, one)
    run = Run(drafting, one)
    while run.step().engine.has_work:
        undone += bool(stepper.overlapped and stepper.overlapped.plan.drafts)
        stepper.roll_back_overlapped()
    assert run.samples() == expected and undone


def test_a_draft_that_overflows_does_not_end_its_rollout(model_a, tmp_path):
    adapter, one = write_fragile_adapter(tmp_path, model_a), rollout(policy="adapted", allowed_token_ids=[5, 6, 7])
    expected, engine = generate(adapted(start(model_a), adapter), one), adapted(speculating(model_a), adapter)
    engine._stepper._speculation._ngrams.guess = lambda _, rows: (np.full(len(rows), OVERFLOWING_TOKEN), 0.9)
    run = Run(engine, one)
    assert run.finish() == [expected] and not run.overflowed and engine.stats().draft_tokens


def test_continued_samples_are_learnt_a_few_at_a_time_and_give_drafts(monkeypatch):
    speculation, learn, sizes = Speculation(64), Ngrams.learn, []
    speculation.cost = FreeRows()

    def counting(self, texts):
        sizes.append(sum(len(text.tokens) for text in texts))
        learn(self, texts)

    monkeypatch.setattr(Ngrams, "learn", counting)
    sequences = [Sequence([index, *range(100, 3100), *range(100, 120)], 1) for index in range(8)]
    for sequence in sequences:
        speculation.enter([sequence])
    for _ in range(16):
        speculation.after_step(sequences)
    for _ in range(4):
        drafts = speculation.drafts(sequences, lambda _, draft: len(draft))
    assert max(sizes) < 8192 and [drafts[sequence][0] for sequence in sequences] == [120] * 8


def test_a_longer_context_outweighs_a_shorter_one():
    ngrams, scopes, text = Ngrams(), (1, 2), [1, 2, 3, 4, 5, 6, 9, 9, 9, 9, 5, 7]
    for end in range(len(text)):
        ngrams.learn([Text(scopes, context_of(text, end, end + 1), False)])
    contexts = np.array([context_of(tokens, len(tokens)) for tokens in ([8, 2, 3, 4, 5], [8, 9, 9, 9, 5], [200])])
    tokens, chances = ngrams.guess(np.array([scopes] * 3), contexts)
    assert contexts.shape[1] == CONTEXT and tokens[:2].tolist() == [6, 7] and chances[2] < 0.05 < chances[:2].min()


@pytest.mark.parametrize("free_rows", [1, 8, 32])
def test_the_cost_of_rows_is_found_in_spite_of_noise_stalls_and_drift(free_rows):
    cost, generator = StepCost(), np.random.default_rng(0)
    for step in range(300):
        rows = round(2 ** generator.uniform(0, 6))
        stall = 20 if step % 50 == 7 else 1
        cost.note(rows, 0, max(rows / free_rows, 1) * (1 + step / 500) * generator.uniform(0.95, 1.05) * stall)
    rows = np.array([1, 4, 16, 64])
    assert cost.relative(rows) == pytest.approx(np.maximum(rows / free_rows, 1), rel=0.15)


def test_costly_rows_are_found_out_although_good_guesses_could_fill_every_step():
    speculation, rows = Speculation(64), 0
    speculation._ngrams.guess = lambda _, contexts: (np.zeros(len(contexts)), 0.5)
    speculation.enter(sequences := [Sequence([1, 2], 2) for _ in range(48)])
    for _ in range(60):
        rows = len(sequences) + sum(map(len, speculation.drafts(sequences, lambda _, draft: len(draft)).values()))
        speculation.cost.note(rows, 0.5, rows)
    assert rows == len(sequences)


@pytest.mark.parametrize(("chances", "rests"), [([0.0], True), ([0.05], True), ([0.9] * 3 + [0.0] * 12, False)])
def test_the_drafter_rests_only_while_it_gains_less_than_overlapping_would(chances, rests):
    speculation, tries = Speculation(64), 0
    speculation.cost = FreeRows()
    speculation.cost.idle_share = 0.2
    speculation._ngrams.guess = lambda _, contexts: (np.zeros(len(contexts)), chances[tries % len(chances)])
    speculation.enter(sequences := [Sequence([1, 2], 2)])
    for _ in range(300):
        if speculation.is_due(1):
            speculation.drafts(sequences, lambda _, draft: len(draft))
            tries += 1
        speculation.after_step(sequences)
    assert tries < 100 if rests else tries == 300
