"""Closes the data folder to other users. Every role does so at its start, so no writer needs to choose permissions."""

import stat
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import StartupError

_PARTS = ("store", "archive", "downloads", "redis")
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def close_data_folder(folder: Path, *, create: bool) -> None:
    """A folder that is not this user's to close, such as /tmp or a mounted volume, gets closed parts instead."""
    try:
        if not create and not folder.is_dir():
            return
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not folder.stat().st_mode & stat.S_ISVTX:
            with suppress(PermissionError):
                _close(folder)
        for part in (folder / name for name in _PARTS):
            if create and folder.stat().st_mode & _OTHERS:
                part.mkdir(0o700, exist_ok=True)
            if part.is_dir():  # It may be a link to another disk, which the folder's own permissions do not cover.
                _close(part)
    except OSError as error:
        raise StartupError(f"cannot use --data-dir {folder}: {error.strerror}; give a folder of this user's") from None


def _close(folder: Path) -> None:
    mode = stat.S_IMODE(folder.stat().st_mode)
    if mode & _OTHERS:
        folder.chmod(mode & ~_OTHERS)
