"""How a sample is computed does not change it, also when its model has a window or a recurrent state."""

import random

import numpy as np
import pytest

from orchestrator.checkpoints.architecture import Architecture
from tests.engine.chunks import assemble
from tests.engine.driving import Run, generate, load, rollout, start, step, swap
from tests.engine.test_constraints import constrained
from tests.engine.test_rescoring import rescored
from tests.tiny import read_tensors, write_tiny_model
from workers.model.numpy_step import NumpyStaging, NumpyStep
from workers.model.weights import build_weights

SHARED = [(7 * index) % 300 for index in range(90)]
BATCH = [rollout(SHARED[:length], n=3, seed=length, max_tokens=14) for length in (22, 3, 41, 24)]
TIGHT = {"block_size": 4, "num_kv_blocks": 15, "max_num_batched_tokens": 9}


@pytest.fixture(scope="module", params=["qwen3_5_moe", "gpt_oss", "mistral"])
def folders(request, tmp_path_factory):
    return [write_tiny_model(tmp_path_factory.mktemp("model"), seed, model_type=request.param) for seed in range(2)]


@pytest.fixture(scope="module")
def alone(folders):
    """Each sample of `BATCH`, computed with no fork, no prefix hit and no overlap."""
    engine = start(folders[0], kernels="cpu", threads=1, max_num_seqs=1, block_size=64)
    return [generate(engine, one) for one in BATCH]


def overlapping(folder, **settings):
    return start(folder, **{"kernels": "cpu", "threads": 2, "block_size": 4, "max_num_batched_tokens": 9} | settings)


def test_samples_are_the_models_in_a_tight_pool(folders, kernels):
    model = Architecture.from_folder(folders[0])
    weights = build_weights(read_tensors(folders[0], model), model, NumpyStaging())
    engine = start(folders[0], kernels=kernels, **TIGHT)
    for one, samples in zip(BATCH, Run(engine, *BATCH).finish(), strict=True):
        for sample in samples:
            rows = NumpyStep(model, one.prompt_token_ids + sample.token_ids, {}, "float32").logprobs(weights)
            expected = rows[len(one.prompt_token_ids) - 1 :][np.arange(14), sample.token_ids]
            assert sample.logprobs == pytest.approx(expected, abs=2e-4)
    assert engine.stats().preemptions and engine.stats().prefix_hit_tokens and not engine.stats().kv_blocks_used


@pytest.mark.parametrize(
    "settings", [TIGHT, {"block_size": 1}, {"block_size": 7, "max_num_seqs": 2}, {"max_num_batched_tokens": 512}]
)
def test_bits_do_not_depend_on_scheduling(folders, alone, settings):
    engine = overlapping(folders[0], **settings)
    assert Run(engine, *BATCH).finish() == alone
    assert Run(engine, *reversed(BATCH)).finish() == alone[::-1]


@pytest.mark.parametrize("event", ["update", "another policy's update", "trial", "sleep"])
def test_a_step_that_is_thrown_away_changes_no_bit(folders, alone, event):
    engine = overlapping(folders[0])
    same, other = (load(engine, folder) for folder in folders)
    engine.assign("b", other, None, "b", 0, keep_kv=False)
    run, thrown_away = Run(engine, *BATCH), 0
    for _ in range(6 if event == "sleep" else 24):
        run.step(5 if event in ("update", "sleep") else 1)
        thrown_away += engine._stepper.overlapped is not None
        if event == "update":
            swap(engine, same, "0", 0, keep_kv=False)
        elif event == "another policy's update":
            engine.assign("b", other, None, "b", 0, keep_kv=False)
        elif event == "trial":
            assert engine.overflows(other, None) is False
        else:
            engine.release(weights=False, kv_cache=True)
            engine.restore_kv()
    assert run.finish() == alone and thrown_away > 3


