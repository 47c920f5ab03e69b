"""An archive of each format answers as it did, and goes on. record_archive.py made them."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from orchestrator.archive import documents
from orchestrator.archive.database import FORMAT, archive_path, pragma
from orchestrator.archive.health import changes
from orchestrator.archive.query import EpisodeQuery, Query
from orchestrator.archive.reader import Reader
from orchestrator.archive.writer import Writer
from orchestrator.protocol import json_pieces
from tests.archive.making import ended, listed, scan, score, with_tokens

_KILLED = """
import os, pathlib, signal, sys
from orchestrator.archive import health, writer
health.prepare = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # This is the last step before the commit.
writer.Writer(pathlib.Path(sys.argv[1]), 2**20).usage()
"""


def assert_has(found, wanted):
    """Later releases may add fields at any depth."""
    if isinstance(wanted, dict):
        for name, value in wanted.items():
            assert_has(found[name], value)
    elif isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_has(*pair)
    else:
        assert found == wanted


@pytest.mark.parametrize("is_migrated", [False, True])
@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_an_archive_is_read_and_written_on(tmp_path, number, is_migrated):
    folder = shutil.copytree(Path(__file__).parent / f"archive-{number}", tmp_path / "data")
    reader, seen = Reader(archive_path(folder)), json.loads((folder / "seen.json").read_text())
    with closing(Writer(reader.path, 2**20)) as writer:
        if is_migrated:
            writer.usage()
    for asked in seen:
        page = json.loads(b"".join(json_pieces.encode(documents.page(reader.page(Query.parse(asked["query"]))))))
        assert page["rollouts"]
        for found, wanted in zip(page["rollouts"], asked["page"]["rollouts"], strict=True):
            # Later releases may have more settings.
            wanted["settings"].pop("continues", None)
            assert wanted.pop("settings").items() <= found["settings"].items()
            assert wanted.items() <= found.items()

    page = documents.episodes(reader.episodes(EpisodeQuery(sort="success")))
    episodes = json.loads((folder / "episodes.json").read_text()) if number >= 3 else []
    assert_has(json.loads(b"".join(json_pieces.encode(page)))["episodes"], episodes)

    before = listed(reader)
    with closing(Writer(reader.path, 2**18)) as writer:
        writer.add([ended("new")])
        score(writer, before[1], {"reward": [-1, -1]})
        assert listed(reader) == [*before, "new"]
        assert listed(reader, sort="reward")[:3] == [before[1], before[2], before[0]]
        writer.add([ended(later, length=1000) for later in range(20)])
        assert not set(before) & set(with_tokens(reader))
        assert reader.get(before[2]).scores == {"reward": [0, 0.5]}
        with writer.connection() as db:
            (row,) = (row for row in changes(db, 0, "default")["versions"] if row["version"] == "step-1")
        assert row["scores"]["reward"]["mean"] == (-1 - 1 + 0 + 0.5) / 4
        writer.add([ended(f"large {later}", tags={"a": "b" * 20_000}) for later in range(20)])
    assert not set(before) & set(listed(reader, sort="reward"))


@pytest.mark.parametrize("number", range(1, FORMAT))
def test_a_migration_that_is_killed_leaves_the_earlier_format(tmp_path, number):
    reader = Reader(archive_path(shutil.copytree(Path(__file__).parent / f"archive-{number}", tmp_path / "data")))
    before = [(rollout.pack(), scores) for rollout, scores in scan(reader)]
    assert subprocess.run([sys.executable, "-c", _KILLED, reader.path]).returncode == -signal.SIGKILL
    with closing(Writer(reader.path, 2**20)) as writer:
        for wanted in (number, FORMAT):
            with reader.snapshot() as db:
                assert pragma(db, "user_version") == wanted
            assert [(rollout.pack(), scores) for rollout, scores in scan(reader)] == before
            assert writer.usage().rollouts == len(before)
