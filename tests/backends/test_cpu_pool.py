"""An idle pool touches the blocks that will be used next. Touching writes zeros, which is how these tests see it."""

import random
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.engine.driving import Run, rollout, start
from tests.stack import until
from workers.backends.cpu import pool as pools
from workers.backends.cpu.pool import Pool

BLOCK_WORDS = 256


def marked_pool(num_blocks):
    pool = Pool(num_blocks, [BLOCK_WORDS] * 3)
    pool.blocks = pool.words.reshape(3, num_blocks, BLOCK_WORDS)
    pool.blocks[:] = 1
    return pool


def is_touching():
    return any(thread.name == "pool" for thread in threading.enumerate())


@pytest.mark.parametrize(("used", "most", "touched"), [(5, 100, 5), (30, 100, 10), (20, 4, 4), (40, 100, 0)])
def test_as_many_blocks_are_touched_as_were_used_up_to_a_limit(monkeypatch, used, most, touched):
    pool = marked_pool(40)
    monkeypatch.setattr(pools, "_MOST_AHEAD", most * pool.blocks[:, 0].nbytes)
    pool.use(used - 1)
    pool.rest()
    until(lambda: not is_touching())
    expected = np.ones_like(pool.blocks)
    expected[:, used : used + touched] = 0
    np.testing.assert_array_equal(pool.blocks, expected)


def test_touching_never_changes_what_a_step_wrote(monkeypatch):
    monkeypatch.setattr(pools, "_QUIET", 0)
    monkeypatch.setattr(pools, "_PIECE", 1)
    pool, used, chance = marked_pool(600), 0, random.Random(0)
    while used < 500:
        first, used = used, used + chance.randint(1, 5)
        pool.use(used - 1)
        pool.blocks[:, first:used] = 2
        pool.rest()
        time.sleep(chance.uniform(0, 0.002))
    until(lambda: not is_touching())
    assert (pool.blocks[:, :used] == 2).all() and not pool.blocks[:, used:].any()


def test_a_closed_pool_is_left_alone(monkeypatch):
    monkeypatch.setattr(pools, "time", SimpleNamespace(monotonic=lambda: 0.0, sleep=time.sleep))  # It is never idle.
    pool = marked_pool(40)
    pool.use(9)
    pool.rest()
    assert is_touching()
    pool.close()
    assert not is_touching() and pool.blocks.all()


def test_a_step_in_the_middle_of_a_piece_leaves_no_layer_out(monkeypatch):
    monkeypatch.setattr(pools, "_QUIET", 0)
    pool, last_blocks = marked_pool(100), [14]

    def step_between_layers(_seconds):
        if last_blocks:
            pool.use(last_blocks.pop())
            pool.rest()

    monkeypatch.setattr(pools, "time", SimpleNamespace(monotonic=time.monotonic, sleep=step_between_layers))
    pool.use(9)
    pool.rest()
    until(lambda: not is_touching())
    assert not pool.blocks[:, 15:30].any() and pool.blocks[:, 30:].all()


def test_touching_ends_before_the_interpreter_does():
    code = """
import atexit, threading
from workers.backends.cpu.pool import Pool
pool = Pool(40, [256] * 3)
pool.use(9)
pool.rest()
pool.use(9)  # This step never ends, so there is always more to touch.
atexit.register(lambda: print([thread.name for thread in threading.enumerate()]))
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True, timeout=60)
    assert output == "['MainThread']\n"


def test_an_engine_is_idle_although_it_has_queued_the_draws_of_a_step_that_no_sample_needs(model_a):
    engine = start(model_a, threads=2)
    Run(engine, rollout(presence_penalty=1)).finish()
    assert engine._stepper.overlapped is not None
    until(lambda: not is_touching())
