from contextlib import ExitStack, closing

import pytest

from orchestrator.archive.database import archive_path
from orchestrator.archive.reader import Reader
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
