"""Writes an export beside its folder, and then gives it the folder's name. So it appears whole or not at all."""

import errno
import fcntl
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from os import PathLike
from pathlib import Path

from orchestrator.checkpoints.layout import ADAPTER_CONFIG
from orchestrator.errors import Conflict, InvalidRequest, Unavailable
from orchestrator.export.adapter_files import base_fields
from orchestrator.export.streams import BASE_FOLDER, MANIFEST, File
from orchestrator.protocol.catalog import ExportResult
from orchestrator.protocol.progress import Listener, Meter, format_size, reporting
from orchestrator.store.files import make_folder, sync
from orchestrator.store.writeback import PacedWriter

_DRAFT = re.compile(r"\.regatta-export-[0-9a-f]{32}")


def write_folder(
    folder: str | PathLike[str], export: AbstractContextManager[Iterator[File]], listener: Listener
) -> ExportResult:
    """`folder` must be new or empty."""
    if not os.fspath(folder) or "\0" in os.fspath(folder):
        raise InvalidRequest("folder: give the path of a new or empty folder", "folder")
    target, meter = Path(os.path.realpath(os.path.expanduser(folder))), Meter("export")  # noqa: PTH111
    try:
        _check_free(target)
        with reporting(meter.read, listener), export as files, _draft_of(target) as draft:
            result: ExportResult = json.loads(b"".join(map(bytes, next(files).pieces)))
            if result["size"] > (free := shutil.disk_usage(draft).free):
                raise OSError(errno.ENOSPC, f"it takes {format_size(result['size'])}, and {format_size(free)} are free")
            meter.begin("writing", result["size"])
            for file in files:
                _write(draft, file, meter)
            if (draft / BASE_FOLDER).exists():
                result["base_model"] = str(target / BASE_FOLDER)
                config = json.loads((draft / ADAPTER_CONFIG).read_bytes()) | base_fields(result["base_model"])
                _write(draft, File.of_json(ADAPTER_CONFIG, config), meter)
            _write(draft, File.of_json(MANIFEST, result), meter)
            meter.begin("syncing to disk")
            for path in (*draft.rglob("*"), draft):
                sync(path)
            _put_in_place(draft, target)
    except OSError as error:
        raise Unavailable(f"cannot write the export to {target}: {error.strerror or error}", "folder") from None
    return result


def _check_free(target: Path) -> None:
    if not target.exists():
        return
    if not target.is_dir() or any(target.iterdir()):
        raise Conflict(f"{target} exists and is not an empty folder; an export replaces nothing", "folder")
    if os.path.ismount(target) or target.samefile("."):  # A rename would fail, or strand the caller's shell.
        raise InvalidRequest(f"{target} is a mount point or the working folder; name a new folder inside it", "folder")


@contextmanager
def _draft_of(target: Path) -> Iterator[Path]:
    """Yield a hidden folder beside `target`. It is locked meanwhile, so one that a killed export left can be told."""
    make_folder(target.parent)
    for other in target.parent.glob(".regatta-export-*"):
        with suppress(OSError):
            is_draft = _DRAFT.fullmatch(other.name) and not other.is_symlink()
            # One that has only its lock's file may be about to be locked.
            if is_draft and any(path.name != MANIFEST for path in other.iterdir()):
                with _locked(other):
                    shutil.rmtree(other)
    draft = target.with_name(f".regatta-export-{uuid.uuid4().hex}")
    try:
        draft.mkdir()
        with _locked(draft):
            yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _locked(draft: Path) -> Iterator[None]:
    """The lock is on a file, because on NFS other hosts do not see a folder's lock."""
    descriptor = os.open(draft / MANIFEST, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _write(draft: Path, file: File, meter: Meter) -> None:
    # The draft itself is never made again, so an export whose first files somebody has deleted fails.
    for parent in reversed(Path(file.name).parents[:-1]):
        (draft / parent).mkdir(exist_ok=True)
    with (draft / file.name).open("wb") as output, PacedWriter(output) as writer:
        for piece in file.pieces:
            writer.write(piece)
            meter.advance(len(piece))


def _put_in_place(draft: Path, target: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.copymode(target, draft)
    try:
        draft.rename(target)  # This replaces only an empty folder.
    except OSError:
        _check_free(target)
        raise
    sync(target.parent)
