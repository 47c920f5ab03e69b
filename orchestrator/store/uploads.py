"""Checkpoints that trainers send to the API. The disk holds all the state, so any API process can take any request.

uploads/<id>.open/<name>.<hash>     a file that has arrived, under the checksum that it arrived with
uploads/<id>/<name>                 a finished upload, which appears by a rename
"""

import fcntl
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from more_itertools import map_except

from orchestrator.checkpoints.architecture import EMBEDDING, Architecture
from orchestrator.checkpoints.files import MAX_JSON_BYTES
from orchestrator.checkpoints.hashes import HASHES
from orchestrator.checkpoints.names import has_unused_parts
from orchestrator.errors import Conflict, InvalidRequest, NotFound, UpdateRefused
from orchestrator.store.files import make_folder, remove_folder, sync, write_whole
from orchestrator.store.writeback import PacedWriter, sync_paced

MAX_FILES = 1024
FILE_NAME = re.compile(r"\w[\w.+=-]{0,119}\.(safetensors|json)", re.ASCII)
OPEN = ".open"
SCRATCH_PREFIX = ".regatta-publish-"
"""The start of the name of a temporary folder that a trainer sends by path, in place of an upload."""
_ID = re.compile(r"[0-9a-f]{32}")
_CHECKSUMS = "SHA256SUMS"
_CHECKSUM_LINE = re.compile(r"([0-9a-f]{64}|[0-9a-f]{32}) [ *](?:.*/)?([^/]+)")


Files = Mapping[str, Iterable[memoryview]]
"""The content of each file of a folder, by its name."""


class TooLarge(InvalidRequest):
    """An upload holds more than any checkpoint of the served model could."""

    http_status = 413


def size_limit(architecture: Architecture) -> int:
    """Return the largest size of an upload: every tensor in float32, a copy of a tied head, and headers and JSON.

    Where a family has a vision tower or prediction heads, they may be as large again.
    """
    shapes = architecture.tensor_shapes()
    size = 4 * sum(math.prod(shape) for shape in (*shapes.values(), shapes[EMBEDDING]))
    return size * (2 if has_unused_parts(architecture) else 1) + MAX_JSON_BYTES


def check_name(name: str) -> None:
    if not FILE_NAME.fullmatch(name):
        raise InvalidRequest(
            f"{name[:200]!r} cannot be uploaded: a name has up to 120 letters, digits and _.+=-, "
            "and then .safetensors or .json"
        )


def format_checksums(checksums: Mapping[str, str]) -> str:
    return "".join(f"{checksum}  {name}\n" for name, checksum in sorted(checksums.items()))


def parse_checksums(text: str) -> dict[str, str]:
    """Read what `sha256sum` or `xxh128sum` prints. Folders in the names are dropped."""
    lines = [_CHECKSUM_LINE.fullmatch(line) for line in text.splitlines() if line.strip()]
    checksums = {line[2]: line[1] for line in lines if line}
    if not checksums or len(checksums) != len(lines):
        raise InvalidRequest("the body must be what sha256sum prints: one line for each file of the upload")
    for name in checksums:
        check_name(name)
    return checksums


