"""Sends a checkpoint or an adapter to the API, for a trainer that shares no disk with the coordinator."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import TypeVar

import httpx

from orchestrator.checkpoints.adapter import adapter_file
from orchestrator.checkpoints.files import exists, open_file
from orchestrator.checkpoints.hashes import FAST, HASHES
from orchestrator.checkpoints.layout import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    INDEX_FILE,
    SINGLE_FILE,
    adapter_folder,
    weight_files,
)
from orchestrator.checkpoints.saves import SAVE_FILE, Save, Written
from orchestrator.checkpoints.slime import find_slime_delta
from orchestrator.errors import InvalidCheckpoint, Unavailable
from orchestrator.net import transfers
from orchestrator.protocol.progress import Meter
from orchestrator.store.uploads import FILE_NAME, SCRATCH_PREFIX, check_name, format_checksums

_TIMEOUT = 120.0
"""This is long because the API answers only once a file is on its disk, well after the last byte."""

T = TypeVar("T")


def upload_checkpoint(
    api_url: str, api_key: str | None, folder: Path, meter: Meter | None = None, *, merged: bool = False
) -> str:
    """Returns the id to give `update_weights` as `upload`. Optimizer state and the tokenizer are not sent."""
    with ExitStack() as stack:
        # All are opened first, so that the trainer may delete the folder meanwhile.
        files = {
            name: _UploadFile(path, stack.enter_context(open_file(path)))
            for name, path in _files_to_upload(folder, merged).items()
        }
        save = _save_of(folder, files)
        meter = meter or Meter()
        meter.begin("uploading", sum(file.size for file in files.values()))
        api = stack.enter_context(transfers.open_api(api_url, api_key, timeout=_TIMEOUT))
        upload: str = _with_retries(api, lambda: transfers.checked(api, api.post("/v1/uploads"))).json()["id"]
        route = f"/v1/uploads/{upload}"
        try:
            checksums = {
                name: _with_retries(api, partial(file.send, api, f"{route}/{name}", meter))
                for name, file in files.items()
            }
            if save:
                put = partial(api.put, f"{route}/{SAVE_FILE}", content=save.model_dump_json())
                checksums[SAVE_FILE] = _with_retries(api, lambda: transfers.checked(api, put())).json()["sha256"]
            for file in files.values():
                file.check_unchanged()
            _with_retries(api, lambda: transfers.checked(api, api.post(route, content=format_checksums(checksums))))
        except BaseException:
            with suppress(httpx.HTTPError):  # If this fails, the coordinator removes the upload once it is stale.
                api.delete(route, timeout=5)
            raise
        return upload


def _save_of(source: Path, files: dict[str, "_UploadFile"]) -> Save | None:
    """Only the store remembers what a folder was like, since each upload may come from a new process."""
    opened = {file.path: file.written() for name, file in files.items() if name not in ("config.json", INDEX_FILE)}
    if source.name.startswith(SCRATCH_PREFIX) or list(opened) == [source] or find_slime_delta(source):
        return None
    return Save.of(source.parent if source in opened else source, opened)


def _files_to_upload(source: Path, merged: bool) -> dict[str, Path]:
    """The files that the coordinator would read, by their names in the upload."""
    if folder := adapter_folder(source):
        model_config = ["config.json"] if exists(source / "config.json") else []
        return {name: folder / name for name in (ADAPTER_CONFIG, *model_config)} | {ADAPTER_FILE: adapter_file(folder)}
    delta = find_slime_delta(source)
    shards = sorted(set(delta.weight_map.values())) if delta else None
    weights = weight_files(source, merged=merged) if shards is None else [source / name for name in shards]
    extras = [source / name for name in ("config.json", INDEX_FILE, SAVE_FILE) if exists(source / name)]
    if len(weights) == 1 and source / INDEX_FILE not in extras:
        keeps_name = weights[0] != source and FILE_NAME.fullmatch(weights[0].name)
        return {weights[0].name if keeps_name else SINGLE_FILE: weights[0]} | {path.name: path for path in extras}
    for path in weights:
        if path.parent != source:
            raise InvalidCheckpoint(f"{source / INDEX_FILE} names {path}; to be uploaded, a shard must lie beside it")
        check_name(path.name)
    return {path.name: path for path in (*extras, *weights)}


def _with_retries(api: httpx.Client, attempt: Callable[[], T]) -> T:
    failures: list[float] = []

    def keep_trying(_: Unavailable) -> bool:
        failures.append(time.monotonic())
        return failures[-1] - failures[0] < transfers.RETRY_SECONDS

    return transfers.with_retries(api, attempt, keep_trying)


class _UploadFile:
    def __init__(self, path: Path, file: FileIO) -> None:
        self.path = path
        self._file = file
        self.opened = os.fstat(file.fileno())
        self.size = self.opened.st_size
        self._sent = 0

    def send(self, api: httpx.Client, route: str, meter: Meter) -> str:
        """Upload the file, and return its checksum."""
        digest, size = HASHES[FAST](), self.size
        meter.advance(-self._sent)  # An attempt that broke does not count.
        self._sent = 0

        def chunks() -> Iterator[bytes]:
            for start in range(0, size, transfers.CHUNK_BYTES):
                chunk = self._read(start, min(transfers.CHUNK_BYTES, size - start))
                digest.update(chunk)
                yield chunk
                self._sent += len(chunk)
                meter.advance(len(chunk))

        response = api.put(route, params={"hash": FAST}, content=chunks(), headers={"Content-Length": str(size)})
        if transfers.checked(api, response).json()[FAST] != digest.hexdigest():
            raise Unavailable(f"{self.path} was damaged on its way to {transfers.name_of(api)}")
        return digest.hexdigest()

    def written(self) -> Written:
        return Written.of(self._file, self.opened)

    def check_unchanged(self) -> None:
        now = os.fstat(self._file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.opened.st_size, self.opened.st_mtime_ns):
            raise InvalidCheckpoint(f"{self.path} changed while it was being uploaded")

    def _read(self, start: int, count: int) -> bytes:
        try:
            chunk = os.pread(self._file.fileno(), count, start)
        except OSError as error:
            raise InvalidCheckpoint(f"{self.path} cannot be read: {error.strerror}") from None
        self.check_unchanged()
        return chunk
