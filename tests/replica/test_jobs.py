"""What a worker writes to a rollout's log, from the steps of a real engine."""

from orchestrator.protocol.log_reader import LogReader
from tests.engine import driving
from workers.replica import jobs as jobs_module
from workers.replica.jobs import Jobs
from workers.replica.messages import Job


def receive(jobs, name, log=None, lane="", **fields):
    rollout = driving.rollout(**fields)
    log = log or LogReader(rollout.n)
    jobs.receive(Job(name, name, rollout, lane, log.take_saved(), 0, False, log.counts["sampling_mask"]))


def step(jobs, logs, count):
    for _ in range(count):
        jobs.admit(None)
        jobs.step()
        for write in jobs.take_writes():
            logs[write.task_id].feed([write.entry])
        jobs.saved()


def test_a_job_waits_for_its_lane_and_its_tokens_name_that_lanes_run(model_a):
    engine, runs = driving.start(model_a), {}
    jobs, logs = Jobs(engine, runs), {"other": LogReader(1), "default": LogReader(1)}
    receive(jobs, "other", lane="lane", max_tokens=2, prompt_logprobs=0)
    receive(jobs, "default", max_tokens=4, prompt_logprobs=0)
    step(jobs, logs, 2)
    assert (logs["other"].lengths, logs["default"].lengths, jobs.refusals) == ({}, {0: 2}, {})
    jobs.leave_outside(runs, (), {})
    assert list(jobs.refusals) == ["other"]
    jobs.refusals.clear()
    weights = driving.load(engine, model_a)
    engine.assign("lane", weights, None, "7", 0, keep_kv=False)
    driving.swap(engine, weights, "0", 1, keep_kv=False)
    runs |= {"lane": 2, "": 1}
    step(jobs, logs, 2)
    other, default = (log.take()[0] for log in logs.values())
    assert other.weight_versions == [{"version": "7", "start": 0, "end": 2, "run": 2}]
    assert [(span["version"], span.get("run"), span["end"]) for span in default.weight_versions] == [
        ("0", None, 2),
        ("0", 1, 4),
    ]
    assert [log.prompt.run for log in logs.values()] == [2, 0] and not jobs


def test_masks_are_counted_for_redis_and_saved_at_once_beyond_the_limit(model_a, monkeypatch):
    monkeypatch.setattr(jobs_module, "MAX_MASK_IDS", 35)
    jobs, log, asked = Jobs(driving.start(model_a), {}), LogReader(2), {"top_k": 5, "return_sampling_mask": True}
    receive(jobs, "first", n=2, **asked)
    step(jobs, {"first": log}, 1)
    jobs.drop()
    receive(jobs, "moved", log, n=2, **asked)
    step(jobs, {"moved": log}, 1)
    assert [jobs.step(), jobs.step()] == [False, True]
    assert [write.masks for write in jobs.take_writes()] == [(25, 20)]
