"""An archive that is off, broken, stuck or small. The test plays the worker."""

import shutil
from contextlib import closing

import pytest

from orchestrator.api.routes.archive_metrics import archive_metrics
from orchestrator.archive import health
from orchestrator.archive.database import archive_path
from orchestrator.archive.query import EpisodeQuery
from orchestrator.archive.reader import Reader
from orchestrator.archive.writer import Writer
from orchestrator.cli.status import render
from orchestrator.client.overview import overview
from orchestrator.errors import InvalidRequest, Unavailable
from orchestrator.ledger.fleet import Write
from orchestrator.protocol.episode_settings import EpisodeSettings
from tests.archive.making import ended, scan
from tests.checks import PROMPT, start
from tests.engine.chunks import Chunk
from tests.ledger.playing import entry, sync, take
from tests.logs import encode_chunks
from tests.scale.recipes import used_memory
from tests.stack import Stack, until

REWARD = {"reward": [1.0]}


def end(stack, entries=1, tokens=1, stream=False, tags=None, **claim_options):
    """Run a rollout whose log has this many entries, of this many tokens each."""
    client = stack.client
    handle = start(client, stream=stream, tags=tags)
    claim = take(stack, "worker", **claim_options)
    for index in range(entries):
        ending = "length" if index == entries - 1 else None
        chunk = Chunk(0, [index] * tokens, [-1.0] * tokens, [], "0", 0, finish_reason=ending)
        sync(stack, "worker", Write(claim.task_id, claim.claim_id, index, encode_chunks([chunk])))
    client.results.store(handle.id, client.results.outcome(claim), claim.claim_id)
    client.tickets.release(claim)
    return handle


def state(stack):
    return stack.client.status()["archive"]


def archived(stack):
    until(lambda: not state(stack)["backlog"])
    return {rollout.id: (rollout, scores) for rollout, scores in scan(Reader(archive_path(stack.data_dir)))}


def damage(stack):
    path = archive_path(stack.data_dir)
    until(lambda: state(stack)["bytes"])
    text = stack.folder / "text"
    text.write_text("This is no database. " * 100)
    for suffix in ("-wal", "-shm"):  # SQLite would read the old pages from these.
        path.with_name(path.name + suffix).unlink(missing_ok=True)
    text.replace(path)
    return until(lambda: state(stack)["error"])


def stall(stack):
    stalled = archive_path(stack.data_dir).with_name("stalled")
    stalled.touch()
    for path in stalled.parent.glob("rollouts.*"):  # The archiver then opens the file anew.
        path.unlink(missing_ok=True)
    return stalled


def for_long(stack):
    """Make it a minute since the archiver last took a rollout."""
    until(lambda: stack.redis.exists("regatta:backlog_wait"))
    stack.redis.hincrby("regatta:backlog_wait", "since", -60_000)


def repair(stack):
    archive_path(stack.data_dir).unlink()
    until(lambda: not state(stack)["error"])


@pytest.fixture(scope="module")
def _bare(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("bare"), models[0]) as stack:
        yield stack.start(
            0, {"archive_bytes": 2**20, "lease": 60, "module": "tests.coordinator.archive_feed.faulty_archive"}
        )


@pytest.fixture
def bare(_bare):
    yield _bare
    _bare.redis.config_set("maxmemory", 0)
    _bare.redis.delete("regatta:missed", "regatta:was_full")


def test_a_broken_archive_shows_its_fault_and_catches_up_when_it_is_repaired(bare):
    error = damage(bare)
    long, followed = end(bare, entries=16, tokens=1300), end(bare, stream=True)
    for handle in (long, followed):
        handle.discard()
    answer = bare.client.record_scores(long, REWARD)
    assert not answer["recorded"] and error in answer["reason"]
    shown = render(overview(bare.client), [0.0])
    assert "2 waiting" in shown and error in shown
    assert bare.redis.ttl(f"regatta:log:{followed.id}") == -1

    repair(bare)
    rollout, scores = archived(bare)[long.id]
    assert rollout.samples[0].tokens.token_ids.tolist() == long.result()["samples"][0]["token_ids"]
    assert scores == REWARD
    assert {"rollouts": 2, "backlog_bytes": 0, "missed": {}}.items() <= state(bare).items()
    assert not bare.redis.exists(f"regatta:log:{long.id}") and 0 < bare.redis.ttl(f"regatta:log:{followed.id}") <= 60


