"""Runs an engine the way a worker does."""

from collections import defaultdict

import numpy as np

from orchestrator.protocol.rollouts import Rollout
from orchestrator.settings import EngineSettings
from tests import plain_llama
from tests.engine.chunks import assemble, chunks_of
from tests.tiny import read_adapter, read_tensors
from workers.engine import Engine
from workers.engine.step_cost import StepCost


def start(folder, **settings):
    """Speculation is off unless it is asked for, so that a step gives each sample one token."""
    engine = Engine(EngineSettings(**{"device": "cpu", "speculation": "off", **settings}), folder)
    swap(engine, load(engine, folder), "0", 0, keep_kv=False)
    return engine


class FreeRows(StepCost):
    def relative(self, rows):
        return np.ones(len(rows))

    def note(self, *_):
        pass


def speculating(folder, **settings):
    """Start an engine that takes every row for free, so that its drafts do not depend on timing."""
    engine = start(folder, speculation="auto", **settings)
    engine._stepper._speculation.cost = FreeRows()
    return engine


def load(engine, folder):
    return engine.load(read_tensors(folder, engine.architecture))


def load_adapter(engine, folder):
    return engine.load_adapter(read_adapter(folder, engine.architecture))


def swap(engine, weights, version, commit, *, keep_kv):
    """Give the default lane these weights, and return its old ones."""
    return engine.assign("", weights, None, version, commit, keep_kv=keep_kv).weights


def step(engine):
    """Run a step of an engine whose rollouts are all in the default lane, and return its chunks by rollout."""
    return chunks_of(engine.step_columns())


def rollout(prompt=(5, 17, 99, 204, 31), **fields):
    return Rollout(**{"prompt_token_ids": list(prompt), "seed": 1, "max_tokens": 12, "ignore_eos": True, **fields})


class Run:
    """Rollouts in an engine, and the chunks that they have produced so far. A rollout's policy is its lane."""

    def __init__(self, engine, *rollouts):
        self.engine = engine
        self.rollouts, self.overflowed, self._lanes = [], [], {}
        self.chunks = defaultdict(list)
        for one in rollouts:
            self.add(one)

    def add(self, one):
        rollout_id, lane = f"r{len(self.rollouts)}", one.policy or ""
        self.engine.add(rollout_id, one, lane=lane)
        self.rollouts.append(one)
        self._lanes[rollout_id] = lane

    def step(self, count=1):
        for _ in range(count):
            output = self.engine.step_columns()
            self.overflowed += output.overflowed
            for rollout_id, chunks in chunks_of(output, self._lanes).items():
                self.chunks[rollout_id] += chunks
        return self

    def samples(self):
        return [assemble(one.n, self.chunks[f"r{index}"]) for index, one in enumerate(self.rollouts)]

    def finish(self):
        while self.engine.has_work:
            self.step()
        return self.samples()


def generate(engine, one):
    return Run(engine, one).finish()[0]


def expected_logprobs(folder, one, sample):
    """What the model in `folder` gives the sample's tokens, by the plain implementation."""
    rows = plain_llama.logprobs(folder, one.prompt_token_ids + sample.token_ids)[len(one.prompt_token_ids) - 1 :]
    return [row[token_id] for row, token_id in zip(rows, sample.token_ids, strict=False)]
