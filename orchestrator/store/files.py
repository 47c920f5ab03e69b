"""Writing files so that a crash leaves the old content or the new, and deleting them without a wait."""

import hashlib
import os
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from orchestrator.store.writeback import sync_paced


def hashed_path(folder: Path, name: str) -> Path:
    """Return a path in `folder` for a name of any characters. Subfolders keep each directory small."""
    digest = hashlib.sha256(name.encode()).hexdigest()
    return folder / digest[:2] / digest


def write_whole(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """After a crash at any point, `path` has its old content or all of the new."""
    with partial_file(path) as partial:
        with partial.open("wb") as file:
            file.writelines(pieces)
        sync(partial)
        partial.replace(path)
    sync(path.parent)


@contextmanager
def partial_file(path: Path) -> Iterator[Path]:
    """Yield an unused name beside `path`. A file that still has that name afterwards is deleted."""
    make_folder(path.parent)
    for leftover in path.parent.glob(f"{path.name}.*.partial"):
        leftover.unlink(missing_ok=True)
    # Each writer has its own temporary file, so a frozen coordinator that wakes cannot corrupt the next leader's.
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_paced(descriptor)
    finally:
        os.close(descriptor)


def remove_folder(folder: Path) -> None:
    """Delete a folder at once. Freeing gigabytes takes seconds at a file's last close, so a thread does that."""
    held = ExitStack()
    try:
        for path in folder.glob("*.safetensors"):
            with suppress(OSError):
                held.callback(os.close, os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)
    finally:
        threading.Thread(target=held.close, name="delete", daemon=True).start()


def drop_from_cache(paths: Iterable[Path]) -> None:
    """Give the page cache that holds these files back to the system, on a thread."""

    def drop() -> None:
        for path in paths:
            with suppress(OSError, AttributeError), path.open("rb") as file:  # macOS has no such call.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    threading.Thread(target=drop, name="uncache", daemon=True).start()


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)
