"""A sample whose masks are slow sits out steps. Nobody else waits for it, and nobody's bits change."""

import random
import threading

import pytest

from orchestrator.text import grammars
from tests.engine.driving import Run, generate, load, rollout, start, swap
from tests.engine.test_constraints import constrained, mixed
from tests.engine.test_rescoring import question
from workers.engine import slow_masks

AMBIGUOUS = "start: e\ne: e e | /[a-z ]/"


def ambiguous(**fields):
    return constrained(grammar=AMBIGUOUS, fields={"ignore_eos": True} | fields)


@pytest.fixture
def gate(monkeypatch):
    """Masks in the background wait while this is clear."""
    opened, fill_masks = threading.Event(), grammars.Grammars.fill_masks

    def gated(*given):
        assert threading.current_thread() is threading.main_thread() or opened.wait(60)
        return fill_masks(*given)

    monkeypatch.setattr(grammars.Grammars, "fill_masks", gated)
    yield opened
    opened.set()


def test_an_ambiguous_grammar_is_set_apart_and_others_draw_in_every_step(model_a, gate):
    engine = start(model_a)
    others = [rollout(max_tokens=500), constrained(regex="[a-t ]+", fields={"max_tokens": 500, "ignore_eos": True})]
    run = Run(engine, ambiguous(n=16, max_tokens=500), *others).step(500)
    slow, *quick = run.samples()
    assert {sample.finish_reason for samples in quick for sample in samples} == {"length"}
    assert {sample.finish_reason for sample in slow} == {None}
    assert max(len(sample.token_ids) for sample in slow) < 450

    # Another engine does not follow such a sample's tokens in a step either.
    moved = Run(start(model_a), rollout())
    moved.engine.add("slow", ambiguous(n=16, max_tokens=500), slow)
    assert moved.step(12).samples()[0][0].finish_reason == "length"

    gate.set()
    drawn = len(run.chunks["r0"])
    while len(run.chunks["r0"]) == drawn:
        run.step()
    moved.engine.drop("slow")
    engine.drop("r0")
    assert not engine.has_work and not engine.stats().kv_blocks_used


def test_an_audit_waits_alone_for_its_masks(model_a, gate):
    engine, one = start(model_a), ambiguous(n=1, max_tokens=20)
    gate.set()
    (sample,) = generate(engine, one)
    gate.clear()
    asked = question(one, sample.token_ids)
    run = Run(engine, asked, asked, rollout()).step(12)
    assert run.samples()[2][0].finish_reason == "length" and engine.stats().waiting == 2

    dropped, future = list(engine._stepper._runner.slow_masks.audits.values())[1]
    engine.drop("r1")
    swap(engine, load(engine, model_a), "0", 0, keep_kv=False)
    gate.set()
    assert run.finish()[0][0].prompt_scores["logprobs"][1:] == sample.logprobs
    assert future.result() is None and not dropped._masks


@pytest.mark.parametrize("seed", range(3))
def test_bits_do_not_depend_on_which_masks_are_late(model_a, monkeypatch, seed):
    dead_end = constrained(regex="ab", fields={"allowed_token_ids": [ord("a") + 3]})
    batch = [*mixed(), ambiguous(max_tokens=30, prompt_logprobs=1), dead_end, constrained(choice=["a", "the"])]
    reference, rng = start(model_a), random.Random(seed)
    expected = [generate(reference, one) for one in batch]

    crowded = start(model_a, block_size=4, num_kv_blocks=70, max_model_len=220, max_num_batched_tokens=16 << 2 * seed)
    masks, run, was_held = crowded._stepper._runner.slow_masks, Run(crowded, *batch), False
    monkeypatch.setattr(slow_masks, "_IDLE_WAIT", 0.001)
    while crowded.has_work:
        for one in masks._allowed.values():
            if one.cursor and rng.random() < 0.05:
                masks._debts[one.cursor.lexer] = rng.choice([0, 0.001])
                masks._set_apart(one.cursor.lexer)
        if rng.random() < 0.05:
            masks._watched_steps = 2
        if rng.random() < 0.02:
            swap(crowded, load(crowded, model_a), "0", 0, keep_kv=False)
        run.step()
        was_held |= bool(masks._jobs)
    assert was_held and run.samples() == expected
