from contextlib import ExitStack, closing

import pytest

from orchestrator.archive.database import archive_path, disk_bytes, file_bytes
from orchestrator.archive.reader import Reader
from orchestrator.archive.space import Space
from orchestrator.archive.writer import Writer


@pytest.fixture
def path(tmp_path):
    return archive_path(tmp_path / "a folder? #1 100%")


@pytest.fixture
def reader(path):
    return Reader(path)


@pytest.fixture
def open_writer(path):
    with ExitStack() as writers:
        yield lambda max_bytes=2**30, **options: writers.enter_context(closing(Writer(path, max_bytes, **options)))


@pytest.fixture
def writer(open_writer):
    return open_writer()


@pytest.fixture
def peaks(path, monkeypatch):
    """The bytes on the disk just before and after each chance of a checkpoint, when they are at their most."""
    found, empty_wal = [], Space.empty_wal

    def measured(space, *spare):
        wal = file_bytes(path, "-wal")
        found.append(disk_bytes(path))
        emptied = empty_wal(space, *spare)
        found.append(disk_bytes(path) - file_bytes(path, "-wal") + wal)
        return emptied

    monkeypatch.setattr(Space, "empty_wal", measured)
    return found
