"""Tells a folder that is being saved again from one that is finished.

Safetensors files carry no checksum and no step, and frozen layers leave some of them equal from save to save. So this
goes by which files have been written: a save writes every shard, and a folder in which only some have changed is a mix.
The order of the files' times says nothing, since `cp -r` may copy the index between two shards.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel

from orchestrator.checkpoints.hashes import FAST, HASHES
from orchestrator.checkpoints.layout import ADAPTER_CONFIG, NUMBERED_SHARD
from orchestrator.checkpoints.shard import shards_of
from orchestrator.checkpoints.tensors import Tensors
from orchestrator.errors import InvalidCheckpoint

SAVE_FILE = "regatta-save.json"
"""In an upload, the `Save` of the folder that it was made from."""
_SAMPLES, _SAMPLE_BYTES = 16, 16 << 10


class Written(NamedTuple):
    """A file's state at one moment. This leaves out its ctime, which a `chmod` or a new hard link changes."""

    size: int
    mtime_ns: int
    inode: int
    sample: str = ""
    """A digest of parts of it, for a write that keeps its time or comes within one tick of the clock."""

    @classmethod
    def of(cls, file: FileIO, stat: os.stat_result) -> Self:
        digest = HASHES[FAST]()
        try:
            for offset in range(0, stat.st_size, max(_SAMPLE_BYTES, stat.st_size // _SAMPLES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
        except OSError as error:
            raise InvalidCheckpoint(f"a file of the checkpoint cannot be read: {error.strerror}") from None
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ino, digest.hexdigest())

    def has_other_bytes(self, earlier: "Written") -> bool:
        return self.size != earlier.size or bool(self.sample and earlier.sample and self.sample != earlier.sample)


class Save(BaseModel):
    """A folder's files, as they were when they were opened."""

    folder: str
    files: dict[str, Written]
    other_shards: dict[str, Written]
    """The shards that were not read. A save with another number of shards begins beside the old ones."""

    @classmethod
    def of(cls, folder: Path, opened: Mapping[Path, Written]) -> Self:
        files, others = {os.path.relpath(path, folder): written for path, written in opened.items()}, {}
        with suppress(OSError):  # The trainer may delete the folder as soon as its files are open.
            unread = (path for path in folder.iterdir() if path.name not in files)
            stats = {path.name: path.lstat() for path in unread if NUMBERED_SHARD.fullmatch(path.name)}
            others = {name: Written(stat.st_size, stat.st_mtime_ns, stat.st_ino) for name, stat in stats.items()}
        return cls(folder=ascii(os.path.realpath(folder))[1:-1], files=files, other_shards=others)

    @classmethod
    def of_checkpoint(cls, folder: Path, tensors: Tensors) -> Self:
        return cls.of(folder, {shard.path: Written.of(shard.file, shard.opened_as) for shard in shards_of(tensors)})

    def check_follows(self, earlier: "Save") -> None:
        """An adapter's config may stay as its weights move on, and is new only if it says something else."""
        before = earlier.files | earlier.other_shards
        old = [name for name, now in self.files.items() if earlier.files.get(name) == now and name != ADAPTER_CONFIG]
        new = [
            name
            for name, now in (self.files | self.other_shards).items()
            if name not in before
            or now.has_other_bytes(before[name])
            or (now.mtime_ns != before[name].mtime_ns and name != ADAPTER_CONFIG)
        ]
        if old and new:
            raise InvalidCheckpoint(
                f"{self.folder} is half-written: {min(new)} has been saved since the folder was last read, and "
                f"{min(old)} has not; publish it once the save has ended, or touch the files that are meant to stay"
            )