def test_an_ended_episode_can_be_read_for_as_long_as_it_waits_for_the_archive(bare):
    episodes, name = bare.client.episode_logs, "e" * 32
    damage(bare)
    episodes.create(name, EpisodeSettings(policy_id="", tags={"a": "b"}))
    episodes.end(name)
    bare.redis.delete(*(key for key in bare.redis.keys(f"*{name}") if bare.redis.ttl(key) > 0))  # A minute passes.
    assert episodes.read(name).settings.tags == {"a": "b"}
    repair(bare)
    archived(bare)
    assert Reader(archive_path(bare.data_dir)).episode(name).settings.tags == {"a": "b"}
    assert not bare.redis.keys(f"*{name}")


def test_an_ended_episode_reaches_the_archive_after_redis_has_evicted_other_keys(stack):
    episodes, name = stack.start(workers=0).client.episode_logs, "f" * 32
    damage(stack)
    episodes.create(name, EpisodeSettings(policy_id=""))
    episodes.end(name)
    stack.redis.set("regatta:damaged", 0)
    until(lambda: not stack.redis.exists("regatta:damaged"))
    archive_path(stack.data_dir).unlink()
    until(lambda: Reader(archive_path(stack.data_dir)).episodes(EpisodeQuery(episode=name)).rollouts)
    assert not state(stack)["missed"]


def test_an_archive_that_takes_no_rollout_still_shows_how_many_it_has(bare):
    count = len(archived(bare))
    with closing(Writer(archive_path(bare.data_dir), 2**20)) as writer:
        with writer.connection() as db:
            refusal = "WHEN NEW.id != 'own' BEGIN SELECT RAISE(ABORT, 'refused'); END"
            db.execute(f"CREATE TRIGGER refuse BEFORE INSERT ON rollouts {refusal}")
        end(bare)
        until(lambda: state(bare)["error"])
        writer.add([ended("own")])
    until(lambda: state(bare)["rollouts"] == count + 1)
    repair(bare)
    assert len(archived(bare)) == 1


def test_a_stuck_backlog_leaves_redis_its_memory_and_counts_what_it_misses(bare):
    damage(bare)
    bare.redis.config_set("maxmemory", used_memory(bare) + 4 * 2**20)
    handles = [end(bare)]
    for_long(bare)
    bare.redis.delete(f"celery-task-meta-{handles[0].id}")
    for _ in range(39):  # Together, their logs would fill Redis.
        handles.append(end(bare, tokens=8000))
        bare.redis.delete(f"celery-task-meta-{handles[-1].id}")
    before = state(bare)
    assert not bare.redis.exists("regatta:was_full")
    assert 0 < before["backlog"] == 40 - before["missed"]["redis_memory"] < 40

    bare.redis.config_set("maxmemory", 1)
    until(lambda: not state(bare)["backlog"])
    assert state(bare)["missed"] == {"redis_memory": 40}
    assert not bare.redis.exists(*(f"regatta:log:{handle.id}" for handle in handles))
    bare.redis.config_set("maxmemory", 0)
    assert "40 missed (redis_memory)" in render(overview(bare.client), [0.0])
    (missed,) = (one for one in archive_metrics(state(bare)) if one.name == "regatta_archive_missed")
    assert {one.labels["cause"]: one.value for one in missed.samples if one.value} == {"redis_memory": 40}
    repair(bare)
    assert "has missed it" in bare.client.record_scores(handles[0].id, REWARD)["reason"]


