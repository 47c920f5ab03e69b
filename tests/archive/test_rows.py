"""One row for each rollout, whose scores and health outlive its tokens."""

import shutil
import sqlite3
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator.archive import documents, health
from orchestrator.archive.query import Query
from orchestrator.archive.reader import Reader
from orchestrator.archive.scoring import Scoring
from orchestrator.archive.space import Space, default_bound
from orchestrator.protocol import json_pieces
from tests.archive.making import ended, listed, sample, scan, score, with_tokens

STUB = ended("a", samples=[sample([1], "0", "abort"), sample([2], "0", "stop")], request_id="reply", ended_at=1)


def continued(task_id, leg=1, **fields):
    return ended("a", task_id=task_id, leg=leg, **{"version": str(leg), "ended_at": 1 + leg} | fields)


def versions(reader, policy=None):
    with reader.snapshot() as db:
        return {row["version"]: row for row in health.changes(db, 0, policy)["versions"]}


@pytest.fixture
def writer(open_writer):
    return open_writer(2**20)


@pytest.mark.parametrize("later", [0, 40], ids=["with its tokens", "after its tokens were evicted"])
def test_a_continued_rollout_is_one_whole_row_that_counts_once(writer, reader, later):
    writer.add([STUB, ended("beside", length=2), *(ended(n, length=2000, version="other") for n in range(later))])
    score(writer, "a", {"early": [1, 3]})
    assert bool(reader.get("a").rollout.evicted) == bool(later)
    batch = [continued("b", samples=[sample([1, 3], "1", "abort"), STUB.samples[1]]), continued("c", 2, length=9)]
    for again in (batch, batch, [ended("next", version="other")], [STUB, *batch]):
        writer.add(again)
    score(writer, "c", {"reward": [0, 1]})

    rollout, scores = reader.get("reply")
    assert (rollout.id, rollout.pack(), scores) == ("a", batch[1].pack(), {"early": [1, 3], "reward": [0, 1]})
    assert listed(reader)[:2] == ["a", "beside"] and writer.usage().rollouts == len(listed(reader)) == later + 3
    assert listed(reader, version="2", sort="early") == ["a"]
    assert listed(reader, finish_reason="abort") == listed(reader, version="1") == []
    found = versions(reader)
    assert found.keys() == {"0", "2", "other"}
    assert {"rollouts": 1, "output_length": 2, "scores": {}}.items() <= found["0"].items()
    assert found["0"]["negative_logprob"] == pytest.approx((1 / 3 + 1 / 4) / 2)
    assert (found["2"]["rollouts"], found["2"]["output_length"]) == (1, 9)
    assert {name: one["mean"] for name, one in found["2"]["scores"].items()} == {"early": 2, "reward": 0.5}


def test_a_saved_stub_that_is_continued_again_takes_the_id_and_leaves_scores_with_their_tokens(writer, reader):
    writer.add([STUB, continued("b", 2, samples=STUB.samples), continued("c", ended_at=4, length=9)])
    score(writer, "a", {"reward": [0, 1]})
    writer.add([continued("the same tokens", ended_at=5, length=9)])
    assert [(one.task, scores) for one, scores in scan(reader)] == [("the same tokens", {"reward": [0, 1]})]
    writer.add([continued("other tokens", ended_at=6, length=7)])
    rows = [(one.id, len(one.samples[0].tokens), scores) for one, scores in scan(reader)]
    assert rows == [("a~1", 9, {"reward": [0, 1]}), ("a", 7, {})]


def test_a_continuation_that_fails_leaves_the_rollout_as_it_was(writer, reader):
    writer.add([STUB, continued("b", samples=[], error="died")])
    assert reader.get("a").rollout.pack() == STUB.pack() and reader.get("b").rollout.error == "died"
    writer.add([continued("c")])
    assert listed(reader, finish_reason="length") == ["a"]


