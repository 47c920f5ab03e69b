"""Closes the data folder to other users. Every role does so at its start, so no writer needs to choose permissions."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import StartupError

_FOLDERS = ("store", "archive", "downloads", "redis")
_FILES = ("up.lock", "children.lock", "api-url")
_PARTS = (*_FOLDERS, *_FILES, "starting.json", "starting.json.partial", "connection.env", "connection.env.partial")
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def close_data_folder(folder: Path, *, create: bool) -> None:
    """Close the folder. If it has other uses, as /tmp or a team's folder has, close only Regatta's parts of it."""
    try:
        if not create and not folder.is_dir():
            return
        folder.mkdir(0o700, parents=True, exist_ok=True)
        top = folder.stat()
        # A folder's owner can replace what is in it. That is accepted only from root, or in a group's folder.
        if top.st_mode & (stat.S_IWGRP | stat.S_IWOTH) != stat.S_IWGRP:
            _check_owner(folder, top.st_uid, may_be_root=True)
        _check_parts(folder)
        is_ours = top.st_uid == os.geteuid() and not top.st_mode & stat.S_ISVTX
        if is_ours and all(entry.name in _PARTS for entry in folder.iterdir()):
            _close(folder)
        elif create and top.st_mode & _OTHERS:
            _make_parts(folder)
        _check_parts(folder)  # Another user may have added a part since the first check.
        for name in _PARTS:  # A part may be a link to another disk, which the folder's own permissions do not cover.
            with suppress(FileNotFoundError):
                _close(folder / name)
    except OSError as error:
        raise StartupError(f"cannot use --data-dir {folder}: {error.strerror}; give a folder of this user's") from None


def _check_parts(folder: Path) -> None:
    for part in (folder / name for name in _PARTS):
        with suppress(FileNotFoundError):
            _check_owner(part, part.lstat().st_uid, may_be_root=True)
            _check_owner(part, part.stat().st_uid, may_be_root=False)


def _check_owner(path: Path, owner: int, *, may_be_root: bool) -> None:
    if owner != os.geteuid() and not (may_be_root and owner == 0):
        raise StartupError(
            f"{path} belongs to user {owner}, who could read or replace the fleet's data; give another --data-dir, "
            f"run as that user, or if you trust what it holds, have it given to user {os.geteuid()} with `chown -R`"
        )


def _make_parts(folder: Path) -> None:
    for name in _FOLDERS:
        with suppress(FileExistsError):
            (folder / name).mkdir(0o700)
    for name in _FILES:
        with suppress(FileExistsError):
            (folder / name).touch(0o600, exist_ok=False)


def _close(path: Path) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & _OTHERS:
        path.chmod(mode & ~_OTHERS)
