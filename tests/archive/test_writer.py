"""What the archive keeps, within which bytes, and what a fault does to it."""

import math
import resource
import shutil
import sqlite3
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from orchestrator.archive import database, health, space
from orchestrator.archive.database import ArchiveUnavailable, disk_bytes
from orchestrator.archive.query import Query
from orchestrator.archive.reader import Reader
from orchestrator.errors import InvalidRequest, NotFound
from tests.archive.making import ended, listed, sample, score, with_tokens


@pytest.fixture
def witness(monkeypatch):
    """Notes each change to the health inside the writer's transaction, and fails once on the rollout `fault`."""
    witness = SimpleNamespace(fault=None)

    def add(db, rollout, max_bytes):
        db.execute("INSERT INTO seen VALUES (?)", (rollout.id,))
        if rollout.id == witness.fault:
            witness.fault = None
            raise OSError("No space left on device")

    def score(db, heading, name, old, new):
        db.execute("INSERT INTO seen VALUES (?)", (f"{heading.id} {name} {old} {new}",))

    monkeypatch.setattr(health, "prepare", lambda db, _: db.execute("CREATE TABLE IF NOT EXISTS seen (note)"))
    monkeypatch.setattr(health, "add", add)
    monkeypatch.setattr(health, "score", score)
    return witness


def notes(writer):
    with writer.connection() as db:
        return [note for (note,) in db.execute("SELECT note FROM seen")]


def test_a_rollout_comes_back_bit_for_bit(writer, reader):
    samples = [sample([2**31 - 1, 0], "007", "stop", "\0é", run=2, stale_kv=True), sample([], finish_reason="abort")]
    samples[0].tokens.logprobs[:] = [-5e-324, -0.0]
    settings = {"n": 2, "seed": 2**63 - 1, "logit_bias": {"3": -0.1}}
    rollout = ended("a", samples=samples, settings=settings, tags={"'; --": "🙂"}, arithmetic="bfloat16", version_lag=0)
    writer.add([rollout, ended("b", samples=[], prompt_token_ids=np.array([]), error="no file \udcff")])

    found = reader.get("a").rollout
    assert (found.heading(), found.pack()) == (rollout.heading(), rollout.pack())
    assert found.samples[0].tokens.logprobs.tobytes() == samples[0].tokens.logprobs.tobytes()
    assert found.rollout().model_dump(exclude_defaults=True) == settings | {"prompt_token_ids": [5, 6, 7]}
    assert reader.get("b").rollout.error == "no file ?"
    assert listed(reader, finish_reason="error") == ["b"]


@pytest.mark.parametrize(("bound", "length", "count"), [(2**17, 10, 100), (2**20, 500, 200), (2**24, 8000, 200)])
def test_the_files_never_pass_the_bound_and_the_oldest_go(open_writer, reader, peaks, bound, length, count):
    writer = open_writer(bound)
    for start in range(0, count, 20):
        assert writer.add([ended(start + at, length=length, tags={"step": str(start)}) for at in range(20)]) == []
        score(writer, str(start + 19), {"reward": [0, 1]})
    kept, whole = writer.usage().rollouts, len(with_tokens(reader))
    assert 5 < whole < count and whole <= kept
    for found, number in ((listed(reader), kept), (with_tokens(reader), whole)):
        assert found == list(map(str, range(count - number, count)))
    assert 0.8 * bound < max(peaks) <= bound


@pytest.mark.parametrize("is_read", [False, True])
def test_nor_do_they_while_a_large_rollout_is_written(open_writer, reader, peaks, monkeypatch, is_read):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0)
    writer, batch = open_writer(2**20), [ended("small"), ended("large", length=10_500), ended("last")]
    writer.add([ended(number, length=1000) for number in range(50)])
    if is_read:
        with reader.snapshot(), pytest.raises(ArchiveUnavailable, match="holds a transaction open"):
            writer.add(batch)
    assert writer.add(batch) == []
    kept = listed(reader)
    assert kept[-4:] == ["49", "small", "large", "last"]
    assert max(peaks) <= 2**20
    writer.add(batch[1:])
    assert listed(reader) == kept


def test_a_lowered_bound_gives_the_disk_back_and_leaves_no_index_behind(open_writer, reader, path):
    with closing(open_writer(2**22)) as writer:
        writer.add([ended("odd", request_id="\udcff")])
        writer.add([ended(number, length=1000, tags={"own": str(number)}) for number in range(100)])
        score(writer, "0", {"reward": [0, 1]})
        assert writer.usage().bytes > 2_000_000
    writer = open_writer(200_000)
    assert writer.usage().bytes == disk_bytes(path) <= 200_000
    assert listed(reader)[-3:] == ["97", "98", "99"]
    with writer.connection() as db:
        for table in ("postings", "scores"):
            assert not db.execute(f"SELECT * FROM {table} WHERE number NOT IN (SELECT number FROM rollouts)").fetchall()