def test_a_rollout_that_is_too_large_or_has_lost_its_tokens_holds_up_no_other(bare):
    damage(bare)
    large, lost, good = end(bare, entries=10, tokens=10_000), end(bare), end(bare)
    bare.redis.delete(f"regatta:log:{lost.id}")
    repair(bare)
    assert archived(bare).keys() == {large.id, good.id}
    assert state(bare)["missed"] == {"lost": 1}
    assert bare.client.record_scores(large.id, REWARD)["recorded"]
    assert "has missed it" in bare.client.record_scores(lost.id, REWARD)["reason"]


def test_a_rollout_or_a_score_that_the_writer_fails_on_holds_up_no_other(bare):
    damage(bare)
    before, _, after = end(bare), end(bare, tags={"bug": ""}), end(bare)
    repair(bare)
    assert "the archiver failed" in bare.client.record_scores(before, REWARD | {"bug": [1.0]})["reason"]
    assert bare.client.record_scores(after, REWARD)["recorded"]
    assert {name: scores for name, (_, scores) in archived(bare).items()} == {before.id: {}, after.id: REWARD}
    assert (state(bare)["missed"], state(bare)["error"]) == ({"lost": 1}, None)
    with Reader(archive_path(bare.data_dir)).snapshot() as db:
        assert [(one["rollouts"], one["scores"].keys()) for one in health.newest(db)] == [(2, {"reward"})]


def test_a_rollout_that_is_aborted_with_an_impossible_id_holds_up_no_other(bare):
    task = bare.client.celery.send_task("regatta.generate", kwargs={"prompt_token_ids": [2**40], "tags": {"a": "b"}})
    bare.client.abort(abort_all=True)
    with pytest.raises(InvalidRequest, match="outside the vocabulary"):
        bare.client.handle(task.id).result()
    good = end(bare)
    kept = archived(bare)
    assert good.id in kept and kept[task.id][0].tags == {"a": "b"}


def test_a_rollout_that_times_out_is_archived_with_the_tokens_that_it_had(bare):
    handle = start(bare.client, tags={"a": "b"})
    sync(bare, "worker", entry(take(bare, "worker"), 0))
    bare.redis.zadd("regatta:deadlines", {handle.id: 0})
    handle.result()
    rollout, _ = archived(bare)[handle.id]
    assert rollout.tags == {"a": "b"}
    assert [(len(one.tokens), one.finish_reason, one.stop_reason) for one in rollout.samples] == [
        (1, "abort", "timeout")
    ]


def test_the_archive_notes_how_a_rollout_was_drawn(bare):
    handle = end(bare, compute_dtype="bfloat16")
    rollout, _ = archived(bare)[handle.id]
    assert (rollout.arithmetic, rollout.settings["logprobs_mode"]) == ("bfloat16", "processed_logprobs")


def test_a_disk_that_hangs_holds_up_no_operation_and_no_trainer(bare):
    archived(bare)
    stalled = stall(bare)
    handles = [end(bare) for _ in range(3)]
    bare.client.fleet.evict("worker", crashed=False)
    for handle in handles:
        assert "the archive is behind" in bare.client.record_scores(handle, REWARD)["reason"]
    assert bare.client.pause("keep")["paused"] and not bare.client.resume()["paused"]
    assert state(bare)["backlog"] == 3
    stalled.unlink()
    until(lambda: [scores for _, scores in archived(bare).values()] == [REWARD] * 3)


def test_a_coordinator_stops_on_a_disk_that_hangs_and_leaves_its_scores_to_the_next(stack):
    stack.start(0, {"module": "tests.stalled_disk", "lease": 60})
    until(lambda: state(stack)["bytes"])
    stalled = stall(stack)
    handle = end(stack)
    task = stack.client.submit("regatta.record_scores", {"id": handle.id, "scores": REWARD})
    until(lambda: stack.redis.sismember("regatta:held:coordinator", task.id))
    assert stack.coordinator.stop() == 0
    stalled.unlink()
    stack.start_coordinator()
    assert task.result()["recorded"] and archived(stack)[handle.id][1] == REWARD


