"""Working copies: a served version's canonical file, so that reading it does not mean applying a long chain of deltas.

working/<id>/weights      the file, which is patched in place after each commit and is never synced
working/<id>/stamp.json   what it holds

A copy is only a cache. Whoever reads one verifies the result, and goes back to the stored files if that fails. Only the
coordinator changes copies, and it may delete any of them at any time.
"""

import fcntl
import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from pydantic import BaseModel, ValidationError

from orchestrator.checkpoints.files import open_file
from orchestrator.checkpoints.shard import Shard
from orchestrator.errors import InvalidCheckpoint

WEIGHTS, STAMP = "weights", "stamp.json"
FileMark = tuple[str, int, int, int]
"""A stored file's folder, inode, size and time of writing."""


class Stamp(BaseModel):
    boot: str
    """Pages that were never synced can be trusted only under the kernel that has them."""
    files: list[FileMark]
    """The chain that the copy has, or is being patched to have. A file that was written to since is damaged."""
    applied: int
    """How many of `files` are wholly in the copy. Any value of the others may or may not be."""

    @classmethod
    def read(cls, folder: Path) -> "Stamp | None":
        with suppress(OSError, ValidationError):
            return cls.model_validate_json((folder / STAMP).read_bytes())
        return None

    def write(self, folder: Path) -> None:
        (partial := folder / f"{STAMP}.partial").write_text(self.model_dump_json())
        partial.replace(folder / STAMP)

    def leads_to(self, chain: list[FileMark]) -> bool:
        """Return whether the chain's files from `applied` on turn the copy into that version."""
        return self.boot == this_boot() and self.files == chain[: len(self.files)]


@cache
def this_boot() -> str:
    with suppress(OSError):  # Only Linux has this file.
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return platform.node()


def marks(paths: Iterable[Path]) -> list[FileMark]:
    stats = ((path.parent.name, path.stat()) for path in paths)
    return [(folder, stat.st_ino, stat.st_size, stat.st_mtime_ns) for folder, stat in stats]


def working_folder(versions: Path) -> Path:
    return versions.with_name("working")


@contextmanager
def open_copy(versions: Path, chain: Sequence[Path]) -> Iterator[tuple[Shard, int] | None]:
    """Yield a copy and the number of the chain's files that it replaces. It goes no further along while it is open."""
    best: tuple[Shard, int] | None = None
    with ExitStack() as held:
        for path in working_folder(versions).glob(f"*/{WEIGHTS}") if len(chain) > 1 else ():
            with suppress(OSError, InvalidCheckpoint), ExitStack() as trying:
                file = trying.enter_context(open_file(path))
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                stamp = Stamp.read(path.parent)
                if stamp and stamp.applied > (best[1] if best else 0) and stamp.leads_to(marks(chain)):
                    best = Copy(path, file), stamp.applied
                    held.close()
                    held.enter_context(trying.pop_all())
        yield best


def discard_copies(versions: Path) -> bool:
    """Delete all copies, since one may be damaged or their room is needed. Return whether there was any."""
    paths = list(working_folder(versions).glob(f"*/{WEIGHTS}"))
    for path in paths:
        with suppress(OSError):
            path.unlink()
    return bool(paths)


class Copy(Shard):
    def check_unchanged(self) -> None:
        """It may be patched while it is read, but only with deltas that the reader applies as well."""
