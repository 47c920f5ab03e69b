"""Where an engine gets the model's files: the version store, or the API on a host that does not have it."""

import fcntl
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import httpx

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.hashes import hash_behind
from orchestrator.errors import InvalidCheckpoint, StartupError, Unavailable, UpdateRefused
from orchestrator.ledger.fleet import Fleet
from orchestrator.net import transfers
from orchestrator.protocol.progress import Meter
from orchestrator.protocol.state import FleetState
from orchestrator.protocol.weights import StoredFile, Version
from orchestrator.settings import ConnectionSettings
from orchestrator.store.files import remove_folder
from orchestrator.store.journal import Journal
from orchestrator.store.reading import VersionReader, file_paths
from orchestrator.store.versions import VersionStore

_READ_TIMEOUT = 10.0
"""Seconds without a byte after which a transfer counts as broken."""
_MAX_DOWNLOADS = 3
"""After this many downloads with the wrong checksum, the stored file itself is taken to be damaged."""

logger = logging.getLogger(__name__)


class StoreSource:
    def __init__(self, store: VersionStore) -> None:
        self._store = store
        self.base, self.architecture = store.base, store.architecture

    @contextmanager
    def open(self, version: Version, meter: Meter, *, verify: bool, committed: bool) -> Iterator[VersionReader]:
        yield self._store.reader(version, meter, verify=verify)


class ApiSource:
    """Keeps the files of each policy's full version, so that the next delta is all that it has to fetch.

    Its weights are always verified.
    """

    def __init__(self, api: httpx.Client, fleet: Fleet, downloads: Path) -> None:
        self._api = api
        self._fleet = fleet
        try:
            self.base = _lock_new_folder(downloads)
            fleet.copy_base(self.base)
        except OSError as error:
            raise StartupError(f"cannot write in {downloads}: {error.strerror}; give another --data-dir") from None
        self.architecture = Architecture.from_folder(self.base)
        self._versions = self.base / "versions"
        self._fetched: set[str] = set()
        self._fetching = threading.Lock()

    @contextmanager
    def open(self, version: Version, meter: Meter, *, verify: bool, committed: bool) -> Iterator[VersionReader]:
        with self._fetching:
            meter.advance(0)  # An abandoned load stops here, or it would delete the files of the load that replaced it.
            try:
                self._fetch(version, meter, committed)
            except OSError as error:
                raise UpdateRefused(f"{self.base.parent} could not take the weights: {error.strerror}") from None
            finally:
                self._keep_only(self._fetched)
        try:
            yield VersionReader(self._versions, version, self.architecture, meter)
        except InvalidCheckpoint:
            self._fetched = set()  # A kept file may have been damaged on this disk, so the next load starts afresh.
            raise

    def _fetch(self, version: Version, meter: Meter, committed: bool) -> None:
        state = self._fleet.state()
        bases = [policy.version.full for policy in state.policies.values()] if state else []
        others = [base for base in bases if version.rank or base.policy_id != version.policy_id]
        self._keep_only({file.folder for kept in (version, *others) for file in kept.files})
        places = zip(version.files, file_paths(self._versions, version), strict=True)
        missing = [(file, path) for file, path in places if not (file.folder in self._fetched and path.exists())]
        meter.begin("fetching", sum(file.size for file, _ in missing))
        for file, path in missing:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as target:
                _Download(self._api, version.label, file, target, committed, meter).run()
            self._fetched.add(file.folder)

    def _keep_only(self, folders: set[str]) -> None:
        self._fetched = self._fetched & folders
        for folder in self._versions.glob("*"):
            if folder.name not in self._fetched:
                remove_folder(folder)


Source = StoreSource | ApiSource
"""Its `open` makes a version readable on this host. Abandoning the meter stops a download or a read."""


class _Download:
    """A download that resumes from its last byte after a broken connection.

    A version that is being staged times out, because an update is waiting for it. A committed version is retried for as
    long as it is wanted, because the worker cannot serve without it.
    """

    def __init__(
        self, api: httpx.Client, label: str, stored: StoredFile, file: BinaryIO, committed: bool, meter: Meter
    ) -> None:
        self._api = api
        self._label = label
        self._stored = stored
        self._file = file
        self._committed = committed
        self._meter = meter
        self._digest = hash_behind(stored.digest)
        self._furthest = 0
        self._progressed_at = time.monotonic()
        self._warned = False

    def run(self) -> None:
        for _ in range(_MAX_DOWNLOADS):
            transfers.with_retries(self._api, self._fetch_rest, self._keep_trying)
            if self._digest.hexdigest() == self._stored.digest:
                return
            self._start_over()
        raise InvalidCheckpoint(f"the weights from {transfers.name_of(self._api)} are damaged: the checksum is wrong")

    def _fetch_rest(self) -> None:
        start = self._file.tell()
        if start >= self._stored.size:
            return
        headers = {"Range": f"bytes={start}-"} if start else {}
        with self._api.stream("GET", f"/v1/weights/{self._stored.folder}", headers=headers) as response:
            if transfers.checked(self._api, response).status_code != httpx.codes.PARTIAL_CONTENT:
                self._start_over()  # A proxy may ignore Range.
            for piece in response.iter_bytes():
                self._meter.advance(len(piece))
                self._digest.update(piece)
                self._file.write(piece)
                position = self._file.tell()
                if position > self._stored.size:
                    return
                if position > self._furthest:
                    self._furthest, self._progressed_at = position, time.monotonic()

    def _start_over(self) -> None:
        self._meter.advance(-self._file.tell())
        self._file.seek(0)
        self._file.truncate()
        self._digest = hash_behind(self._stored.digest)

    def _keep_trying(self, problem: Unavailable) -> bool:
        if self._meter.abandoned:
            return False
        if not self._warned:
            self._warned = True
            logger.warning("fetching version %s: %s; trying again", self._label, problem)
        return self._committed or time.monotonic() - self._progressed_at < transfers.RETRY_SECONDS


def _lock_new_folder(parent: Path) -> Path:
    """Create a folder that stays locked while this process lives, and remove those that dead engines left."""
    parent.mkdir(parents=True, exist_ok=True)
    with (parent / "lock").open("a") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        for folder in parent.glob("engine-*"):
            with suppress(OSError), (folder / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
        folder = Path(tempfile.mkdtemp(prefix="engine-", dir=parent))
        fcntl.flock(os.open(folder / "lock", os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)
    return folder


def open_source(connection: ConnectionSettings, fleet: Fleet, state: FleetState) -> Source:
    store = VersionStore(connection.store_dir)
    # A store that another fleet left on this host must not be taken for this one's.
    if store.initialised and Journal(store.root).store_id == state.store_id:
        return StoreSource(store)
    if connection.api_url is None:
        raise StartupError(
            f"the fleet's version store is not in {store.root}; "
            "give the worker the coordinator's --data-dir, or --api-url to fetch the weights"
        )
    api = transfers.open_api(connection.api_url, connection.plain_api_key, timeout=_READ_TIMEOUT)
    return ApiSource(api, fleet, connection.data_dir / "downloads")
