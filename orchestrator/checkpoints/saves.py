"""Tells a folder that is being saved again from one that is finished.

Safetensors files carry no checksum and no step, and frozen layers leave some of them equal from save to save. So this
goes by the files' sizes and times: a save writes all of them, and a folder in which only some have changed is a mix.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel

from orchestrator.checkpoints.layout import NUMBERED_SHARD
from orchestrator.checkpoints.shard import StoredTensor
from orchestrator.errors import InvalidCheckpoint

SAVE_FILE = "regatta-save.json"
"""In an upload, the `Save` of the folder that it was made from."""


class _Written(NamedTuple):
    size: int
    mtime_ns: int
    ctime_ns: int
    """A copy that keeps its original's time changes only this. So does a `chmod`, which is no save."""


class Save(BaseModel):
    """A folder's files, as they were when they were opened."""

    folder: str
    files: dict[str, _Written]
    other_shards: dict[str, _Written]
    """Those that were not read. A save with another number of shards begins beside the old ones."""

    @classmethod
    def of(cls, folder: Path, opened: Mapping[Path, os.stat_result]) -> Self:
        files, others = {os.path.relpath(path, folder): _written(stat) for path, stat in opened.items()}, {}
        with suppress(OSError):  # The trainer may delete the folder as soon as its files are open.
            unread = (path for path in folder.iterdir() if path.name not in files)
            others = {path.name: _written(path.lstat()) for path in unread if NUMBERED_SHARD.fullmatch(path.name)}
        return cls(folder=ascii(os.path.realpath(folder))[1:-1], files=files, other_shards=others)

    @classmethod
    def of_checkpoint(cls, folder: Path, tensors: Mapping[str, StoredTensor]) -> Self:
        return cls.of(folder, {tensor.shard.path: tensor.shard.opened_as for tensor in tensors.values()})

    def check_follows(self, earlier: "Save") -> None:
        before = earlier.files | earlier.other_shards
        old = [name for name, written in self.files.items() if earlier.files.get(name) == written]
        new = [
            name
            for name, written in (self.files | self.other_shards).items()
            if name not in before or before[name][:2] != written[:2]
        ]
        if old and new:
            raise InvalidCheckpoint(
                f"{self.folder} is half-written: {min(new)} has been saved since the folder was last read, and "
                f"{min(old)} has not; publish it once the save has ended, or touch the files that are meant to stay"
            )


def _written(stat: os.stat_result) -> _Written:
    return _Written(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