def test_kept_kv_is_the_same_with_overlap_and_is_never_shared(folders):
    def updated(engine):
        run = Run(engine, BATCH[0]).step(7)
        assert (engine._stepper.overlapped is not None) == (engine.backend.max_overlap_rows > 0)
        swap(engine, load(engine, folders[1]), "0", 0, keep_kv=True)
        (samples,) = run.finish()
        assert all(sample.weight_versions[-1]["stale_kv"] for sample in samples)
        return samples

    engine = overlapping(folders[0])
    samples = updated(engine)
    assert samples == updated(overlapping(folders[0], threads=1))
    next_turn = rollout(BATCH[0].prompt_token_ids + samples[0].token_ids)
    assert generate(engine, next_turn) == generate(overlapping(folders[1]), next_turn)


def test_bits_do_not_depend_on_which_masks_are_late(folders, monkeypatch):
    batch = [constrained(regex=f"[a-{last} ]+", fields={"max_tokens": 30, "ignore_eos": True}) for last in "fmt"]
    expected, chance = Run(overlapping(folders[0], threads=1), *batch).finish(), random.Random(0)
    engine = overlapping(folders[0])
    slow_masks = engine._stepper._runner.slow_masks
    masks = slow_masks.masks

    def some_late(samples):
        bits, rows = masks(samples)
        return bits, {one: row for one, row in rows.items() if chance.random() < 0.7}

    monkeypatch.setattr(slow_masks, "masks", some_late)
    assert Run(engine, *batch).finish() == expected


def test_drafts_change_no_bit(folders, alone, monkeypatch):
    engine = overlapping(folders[0], threads=1, max_num_batched_tokens=64)
    plan, run, steps = engine._scheduler.plan, Run(engine, BATCH[0]), 0

    def plan_with_drafts(_drafts, **given):
        samples = engine._samples.by_sequence.items()
        rests = {
            one: alone[0][sample.key[1]].token_ids[len(one.tokens) - one.prompt_length :] for one, sample in samples
        }
        return plan({sequence: [*rest[:3], 3, 3] for sequence, rest in rests.items()}, **given)

    monkeypatch.setattr(engine._scheduler, "plan", plan_with_drafts)
    while engine.has_work:
        run.step()
        steps += 1
    assert run.samples() == alone[:1] and steps < 9


def test_scores_have_the_bits_of_the_draws(folders, alone):
    engine, one, sample = overlapping(folders[0], **TIGHT), BATCH[2], alone[2][1]
    generate(engine, one)
    assert rescored(engine, one, sample.token_ids) == sample.logprobs
    assert rescored(engine, one, sample.token_ids, 9) == sample.logprobs[9:]
    whole = rollout(one.prompt_token_ids + sample.token_ids, prompt_logprobs=0, max_tokens=1)
    assert Run(engine, BATCH[1], whole).finish()[1][0].prompt_scores["logprobs"][-14:] == sample.logprobs


def test_another_engine_continues_a_rollout_exactly(folders, alone):
    begun, second = Run(overlapping(folders[0], max_num_seqs=2), BATCH[0]).step(9), overlapping(folders[0])
    second.add("r0", BATCH[0], begun.samples()[0])
    chunks = begun.chunks["r0"]
    while second.has_work:
        chunks += step(second).get("r0", [])
    assert assemble(3, chunks) == alone[0]


@pytest.mark.parametrize("episodes", [1, 80])
def test_eight_turns_recompute_at_most_a_tenth_of_what_is_reusable(folders, episodes):
    engine, chance, reusable = start(folders[0], kernels="cpu"), random.Random(0), 0
    histories = [[] for _ in range(episodes)]
    for turn in range(8):
        reusable += sum(len(history) - 1 for history in histories if history)
        prompts = [
            history + chance.choices(range(300), k=chance.randint(10, 30) if turn else 60) for history in histories
        ]
        replies = Run(engine, *(rollout(prompt, max_tokens=chance.randint(10, 30)) for prompt in prompts)).finish()
        histories = [prompt + sample.token_ids for prompt, (sample,) in zip(prompts, replies, strict=True)]
    assert engine.stats().prefix_hit_tokens >= 0.9 * reusable
    assert replies[0] == generate(
        start(folders[0], kernels="cpu"), rollout(prompts[0], max_tokens=len(replies[0][0].token_ids))
    )
