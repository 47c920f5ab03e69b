"""Groups that are split and sequences that move give what one roomy worker gives, and urgent rollouts pass others."""

import random
from collections import Counter
from socket import gethostname

import httpx
import pytest
from celery import Celery

from tests.checks import await_progress, start, without_id
from tests.ledger.playing import holders
from tests.stack import Stack, free_port, until
from tests.tiny import write_tiny_adapter

SLOTS = 4
FEATURES = [
    {},
    {"top_k": 5, "return_sampling_mask": True, "logprobs": 2},
    {"prompt_logprobs": 1, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"structured_outputs": {"regex": "([0-4][5-9]){5,20}"}, "ignore_eos": False},
    {"stop_token_ids": list(range(3, 12)), "min_tokens": 3},
]


@pytest.fixture(scope="module")
def _pair(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("placement"), models[0]) as stack:
        yield stack.start(workers=2, max_num_seqs=SLOTS, num_kv_blocks=40, block_size=4)


@pytest.fixture
def pair(_pair):
    yield _pair
    _pair.reset()
    assert not [process.log_path.name for process in _pair.processes if "Traceback" in process.log()]


def drawn(result):
    """A version has another label in each fleet."""
    samples = [sample | {"weight_versions": None} for sample in result["samples"]]
    scores = result.get("prompt_logprobs")
    return without_id(result) | {"samples": samples, "prompt_logprobs": scores and scores["logprobs"]}


def await_split(stack, handle):
    until(lambda: len(set(holders(stack, handle.id).values())) == 2)
    await_progress(stack.client, handle)


def test_splitting_and_moving_change_no_bit(pair, fleet):
    chance = random.Random(27)
    for features in FEATURES:
        asked = [
            {"prompt": chance.choices(range(3, 200), k=chance.randint(1, 30)), "max_tokens": chance.randint(20, 60)}
            | {"n": n, "seed": chance.getrandbits(32), "priority": chance.randint(-1, 1), **features}
            for n in (chance.randint(SLOTS + 1, 3 * SLOTS), chance.randint(1, SLOTS))
        ]
        placed, whole = ([start(stack.client, **one) for one in asked] for stack in (pair, fleet))
        assert [drawn(one.result(60)) for one in placed] == [drawn(one.result(60)) for one in whole]
    parts = sum(write[0] == b"HINCRBY" and write[2] == b"parts_made" for write in pair.redis_writes())
    assert parts >= 3 * len(FEATURES)


def test_an_episodes_priority_wins_over_its_agents(fleet, http):
    episode = http.post("/v1/episodes", json={"priority": -3}).json()
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "priority": 7, "return_token_ids": True}
    (choice,) = http.post(episode["base_url"] + "/chat/completions", json=body).json()["choices"]
    key = f"regatta:ticket:{choice['task_id']}".encode()
    assert [write[3] for write in fleet.redis_writes() if write[:3] == [b"HSET", key, b"rank"]] == [b"-3"]
    assert fleet.client.end_episode(episode["id"])["priority"] == -3


def test_sequences_that_wait_for_kv_move_to_an_idle_worker(pair, fleet):
    pair.steer("slow")
    handle = start(pair.client, 70, n=SLOTS, seed=1)
    await_split(pair, handle)
    pair.reset_faults()
    assert drawn(handle.result(60)) == drawn(start(fleet.client, 70, n=SLOTS, seed=1).result(60))


@pytest.mark.parametrize("mode", ["keep", "wait", "abort"])
def test_a_split_rollout_is_paused_and_goes_on(pair, fleet, mode):
    pair.steer("slow")
    handle = start(pair.client, 30, n=3 * SLOTS, seed=2)
    await_split(pair, handle)
    pair.client.pause(mode)
    pair.reset_faults()
    assert pair.client.tickets.has_ended(handle.id) or mode != "wait"
    pair.client.resume()
    result = pair.client.continue_rollout(handle.result(60))
    assert drawn(result) == drawn(start(fleet.client, 30, n=3 * SLOTS, seed=2).result(60))


def test_flower_shows_one_task_however_it_was_split_passed_or_ended(pair):
    client, port = pair.client, free_port()
    process = pair.start_role("flower", flower_port=port)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as flower:

        def shown(handle, state):
            return until(
                lambda: (task := flower.get("/api/tasks").json().get(handle.id, {})).get("state") == state and task
            )

        until(lambda: client.resume() and "regatta.resume" in flower.get("/api/tasks").text, interval=0.2)
        pair.steer("slow")
        split = start(client, 20, n=256)
        await_split(pair, split)
        first_seen = shown(split, "STARTED")
        passed, urgent = start(client, 1, priority=1), start(client, 1, priority=-1)
        shown(urgent, "SUCCESS")
        pair.steer("slow", on=False)
        ended = shown(split, "SUCCESS")
        assert ended["started"] == first_seen["started"] < shown(urgent, "SUCCESS")["started"]
        assert ended["runtime"] > shown(urgent, "SUCCESS")["succeeded"] - ended["started"]
        assert shown(passed, "SUCCESS")["started"] > shown(urgent, "SUCCESS")["started"]
        pair.steer("slow")
        aborted = start(client, 100, n=64)
        await_split(pair, aborted)
        aborted.cancel()
        shown(aborted, "SUCCESS")
        counts = Counter()
        for line in flower.get("/metrics").text.splitlines():
            if line.startswith('flower_events_total{task="regatta.generate"'):
                counts[line.split('"')[3]] += float(line.split()[-1])
    process.stop()
    assert counts == {f"task-{kind}": 4 for kind in ("received", "started", "succeeded")}


def test_celery_lists_a_rollout_once_on_a_worker_and_terminates_it_after_a_part_there_has_ended(pair):
    pair.steer("slow")
    handle, seen = start(pair.client, 10, n=1024), set()

    def has_outlived_a_part():
        """Urgent rollouts make each worker give samples back, which it then claims again beside its earlier part."""
        start(pair.client, 1, priority=-1).result(60)
        parts = holders(pair, handle.id)
        seen.update(parts.items())
        return len({worker for claim_id, worker in seen if claim_id not in parts}) == len(set(parts.values())) == 2

    until(has_outlived_a_part)
    with Celery(broker=pair.redis_url, backend=pair.redis_url, set_as_current=False) as app:
        workers = [f"worker-{process.pid}@{gethostname()}" for process in pair.workers]
        inspect = app.control.inspect(workers, timeout=30)
        until(lambda: [[one["id"] for one in tasks] for tasks in inspect.active().values()] == [[handle.id]] * 2)
        assert all(handle.id in found for found in inspect.query_task(handle.id).values())
        app.control.revoke(handle.id, terminate=True)
        until(lambda: app.AsyncResult(handle.id).state == "REVOKED" and not pair.total("running"))
        until(lambda: not any(inspect.active().values()))


@pytest.mark.parametrize("urgent", [{"priority": -1}, {"policy": "other"}])
def test_samples_that_workers_hold_but_have_not_started_stand_in_nobodys_way(pair, models, tmp_path, urgent):
    if "policy" in urgent:
        pair.client.update_weights(write_tiny_adapter(tmp_path / "adapter", models[0], 0), policy="other")
    pair.steer("slow")
    flood = [start(pair.client, 30, n=64) for _ in range(3)]
    until(lambda: pair.total("running") == 2 * SLOTS)
    start(pair.client, 1, **urgent).result(60)
    pair.client.pause("abort")
    samples = [sample for handle in flood for sample in handle.result(60)["samples"]]
    assert sum(bool(sample["token_ids"]) for sample in samples) < 48
