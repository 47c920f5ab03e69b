"""Where an engine gets the model's files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import StartupError
from orchestrator.state import FleetState, Version
from orchestrator.store import VersionStore
from workers.messages import Launch


class Source:
    """The version store, on a disk that the coordinator shares."""

    def __init__(self, root: Path) -> None:
        self._store = VersionStore(root)
        if not self._store.initialised:
            raise StartupError(f"the fleet's version store is not in {root}; give the worker the same --data-dir")
        self.base = self._store.base
        self.vocab_size = self._store.architecture.vocab_size

    @contextmanager
    def folder(self, version: Version, *, verify: bool) -> Iterator[Path]:
        if verify:
            self._store.verify(version.folder, version.checksum)
        yield self._store.path(version.folder)


def open_source(launch: Launch, state: FleetState) -> Source:
    return Source(launch.connection.store_dir)