def test_a_crash_between_the_commit_and_the_acknowledgement_archives_nothing_twice(stack):
    stack.start(0, {"module": "tests.dying_coordinator", "env": {"DIE_AT": "archived"}, "lease": 1})
    handle = end(stack)
    stack.coordinator.wait(60)
    assert Reader(archive_path(stack.data_dir)).get(handle.id) and state(stack)["backlog"] == 1
    until(lambda: not stack.client.snapshot().has_leader)
    assert "no coordinator" in stack.client.record_scores(handle, REWARD)["reason"]
    stack.start_coordinator()
    until(lambda: archived(stack)[handle.id][1] == REWARD)
    assert (state(stack)["rollouts"], state(stack)["missed"]) == (1, {})


def test_a_backlog_holds_up_new_work_in_a_full_redis_and_misses_nothing(stack):
    stack.start(0, {"lease": 60}).coordinator.stop()
    handles = [end(stack, tokens=8000) for _ in range(40)]
    stack.redis.delete(*(f"celery-task-meta-{handle.id}" for handle in handles))
    stack.redis.config_set("maxmemory", used_memory(stack) - 2**20)
    with pytest.raises(Unavailable, match="out of memory"):
        start(stack.client)
    assert "scores are queued" in stack.client.record_scores(handles[0], {"reward": 0}, wait=False)["reason"]
    assert not stack.client.record_scores(handles[0], REWARD)["recorded"]
    stack.start_coordinator()
    until(lambda: archived(stack)[handles[0].id][1] == REWARD)
    assert len(archived(stack)) == 40 and not state(stack)["missed"]
    start(stack.client).cancel()


def test_scores_that_wait_outlive_their_coordinator_and_their_deadline(stack):
    stack.start(0, {"lease": 2})
    damage(stack)
    broken, late, unfinished = end(stack), end(stack), start(stack.client)
    for handle in (broken, unfinished):
        for reward in (0, 1):
            assert "wait in Redis" in stack.client.record_scores(handle, {"reward": reward})["reason"]
    stack.coordinator.destroy()
    for reward, timeout in ((0, 0.001), (0.5, 0.002), (1, 600)):
        stack.client.submit(
            "regatta.record_scores", {"id": late.id, "scores": {"reward": [reward]}, "timeout": timeout}
        )
    archive_path(stack.data_dir).unlink()
    stack.start_coordinator()
    until(lambda: [scores for _, scores in archived(stack).values()] == [REWARD] * 2)
    unfinished.cancel()
    until(lambda: [scores for _, scores in archived(stack).values()] == [REWARD] * 3)
    until(lambda: not stack.redis.keys("regatta:*scores*"))


def test_an_archive_that_is_turned_off_keeps_nothing(stack):
    stack.start(0, {"lease": 60}).coordinator.stop()
    stack.redis.hdel("regatta:config", "archive_bytes")  # So it is after an upgrade, until a coordinator leads.
    end(stack)
    shutil.rmtree(archive_path(stack.data_dir).parent, ignore_errors=True)
    stack.start_coordinator(archive_bytes=0)
    until(lambda: not state(stack)["backlog"] and not stack.redis.keys("regatta:ticket:*"))
    handle = end(stack)
    assert handle.result()["prompt_token_ids"] == PROMPT
    task = stack.client.submit("regatta.record_scores", {"id": handle.id, "scores": REWARD})
    for answer in (stack.client.record_scores(handle, REWARD), task.result()):
        assert not answer["recorded"] and "--archive-bytes 0" in answer["reason"]
    left = ("backlog", "log:*", "ended:*", "missed_ids", "archive", "policy_health")
    assert not [key for pattern in left for key in stack.redis.keys(f"regatta:{pattern}")]
    assert not archive_path(stack.data_dir).parent.exists()
    assert state(stack)["missed"] == {"turned_off": 1}