class Uploads:
    def __init__(self, store_root: Path) -> None:
        self.root = store_root / "uploads"

    def begin(self) -> str:
        upload = uuid.uuid4().hex
        with self._writing(upload):
            make_folder(self._folders(upload)[0])
        return upload

    @contextmanager
    def receive(
        self, upload: str, name: str, size: int | None, limit: int, algorithm: str = "sha256"
    ) -> Iterator["IncomingFile"]:
        """Yield a file to write to, which is deleted unless its `keep` is called. The sender declared `size`."""
        check_name(name)
        folder, finished = self._folders(upload)
        if finished.exists():
            raise Conflict(f"upload {upload} is finished and cannot change")
        with self._writing(upload):
            # An earlier copy of this file is not counted, even one that a killed API left: this one replaces it.
            others = [path for path in folder.iterdir() if path.stem != name]
            if len(others) >= MAX_FILES:
                raise TooLarge(f"an upload may have at most {MAX_FILES} files")
            max_size = limit - _total_size(others)
            if name.endswith(".json"):
                max_size = min(max_size, MAX_JSON_BYTES)
            incoming = IncomingFile(folder, name, max_size, algorithm)
            try:
                incoming.check_fits(size or 0)
                if size and size > (free := shutil.disk_usage(folder).free):
                    raise UpdateRefused(f"the version store has no room for {name}: {size} bytes, and {free} are free")
                yield incoming
            finally:
                incoming.close()

    def finish(self, upload: str, checksums: Mapping[str, str], limit: int) -> None:
        """Publish exactly these files, if each arrived with its checksum. Repeating the call is harmless."""
        folder, finished = self._folders(upload)
        listing = format_checksums(checksums)
        with self._writing(upload), (self.root / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # A retry may reach another API process while this one is at work.
            if finished.exists():
                if (finished / _CHECKSUMS).read_text() != listing:
                    raise Conflict(f"upload {upload} was finished with other files")
                return
            arrived = set(folder.iterdir())
            wanted = {name: folder / f"{name}.{checksum}" for name, checksum in checksums.items()}
            for name, path in wanted.items():
                if path not in arrived:
                    damaged = any(other.stem == name for other in arrived)
                    raise InvalidRequest(f"{name} {'has another checksum' if damaged else 'is missing'}; send it again")
            # Files that arrived in parallel may each have fitted, and yet be too large together.
            if _total_size(wanted.values()) > limit:
                raise TooLarge("the upload is larger than any checkpoint of the served model")
            write_whole(folder / _CHECKSUMS, [listing.encode()])
            for path in arrived - {*wanted.values(), folder / _CHECKSUMS}:
                path.unlink(missing_ok=True)
            for name, path in wanted.items():
                path.rename(folder / name)
            sync(folder)
            folder.rename(finished)
            sync(self.root)

    @contextmanager
    def written_in_place(self, files: Files) -> Iterator[Path]:
        """Yield the folder of a finished upload, for a trainer on this host. It is deleted afterwards."""
        upload = self.begin()
        folder, finished = self._folders(upload)
        try:
            with self._writing(upload):
                for name, pieces in files.items():
                    with (folder / name).open("wb") as file, PacedWriter(file) as writer:
                        for piece in pieces:
                            writer.write(piece)
                folder.rename(finished)
            yield finished
        finally:
            remove_folder(folder)
            remove_folder(finished)

    def abandon(self, upload: str) -> None:
        """Delete an open upload. A finished one is refused, because a queued update may need it."""
        folder, finished = self._folders(upload)
        if finished.exists():
            raise Conflict(f"upload {upload} is finished; the coordinator removes it")
        shutil.rmtree(folder, ignore_errors=True)

    def _folders(self, upload: str) -> tuple[Path, Path]:
        if not _ID.fullmatch(upload):
            raise NotFound("an upload's id is 32 hexadecimal digits")
        return self.root / f"{upload}{OPEN}", self.root / upload

    @contextmanager
    def _writing(self, upload: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise NotFound(f"upload {upload} is not open: it was never begun, or has expired") from None
        except OSError as error:
            raise UpdateRefused(f"the version store could not take the upload: {error.strerror}") from None


class IncomingFile:
    def __init__(self, folder: Path, name: str, max_size: int, algorithm: str) -> None:
        self.size = 0
        self._name = name
        self._max_size = max_size
        self._digest = HASHES[algorithm]()
        self._partial = folder / f"{name}.partial-{uuid.uuid4().hex}"
        self._file = self._partial.open("wb")
        self._writer = PacedWriter(self._file)

    def check_fits(self, size: int) -> None:
        if size > self._max_size:
            raise TooLarge(f"{self._name} makes the upload larger than any checkpoint of the served model")

    def write(self, piece: bytes | bytearray) -> None:
        self.size += len(piece)
        self.check_fits(self.size)
        self._digest.update(piece)
        self._writer.write(piece)

    def keep(self) -> str:
        """Sync the file, replace any earlier copy of it, and return its checksum."""
        with self._writer:
            self._file.flush()
        sync_paced(self._file.fileno())
        checksum = self._digest.hexdigest()
        kept = self._partial.rename(self._partial.with_suffix(f".{checksum}"))
        for earlier in kept.parent.glob(f"{self._name}.{'[0-9a-f]' * 32}*"):
            if earlier != kept and earlier.stem == self._name:
                earlier.unlink(missing_ok=True)
        sync(kept.parent)
        return checksum

    def close(self) -> None:
        self._writer.stop()
        self._partial.unlink(missing_ok=True)
        with suppress(OSError):  # On a full disk, closing fails on the same bytes as the write did.
            self._file.close()


def _total_size(paths: Iterable[Path]) -> int:
    """Another request may have just renamed or dropped a file."""
    return sum(map_except(os.path.getsize, paths, FileNotFoundError))