def test_a_bound_that_is_lowered_far_keeps_as_many_as_fit(open_writer, reader):
    with closing(open_writer(2**23)) as writer:
        writer.usage()  # A small archive has small pages, and so a large pointer map.
    with closing(open_writer(2**26)) as writer:
        writer.add([ended(number, length=40_000) for number in range(25)])
        writer.add([ended(f"small {number}", length=200) for number in range(30)])
    writer = open_writer(200_000)
    assert writer.usage().rollouts == 55 and len(with_tokens(reader)) < 30
    with writer.connection() as db:
        room, (size,) = space.Space(db, writer.path, 200_000), db.execute("SELECT max(size) FROM tokens").fetchone()
        assert 0 <= room.capacity - room.used() < size + 3 * room.page_size


def test_a_rollout_that_cannot_fit_is_kept_without_its_tokens_and_evicts_no_others(open_writer, reader):
    writer, verdicts = open_writer(200_000), set()
    for length in range(1950, 2200, 25):  # The last ones take more than a quarter of the bound.
        writer.add([ended(f"before {length}")])
        before = with_tokens(reader)
        assert writer.add([ended(length, length=length)]) == [] and listed(reader)[-1] == str(length)
        too_large = reader.get(str(length)).rollout.evicted
        assert not too_large or with_tokens(reader) == before
        assert writer.usage().rollouts == len(listed(reader))
        verdicts.add(bool(too_large))
    assert verdicts == {False, True}


def test_a_batch_that_comes_again_counts_once_even_if_it_was_evicted(open_writer, reader, witness):
    batch = [ended("huge", tags={"a": "b" * 50_000}), *(ended(number, tags={"a": "b" * 9000}) for number in range(15))]
    with closing(open_writer(150_000)) as writer:
        assert writer.add(batch) == ["huge"]
    before, writer = listed(reader), open_writer(150_000)
    assert "0" not in before
    assert writer.add(batch) == ["huge"]
    assert listed(reader) == before
    writer.add([*batch, ended("new"), ended("new")])
    writer.add([ended("other")])
    writer.add([ended("new")])
    assert notes(writer) == [*(rollout.id for rollout in batch), "new", "other"]


def test_a_write_that_fails_can_be_made_again(open_writer, reader, witness):
    batch = [ended(number) for number in range(3)]
    writer, witness.fault = open_writer(), "1"
    with pytest.raises(ArchiveUnavailable, match="No space"):
        writer.add(batch)
    assert listed(reader) == []
    writer.add(batch)
    assert listed(reader) == notes(writer) == ["0", "1", "2"]


def test_an_archive_leaves_the_last_of_its_disk_and_grows_when_there_is_more(writer, reader, path, monkeypatch):
    disk = SimpleNamespace(spare=2**20)
    monkeypatch.setattr(space, "LEAST_ROOM", 2**19)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=space.DISK_RESERVE + disk.spare - disk_bytes(path))
    )

    def size_after(numbers):
        for number in numbers:
            assert writer.add([ended(number, length=2000)]) == []
        writer.close()
        return disk_bytes(path)

    size, kept = size_after(range(40)), listed(reader)
    assert 2**18 < size <= 2**20 and kept[-1] == "39"
    disk.spare = -(2**28)  # Another program has taken the rest, which evicts nothing.
    assert writer.add([ended("large", length=20_000)]) == [] and listed(reader) == [*kept, "large"]
    assert size_after(range(40, 80)) <= max(size, 2**19) and len(listed(reader)) >= len(kept) - 1
    disk.spare = 2**30
    assert size_after(range(80, 120)) > 2**21


