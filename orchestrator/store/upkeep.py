"""Keeps a working copy of each served version that has a chain of deltas. No update waits for this."""

import fcntl
import logging
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from orchestrator.checkpoints.canonical import is_sha256
from orchestrator.checkpoints.tensors import DTYPES, bits, raw
from orchestrator.errors import InvalidCheckpoint
from orchestrator.protocol.weights import StoredWeights
from orchestrator.store.reading import VersionReader, file_paths
from orchestrator.store.working import WEIGHTS, Copy, FileMark, Stamp, marks, this_boot, working_folder
from orchestrator.store.writeback import PacedWriter, write_back

MIN_DELTAS = 3
"""Fewer deltas than this are applied about as quickly as a file is read, so they are not worth a copy."""
_DIRTY_SECONDS = 20
"""A patched copy is written back at a pace after this long. Linux would do it all at once ten seconds later."""

logger = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, versions: Path, reader: Callable[[StoredWeights], VersionReader]) -> None:
        self._versions, self._root = versions, working_folder(versions)
        self._reader = reader
        self._lock = threading.Lock()
        self._next: list[StoredWeights] | None = None
        self._thread: threading.Thread | None = None
        self._failed: set[str] = set()
        """The folders of the versions that could not be copied, and are not tried again."""
        self._dirty_since: dict[Path, float] = {}

    def follow(self, served: Iterable[StoredWeights]) -> threading.Thread:
        """Have a thread keep copies of these versions and no others. It ends once it has nothing more to do."""
        wanted = {one.folder: one for one in served if len(one.files) > MIN_DELTAS and not is_sha256(one.checksum)}
        with self._lock:
            self._next = list(wanted.values())
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="working copies", daemon=True)
                self._thread.start()
            return self._thread

    def _run(self) -> None:
        while True:
            with self._lock:
                wanted, self._next = self._next, None
                if wanted is None:
                    self._thread = None
                    return
            try:
                if wanted or self._root.exists():
                    self._keep(wanted)
            except OSError as error:  # Another coordinator may still be at work. The next sweep tries again.
                logger.debug("the working copies were left as they are: %s", error)
            except Exception:
                logger.exception("the upkeep of the working copies failed")

    def _keep(self, wanted: list[StoredWeights]) -> None:
        self._root.mkdir(exist_ok=True)
        self._failed &= {weights.folder for weights in wanted}
        with (self._root / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            copies = {folder: Stamp.read(folder) for folder in self._root.iterdir() if folder.is_dir()}
            sound = {folder: stamp for folder, stamp in copies.items() if stamp and (folder / WEIGHTS).exists()}
            plans = []
            # A longer chain could also go on from the copy of a shorter one, so the shorter chooses first.
            for weights in sorted(wanted, key=lambda one: len(one.files)):
                chain = marks(file_paths(self._versions, weights))
                leading = {folder: stamp.applied for folder, stamp in sound.items() if stamp.leads_to(chain)}
                folder = max(leading, key=leading.__getitem__, default=self._root / uuid.uuid4().hex)
                plans.append((weights, chain, folder, sound.pop(folder, None)))
            for folder in copies.keys() - {plan[2] for plan in plans}:
                self._remove(folder)
            for weights, chain, folder, stamp in plans:
                if weights.folder not in self._failed and (stamp is None or stamp.applied < len(chain)):
                    self._bring_up(weights, chain, folder, stamp)
        for folder, since in list(self._dirty_since.items()):
            if time.monotonic() - since > _DIRTY_SECONDS:
                del self._dirty_since[folder]
                with (folder / WEIGHTS).open("rb") as file:
                    write_back(file.fileno())

    def _bring_up(self, weights: StoredWeights, chain: list[FileMark], folder: Path, stamp: Stamp | None) -> None:
        try:
            # A copy must leave room for the next whole version. On some file systems patching it takes new blocks too.
            # A new copy counts its own size as well, or the next step would find too little room and remove it again.
            if shutil.disk_usage(self._root).free < (2 if stamp else 3) * weights.size:
                raise OSError("the disk is nearly full")
            if stamp is None:
                self._build(weights, folder)
            else:
                with FileIO(folder / WEIGHTS, "r+") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stamp.model_copy(update={"files": chain}).write(folder)
                    fcntl.flock(file, fcntl.LOCK_UN)
                    self._patch(weights, Copy(folder / WEIGHTS, file), stamp.applied)
                self._dirty_since.setdefault(folder, time.monotonic())
            Stamp(boot=this_boot(), files=chain, applied=len(chain)).write(folder)
        except BlockingIOError:
            pass  # Somebody is reading the copy as an earlier version. The next sweep tries again.
        except (OSError, InvalidCheckpoint) as error:
            logger.warning("updates will be slower, since the served version has no working copy: %s", error)
            self._failed.add(weights.folder)
            self._remove(folder)

    def _build(self, weights: StoredWeights, folder: Path) -> None:
        folder.mkdir()
        with (folder / WEIGHTS).open("wb") as file, PacedWriter(file) as writer:
            for piece in self._reader(weights).without_copy().file_bytes():
                writer.write(piece)

    def _patch(self, weights: StoredWeights, copy: Copy, applied: int) -> None:
        """The file is not mapped, since a full or failing disk would then kill the coordinator with SIGBUS."""
        with self._reader(weights).changes_after(applied) as changes:
            if changes is None:
                raise InvalidCheckpoint(f"{copy.path} is older than a delta of an earlier format")
            for name, tensor in copy.tensors.items():
                dtype = DTYPES[tensor.dtype]
                for first, positions, values in changes(name):
                    if not len(positions):
                        continue
                    start = tensor.start + first * dtype.itemsize
                    piece = copy.read(start, (int(positions[-1]) + 1) * dtype.itemsize).view(dtype)
                    bits(piece)[positions] = bits(values)
                    if os.pwrite(copy.file.fileno(), raw(piece), start) < piece.nbytes:
                        raise OSError("the disk is full")

    def _remove(self, folder: Path) -> None:
        self._dirty_since.pop(folder, None)
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)
