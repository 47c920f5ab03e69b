"""Routed experts, from an engine through its logs, against the decoder in NumPy."""

from collections import defaultdict

import numpy as np
import pytest

from orchestrator.protocol.columns import BASIC
from orchestrator.protocol.log_reader import LogReader
from tests.engine.driving import load, rollout, start, swap
from tests.experts import chosen, expected_rows
from tests.tiny import write_tiny_model
from workers.replica.jobs import Jobs
from workers.replica.messages import Job

PROMPT = list(range(40, 63))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By label. The first layer is dense."""
    made = tmp_path_factory.mktemp("experts")
    return {str(seed): write_tiny_model(made / str(seed), seed, model_type="ernie4_5_moe") for seed in range(2)}


def asking(prompt=PROMPT, **fields):
    return rollout(prompt, return_routed_experts=True, **fields)


class Worker:
    """A rollout's id is its index, and its policy is its lane."""

    def __init__(self, engine, *rollouts):
        self.rollouts, self.logs = [], defaultdict(list)
        self.engine, self.jobs = engine, Jobs(engine, {"1": 0})
        self.add(*rollouts)

    def add(self, *rollouts):
        for one in rollouts:
            self.rollouts.append(one)
            self._receive(len(self.rollouts) - 1)
        return self

    def move(self, engine):
        self.jobs.drop()
        self.engine, self.jobs = engine, Jobs(engine, {})
        for index in range(len(self.rollouts)):
            self._receive(index)
        return self

    def _receive(self, index):
        one, name = self.rollouts[index], str(index)
        (log := LogReader(one.n, BASIC)).feed(self.logs[name])
        self.jobs.receive(Job(name, name, one, one.policy or "", log.take_saved(), len(self.logs[name]), False))
        self.jobs.admit(None)

    def step(self, count=1000):
        for _ in range(count):
            if self.engine.has_work:
                self.jobs.step()
                for write in self.jobs.take_writes():
                    self.logs[write.task_id].append(write.entry)
                self.jobs.saved()
        return self

    def samples(self, index):
        (log := LogReader(self.rollouts[index].n)).feed(self.logs[str(index)])
        assert not log.unfinished
        return [
            {name: values.tolist() for name, values in tokens.columns.items()} | {"weight_versions": spans}
            for tokens, spans, *_ in log.take().values()
        ]

    def check(self, folders):
        self.step()
        for index, one in enumerate(self.rollouts):
            for sample in self.samples(index):
                rows = expected_rows(folders, one.prompt_token_ids, sample, one.routed_experts_start)
                assert sample.get("routed_experts") == (rows if one.return_routed_experts else None)
        return self


@pytest.fixture
def begin(kernels, folders):
    """With two threads, the cpu back end overlaps its steps."""
    return lambda folder=folders["0"], **settings: start(folder, kernels=kernels, threads=2, block_size=4, **settings)


def test_rows_survive_forks_chunks_and_prefix_hits(begin, folders):
    engine = begin(max_num_batched_tokens=9, max_num_seqs=6)
    starts = [asking(routed_experts_start=at, max_tokens=3) for at in (5, len(PROMPT) - 1, len(PROMPT))]
    worker = Worker(engine, rollout(PROMPT), asking(n=3), asking([*PROMPT[:13], 7]), *starts, asking([9], max_tokens=1))
    worker.check(folders)
    assert worker.samples(0)[0]["logprobs"] == pytest.approx(worker.samples(1)[0]["logprobs"], abs=1e-4)
    assert {row[0][0] for row in worker.samples(1)[0]["routed_experts"]} == {-1}
    # The last sample is a fork, so the block in which its prompt ends began as a copy.
    hits, longer = engine.stats().prefix_hit_tokens, [*PROMPT, *worker.samples(1)[2]["token_ids"]]
    worker.add(asking(longer)).step().add(asking(longer, prompt_logprobs=1)).check(folders)
    assert engine.stats().prefix_hit_tokens - hits >= 32


def test_rows_survive_preemption_and_the_reuse_of_blocks(begin, folders):
    engine = begin(num_kv_blocks=14, max_model_len=48, max_num_batched_tokens=16)
    others = [asking(range(first, first + 9), max_tokens=20) for first in (70, 80, 90)]
    Worker(engine, asking(n=3, max_tokens=20), rollout(PROMPT), *others).check(folders)
    assert engine.stats().preemptions > 1


