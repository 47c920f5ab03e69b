"""With more than one thread, the cpu back end runs a small step while the engine records the one before it."""

import gc
import threading
import weakref

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.engine.driving import Run, generate, load, rollout, start, swap
from tests.stack import until
from workers.backends.cpu import program


@pytest.mark.parametrize(("threads", "samples", "started"), [(2, 1, 4), (3, 32, 4), (2, 33, 3), (1, 1, 3)])
def test_only_small_steps_on_several_threads_are_overlapped(model_a, monkeypatch, threads, samples, started):
    engine, batches = start(model_a, threads=threads), []
    run = engine.backend.run
    monkeypatch.setattr(engine.backend, "run", lambda batch, *more: batches.append(batch) or run(batch, *more))
    Run(engine, rollout(n=samples)).step(3)
    assert len(batches) == started


def test_nothing_is_overlapped_while_staged_weights_wait(model_a, model_b):
    engine = start(model_a, threads=2)
    going = Run(engine, rollout()).step()
    staged = load(engine, model_b)
    assert going.step().engine._stepper.overlapped is None
    del staged  # The update has failed.
    assert going.step().engine._stepper.overlapped is not None
    staged = load(engine, model_b)
    swap(engine, staged, "1", 1, keep_kv=True)
    assert going.step().engine._stepper.overlapped is not None


def test_a_prompt_is_not_overlapped_since_a_swap_would_wait_for_it(model_a):
    engine = start(model_a, threads=2)
    going = Run(engine, rollout()).step(3)
    engine.add("late", rollout(range(100)))
    assert going.step().engine.stats().waiting == 1
    assert going.step().chunks["late"]


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(
    steps=st.integers(1, 9),
    event=st.sampled_from(["keep", "recompute", "sleep", "drop"]),
    block_size=st.sampled_from([1, 3, 16]),
    budget=st.sampled_from([8, 11, 512]),
    threads=st.integers(2, 4),
)
def test_whatever_interrupts_it_the_samples_are_those_of_one_thread(
    model_a, model_b, steps, event, block_size, budget, threads
):
    # Which part of a prompt keeps the old weights' KV depends on how far its prefill had got.
    assume(event != "keep" or budget == 512 or steps > 4)

    def run(threads):
        engine = start(model_a, threads=threads, block_size=block_size, max_num_batched_tokens=budget)
        going = Run(engine, rollout(n=2, max_tokens=4), rollout(range(7, 30), n=3, logprobs=2)).step(steps)
        if event == "sleep":
            engine.release(weights=False, kv_cache=True)
            engine.restore_kv()
        elif event == "drop":
            engine.drop("r0")
        else:
            swap(engine, load(engine, model_b), "1", 1, keep_kv=event == "keep")
        return going.finish()

    assert run(threads) == run(1)


def test_a_rollout_that_comes_to_an_idle_engine_draws_in_the_first_step(model_a):
    engine = start(model_a, threads=2)
    generate(engine, rollout())
    (sample,) = Run(engine, rollout()).step().samples()[0]
    assert len(sample.token_ids) == 1


def test_an_overlapped_step_keeps_its_weights_alive_when_its_engine_is_dropped(model_a):
    engine, held = start(model_a, threads=2), threading.Event()
    engine.backend.workspace.team._helpers.submit(held.wait, 60)
    Run(engine, rollout()).step()
    weights = weakref.ref(engine.lanes[""].weights)
    del engine
    gc.collect()
    assert weights() is not None
    held.set()
    until(lambda: weights() is None)


def test_a_program_that_no_one_waits_for_keeps_its_memory_until_it_has_run():
    team, jobs, held = program.ThreadTeam(2), program.Program(), threading.Event()
    source, target = np.arange(100, dtype=np.float32), np.zeros(100, np.float32)
    jobs.add(program.COPY, 1, target.ctypes.data, source.ctypes.data, 0, 100)
    team._helpers.submit(held.wait, 60)
    team.start(jobs, 0, 0, source)
    source = weakref.ref(source)
    assert source() is not None
    held.set()
    until(lambda: source() is None)
    assert target.tolist() == list(range(100))