def test_an_id_that_is_used_again_names_the_newer_rollout_and_both_are_kept(writer, reader):
    writer.add([ended("a", accepted_at=1, ended_at=2)])
    score(writer, "a", {"reward": [1, 1]})
    writer.add([ended("a", n=1, accepted_at=3, ended_at=4)])
    score(writer, "a", {"reward": [4]})
    assert [(one.id, scores["reward"]) for one, scores in scan(reader)] == [("a~1", [1, 1]), ("a", [4])]
    assert versions(reader)["0"]["scores"]["reward"]["mean"] == 2


def test_scores_that_come_after_the_tokens_have_gone_give_the_true_mean(open_writer, reader):
    writer = open_writer(2**22)
    for start in range(0, 400, 50):
        writer.add([ended(number, n=16, length=500) for number in range(start, start + 50)])
    assert writer.add_scores([Scoring(str(n), {"reward": [float(n < 100)] * 16}) for n in range(400)]) == [None] * 400
    assert versions(reader)["0"]["scores"]["reward"] == {"mean": 0.25, "samples": 6400, "tied_share": 1}
    assert 15 < len(with_tokens(reader)) < 40 and writer.usage().bytes <= 2**22

    old, new = (json_pieces.decode(b"".join(json_pieces.encode(documents.whole(reader.get(n))))) for n in ("0", "399"))
    assert (old["tokens_evicted"], new["tokens_evicted"], old["scores"]) == (True, False, {"reward": [1] * 16})
    assert {"length": 500, "token_ids": [], "finish_reason": "length"}.items() <= old["samples"][0].items()
    assert reader.summaries(Query(limit=1)).rollouts[0].tokens_evicted


def test_an_episode_counts_once_however_many_turns_it_has(writer, reader):
    writer.add([ended("short", n=1, episode="s"), *(ended(turn, n=1, episode="long") for turn in range(3))])
    score(writer, "s", {"reward": [0]})
    score(writer, "long", {"reward": [7]}, unanswered={"1"})
    writer.add([ended(3, n=1, episode="long"), ended(4, n=1, length=0, episode="long")])
    score(writer, "long", {"reward": [1]}, unanswered={"1"})
    assert [bool(reader.get(turn).scores) for turn in "0123"] == [True, False, True, True]
    assert versions(reader)["0"]["scores"]["reward"] == {"mean": 0.5, "samples": 2, "tied_share": None}


def test_default_names_the_default_policy_in_the_health(writer, reader):
    writer.add([ended(0), ended(1, version="1", policy="side", policy_id="x")])
    assert [list(versions(reader, name)) for name in ("default", "tiny", "side")] == [["0"], ["0"], ["1"]]


def test_every_commit_is_synced(writer):
    with writer.connection() as db:
        assert db.execute("PRAGMA synchronous").fetchone() == (2,)


def test_the_default_bound_follows_the_disk_and_evicts_nothing(path, monkeypatch):
    disk = SimpleNamespace(free=400 * 2**30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    assert default_bound(path) == 100 * 2**30
    path.parent.mkdir(parents=True)
    with path.open("wb") as sparse:
        sparse.truncate(2**32)
    disk.free = 2**20
    assert Space(sqlite3.connect(":memory:"), path, default_bound(path)).capacity == 2**32


@pytest.mark.skipif(not shutil.which("sqlite3"), reason="needs SQLite's command")
def test_the_documented_command_copies_a_busy_archive(open_writer, path):
    manual = (Path(__file__).parents[2] / "docs/how-to/archive.md").read_text()
    (command,) = (line for line in manual.splitlines() if line.startswith("sqlite3 "))
    writer, done = open_writer(), threading.Event()
    writer.add([ended(number, length=5000) for number in range(200)])

    def keep_writing():
        while not done.is_set():
            writer.add([ended(writer.usage().rollouts)])

    busy = threading.Thread(target=keep_writing)
    busy.start()
    try:
        subprocess.run(command, shell=True, cwd=path.parent, check=True, timeout=60)
    finally:
        done.set()
        busy.join()
    copied = with_tokens(Reader(path.with_name("copy.sqlite3")))
    assert len(copied) >= 200 and copied == list(map(str, range(len(copied))))