def test_an_update_and_a_move_replace_no_saved_row(begin, folders):
    engine = begin(max_num_seqs=2)
    worker = Worker(engine, asking(n=4)).step(4)
    swap(engine, load(engine, folders["1"]), "1", 1, keep_kv=False)
    worker.step(3).move(begin(max_num_seqs=3)).check(folders)
    labels = [[span["version"] for span in sample["weight_versions"]] for sample in worker.samples(0)]
    assert labels == [["0", "1", "0"], ["0", "1", "0"], ["0"], ["0"]]

    worker = Worker(engine, asking(n=4)).step(2)
    swap(engine, load(engine, folders["0"]), "0", 2, keep_kv=False)
    first, *_, last = worker.check(folders).samples(0)
    assert first["routed_experts"][: len(PROMPT)] != last["routed_experts"][: len(PROMPT)]


def test_kept_kv_keeps_its_rows(begin, folders):
    engine = begin(max_num_batched_tokens=8)
    worker = Worker(engine, asking()).step(1)
    swap(engine, load(engine, folders["1"]), "1", 1, keep_kv=True)
    rows = worker.step().samples(0)[0]["routed_experts"]
    old = chosen(folders["0"], PROMPT).tolist()
    assert len(rows) == len(PROMPT) + 11 and rows[:8] == old[:8] and rows[8 : len(old)] != old[8:]


def test_a_step_that_is_thrown_away_leaves_the_rows_of_its_blocks(begin, folders):
    engine = begin(max_num_batched_tokens=8)
    worker = Worker(engine, asking()).step(1)
    engine.drop("0")
    Worker(engine, asking()).check(folders)
    assert engine.stats().prefix_hit_tokens >= 8 and not worker.logs["0"]


def test_several_bases_share_a_step(begin, folders):
    engine = begin()
    engine.assign("1", load(engine, folders["1"]), None, "1", 0, keep_kv=False)
    worker = Worker(engine, asking(n=2), rollout(PROMPT, policy="1", max_tokens=3)).step(1)
    worker.add(asking(n=2, policy="1"), asking([4, 5, 6], max_tokens=2)).check(folders)
    worker.add(asking([*PROMPT, *worker.samples(2)[1]["token_ids"]], policy="1")).check(folders)


def test_drafts_give_only_the_rows_of_accepted_tokens(begin, folders, monkeypatch):
    engine = begin()
    drawn, plan = Worker(engine, asking()).step().samples(0)[0]["token_ids"], engine._scheduler.plan

    def plan_with_drafts(_drafts, **options):
        sequences = engine._samples.by_sequence
        return plan({one: [*drawn[len(one.tokens) - one.prompt_length :][:2], 3, 3] for one in sequences}, **options)

    monkeypatch.setattr(engine._scheduler, "plan", plan_with_drafts)
    worker = Worker(engine, asking(cache_salt="drafts"), asking([8, 9])).check(folders)
    assert len(worker.logs["0"]) < 6


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "gpt_oss"])
def test_rows_survive_a_random_run_with_recurrent_states_or_windows(begin, tmp_path, model_type):
    folders = {str(seed): write_tiny_model(tmp_path / str(seed), seed, model_type=model_type) for seed in range(2)}
    engine = begin(folders["0"], num_kv_blocks=14, max_model_len=48, max_num_batched_tokens=11, max_num_seqs=5)
    worker, random = Worker(engine), np.random.default_rng(0)
    for commit in range(1, 13):
        length, n = random.integers([1, 1], [len(PROMPT), 4]).tolist()
        worker.add(asking(PROMPT[:length], n=n, max_tokens=14, seed=commit, routed_experts_start=length % 3))
        worker.step(random.integers(6))
        if commit % 4 == 0:
            label = str(commit // 4 % 2)
            swap(engine, load(engine, folders[label]), label, commit, keep_kv=False)
    worker.check(folders)
    assert engine.stats().preemptions and engine.stats().prefix_hit_tokens


def test_a_group_stores_its_prompt_once_and_those_that_do_not_ask_cost_nothing(begin):
    engine = begin(max_num_seqs=4)
    plain = Worker(engine, rollout(range(200), n=8, max_tokens=1)).step()
    assert engine._experts._blocks is None
    asked = Worker(engine, asking(range(200), n=8, max_tokens=1)).step()
    extra = sum(map(len, asked.logs["0"])) - sum(map(len, plain.logs["0"]))
    assert 200 * 9 < extra < 2 * 200 * (9 + 15)
