"""An archive of each format answers as it did, and goes on. record_archive.py made them."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from orchestrator.archive import documents
from orchestrator.archive.database import FORMAT, archive_path
from orchestrator.archive.query import Query
from orchestrator.archive.reader import Reader
from orchestrator.archive.writer import Writer
from orchestrator.protocol import json_pieces
from tests.archive.making import ended, listed


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_an_archive_is_read_and_written_on(tmp_path, number):
    folder = shutil.copytree(Path(__file__).parent / f"archive-{number}", tmp_path / "data")
    reader, seen = Reader(archive_path(folder)), json.loads((folder / "seen.json").read_text())
    for asked in seen:
        page = json.loads(b"".join(json_pieces.encode(documents.page(reader.page(Query.parse(asked["query"]))))))
        assert page["rollouts"]
        for found, wanted in zip(page["rollouts"], asked["page"]["rollouts"], strict=True):
            assert wanted.pop("settings").items() <= found["settings"].items()  # Later releases may have more.
            assert wanted.items() <= found.items()

    before = listed(reader)
    with closing(Writer(reader.path, 2**18)) as writer:
        writer.add([ended("new")])
        writer.add_scores(before[1], {"reward": [-1, -1]})
        assert listed(reader) == [*before, "new"]
        assert listed(reader, sort="reward")[:3] == [before[1], before[2], before[0]]
        writer.add([ended(later, length=1000) for later in range(20)])
    assert not set(before) & set(listed(reader, sort="reward"))
