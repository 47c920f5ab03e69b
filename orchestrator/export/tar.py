"""An export as a tar stream. Its last file has the others' checksums, as `xxh128sum` prints them.

`tarfile` only makes and reads the headers, since it cannot yield an archive piece by piece.
"""

import re
import tarfile
import time
from collections.abc import Iterable, Iterator

from orchestrator.checkpoints.hashes import FAST, HASHES
from orchestrator.errors import Unavailable
from orchestrator.export.streams import Cutter, File, Piece
from orchestrator.store.uploads import format_checksums

CHECKSUMS = "XXH128SUMS"
_NAME = re.compile(r"(\w+/){0,2}\w[\w.-]*", re.ASCII)


def as_tar(files: Iterable[File]) -> Iterator[Piece]:
    checksums: dict[str, str] = {}
    for file in files:
        yield from _member(file._replace(pieces=_hashed(file, checksums)))
    yield from _member(File.of_text(CHECKSUMS, format_checksums(checksums)))
    yield bytes(2 * tarfile.BLOCKSIZE)


def from_tar(pieces: Iterable[Piece]) -> Iterator[File]:
    """The files are valid only if the iterator ends without an error."""
    stream, checksums = Cutter(pieces), dict[str, str]()
    while (file := _next_member(stream)).name != CHECKSUMS:
        yield file._replace(pieces=_hashed(file, checksums))
        stream.read(-file.size % tarfile.BLOCKSIZE)
    expected = format_checksums(checksums).encode()
    if file.size != len(expected) or stream.read(file.size) != expected:
        raise Unavailable("the export was damaged on its way")


def _member(file: File) -> Iterator[Piece]:
    header = tarfile.TarInfo(file.name)
    header.size, header.mtime = file.size, int(time.time())
    yield header.tobuf(tarfile.GNU_FORMAT)
    yield from file.pieces
    yield bytes(-file.size % tarfile.BLOCKSIZE)


def _next_member(stream: Cutter) -> File:
    try:
        header = tarfile.TarInfo.frombuf(bytes(stream.read(tarfile.BLOCKSIZE)), "utf-8", "replace")
    except tarfile.HeaderError:
        raise Unavailable("the answer is not an export, or was damaged on its way") from None
    if not (header.isreg() and header.size >= 0 and _NAME.fullmatch(header.name)):
        raise Unavailable(f"an export has no such file as {header.name!r}")
    return File(header.name, header.size, stream.take(header.size))


def _hashed(file: File, checksums: dict[str, str]) -> Iterator[Piece]:
    digest = HASHES[FAST]()
    for piece in file.pieces:
        digest.update(piece)
        yield piece
    checksums[file.name] = digest.hexdigest()