def test_a_disk_that_takes_no_byte_is_named_and_nothing_is_lost(writer, reader):
    writer.add([ended(0)])
    writer.close()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.raises(ArchiveUnavailable, match=r"has free space$"):
            writer.add([ended(1)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writer.add([ended(1)])
    assert listed(reader) == ["0", "1"]


def test_scores_are_added_all_or_none_and_a_name_is_replaced(open_writer, reader, witness):
    writer, most = open_writer(), sys.float_info.max
    writer.add([ended("a", n=3), ended("failed", samples=[], error="died")])
    score(writer, "a", {"reward": [0, 1, 1], "gap": [most] * 3})
    score(writer, "a", {"reward": [2, 3, 4]})
    for bad in ([1], [1, 2, math.nan], [1, 2, math.inf]):
        with pytest.raises(InvalidRequest, match="gap"):
            score(writer, "a", {"reward": [9, 9, 9], "gap": bad})
    with pytest.raises(InvalidRequest, match="64 scores"):
        score(writer, "a", {str(name): [0, 0, 0] for name in range(63)})
    with pytest.raises(InvalidRequest, match="failed"):
        score(writer, "failed", {"reward": []})
    with pytest.raises(NotFound):
        score(writer, "b", {"reward": [1]})
    assert reader.get("a").scores == {"reward": [2, 3, 4], "gap": [most] * 3}
    assert listed(reader, sort="-gap", limit=1) == ["a", "failed"]
    assert notes(writer)[-1] == "a reward [0.0, 1.0, 1.0] [2, 3, 4]"


def test_an_episodes_id_scores_each_turn_that_has_a_sample(writer, reader):
    writer.add(
        [ended(0, n=1, episode="e"), ended(1, samples=[], episode="e", error="died"), ended(2, n=1, episode="e")]
    )
    score(writer, "e", {"reward": [1]})
    assert [reader.get(name).scores for name in "012"] == [{"reward": [1]}, {}, {"reward": [1]}]


def test_a_reader_that_never_leaves_stops_the_writes_at_the_bound(open_writer, reader, path, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0)
    writer, batch = open_writer(2**20), [ended(number, length=500) for number in range(1, 200)]
    writer.add([ended(0)])
    with reader.snapshot(), pytest.raises(ArchiveUnavailable, match="holds a transaction open"):
        writer.add(batch)
    assert disk_bytes(path) <= 2**20
    writer.add(batch)
    assert listed(reader)[-1] == "199"


@pytest.mark.parametrize(("bound", "is_strict"), [(2**28, True), (2**20, False)])
def test_a_long_backup_stops_no_write_under_the_default_bound_or_one_with_room(
    open_writer, reader, path, monkeypatch, bound, is_strict
):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0)
    writer = open_writer(bound, is_strict=is_strict)
    writer.add([ended(0)])
    with reader.snapshot() as db:
        db.execute("SELECT * FROM rollouts").fetchall()
        for number in range(1, 120):
            writer.add([ended(number, length=5000)])
        assert database.file_bytes(path, "-wal") > 2**23
    writer.add([ended("after")])
    assert listed(reader)[-2:] == ["119", "after"] and disk_bytes(path) <= bound
    assert database.file_bytes(path, "-wal") < 2**20


def garbage(path):
    path.write_bytes(b"no database " * 1000)


def truncated(path):
    path.write_bytes(path.read_bytes()[:5000])


def newer(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA user_version = {database.FORMAT + 1}")


def foreign(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE mine (x)")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (garbage, "damaged"),
        (truncated, "damaged"),
        (newer, f"has format {database.FORMAT + 1}"),
        (foreign, "another program's"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_left_alone(writer, reader, path, spoil, cause):
    writer.add([ended(0)])
    writer.close()
    spoil(path)
    content = path.read_bytes()
    for call in (lambda: writer.add([ended(1)]), lambda: listed(reader)):
        with pytest.raises(ArchiveUnavailable, match=cause):
            call()
    assert path.read_bytes() == content
    path.parent.rename(path.parent.with_name("old"))
    writer.add([ended(1)])
    assert listed(reader) == ["1"]


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE rollouts SET heading = '{}'",
        "UPDATE rollouts SET heading = CAST(CAST('a secret' AS BLOB) || x'ff' AS TEXT)",
        "UPDATE rollouts SET heading = replace(heading, 'version', 'versiom')",
        "UPDATE rollouts SET heading = replace(heading, '\"tags\":{}', '\"tags\":[]')",
        "UPDATE rollouts SET columns = x'00'",
        "UPDATE scores SET numbers = x'00'",
        "DELETE FROM rollouts",
    ],
)
def test_damage_that_sqlite_does_not_notice_is_named_too(writer, reader, damage):
    writer.add([ended(0)])
    score(writer, "0", {"reward": [0, 1]})
    with writer.connection() as db:
        db.execute(damage)
    for read in (reader.page, reader.summaries):
        with pytest.raises(ArchiveUnavailable, match=r"is damaged .* move its folder") as fault:
            read(Query())
        assert "secret" not in fault.value.message


def test_a_locked_file_is_still_read_and_is_written_once_it_is_free(writer, reader, path, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0)
    writer.add([ended(0)])
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(ArchiveUnavailable, match=r"locked.*close the other program"):
            writer.add([ended(1)])
        assert listed(reader) == ["0"]
    writer.add([ended(1)])
    assert listed(reader) == ["0", "1"]


def test_a_file_that_is_moved_away_is_whole_and_can_be_put_back(writer, reader, path):
    writer.add([ended(0), ended(1)])
    saved = path.rename(path.with_name("saved"))
    writer.add([ended("meanwhile")])
    assert listed(Reader(saved)) == ["0", "1"]
    saved.rename(path)
    writer.add([ended(2)])
    assert listed(reader) == ["0", "1", "2"]


@pytest.mark.parametrize("remove", [lambda path: shutil.rmtree(path.parent), lambda path: path.unlink()])
def test_an_archive_that_is_removed_begins_again(writer, reader, path, remove):
    assert listed(reader) == [] and not path.parent.exists()
    writer.add([ended(0)])
    remove(path)
    assert listed(reader) == []
    writer.add([ended(1)])
    assert listed(reader) == ["1"]
    assert path.parent.stat().st_mode & 0o077 == 0
