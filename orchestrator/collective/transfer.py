"""One update's tensors on their way into an upload. Each is checked when it is announced, before any of it is taken.

They lie in one safetensors file in the order of their arrival, after room for the header, which is written last.
"""

import threading
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orchestrator.checkpoints.architecture import EMBEDDING, OUTPUT_HEAD, Architecture
from orchestrator.checkpoints.hashes import FAST, HASHES
from orchestrator.checkpoints.layout import SINGLE_FILE
from orchestrator.checkpoints.names import single_experts
from orchestrator.checkpoints.reader import by_canonical_name, check_form
from orchestrator.checkpoints.shard import safetensors_header
from orchestrator.checkpoints.tensors import DTYPES, PIECE, TORCH_DTYPES, byte_size
from orchestrator.collective.calls import Announced
from orchestrator.errors import Conflict, InvalidCheckpoint, UpdateRefused
from orchestrator.store.files import remove_folder
from orchestrator.store.uploads import OPEN, Uploads, size_limit

SOURCE = "the transfer"
TWINS = {EMBEDDING, OUTPUT_HEAD}
_ENTRY_BYTES = 160
"""The most that a tensor's entry takes in the header, beside its name."""
_PAGE = 4096
_PREFIX = "0" * 12
"""This begins the id of a transfer's upload, and of no other."""


@dataclass(frozen=True)
class _Described:
    name: str
    dtype: str
    shape: tuple[int, ...]

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        raise TypeError("an announced tensor has no values")


class Expected:
    """The tensors that a trainer may send for an architecture."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture, self.most_bytes = architecture, size_limit(architecture)
        self._needed, self._parts = architecture.tensor_shapes(), single_experts(architecture)
        self.shapes = {OUTPUT_HEAD: self._needed[EMBEDDING]} | self._needed
        self.shapes |= {name: shape for parts in self._parts.values() for name, shape in parts.items()}
        self.header_bytes = (sum(len(name) + _ENTRY_BYTES for name in self.shapes) // _PAGE + 1) * _PAGE

    def check(self, tensors: Sequence[_Described], *, whole: bool = False) -> dict[str, _Described]:
        """Return those that the model uses, under their canonical names."""
        found = by_canonical_name(SOURCE, tensors, self.architecture, whole=whole)
        for name, tensor in found.items():
            if name in self.shapes:
                check_form(SOURCE, tensor, self.shapes[name])
            elif 0 not in tensor.shape:
                raise InvalidCheckpoint(f"{SOURCE}: unexpected tensor {tensor.name}")
        return {name: tensor for name, tensor in found.items() if name in self.shapes}

    def missing(self, arrived: set[str]) -> list[str]:
        if self.architecture.tied_embeddings and arrived & TWINS:
            arrived = arrived | TWINS
        absent = (name for name in self._needed if name not in arrived)
        return [name for name in absent if not arrived.issuperset(self._parts.get(name, [name]))]


class Transfer:
    def __init__(self, expected: Expected, store_root: Path, *, is_explicit: bool) -> None:
        self.is_explicit = is_explicit
        """Whether the trainer began it with a call, and so will end it with one."""
        self.upload = _PREFIX + uuid.uuid4().hex[len(_PREFIX) :]
        self.version: str | None = None
        self.abort_all = False
        self.first_bucket: Sequence[Announced] = ()
        self.opening: set[str] = set()
        """The first tensors that were stored."""
        self.is_outdated = False
        """Whether a pause has come since it began, which is how the next update begins."""
        self.twin_checksum: str | None = None
        self.stored: dict[str, _Described] = {}
        self._places: dict[str, int] = {}
        self._expected, self._end, self._total = expected, expected.header_bytes, 0
        self._announced: list[_Described] = []
        self._finished = Uploads(store_root.absolute()).root / self.upload
        self.path = self._finished.with_suffix(OPEN) / SINGLE_FILE
        self._moving = threading.Lock()

    def announce(self, tensors: Sequence[Announced]) -> tuple[list[int], list[int | None]]:
        """Return each tensor's size, and its place in the file. One that the model does not use has no place."""
        self.first_bucket = self.first_bucket or tensors
        described = [_describe(*tensor) for tensor in tensors]
        used = self._expected.check(described)
        if twice := used.keys() & self.stored.keys():
            raise InvalidCheckpoint(f"{SOURCE} has tensor {min(twice)} twice")
        sizes = [byte_size(tensor) for tensor in described]
        self._total += sum(sizes)
        self._announced += described
        if self._total > self._expected.most_bytes or len(self._announced) > 2 * len(self._expected.shapes) + 4096:
            raise InvalidCheckpoint(f"{SOURCE} is larger than any checkpoint of the served model")
        for tensor in used.values():
            self._places[tensor.name], self._end = self._end, self._end + byte_size(tensor)
        self.stored |= used
        self.opening = self.opening or set(used)
        return sizes, [self._places.get(tensor.name) for tensor in described]

    def hash_lone_twin(self) -> None:
        """If only one of a tied pair has come, keep its checksum, since the other may follow the update."""
        if len(twins := TWINS & self.stored.keys()) == 1:
            tensor, digest = self.stored[twins.pop()], HASHES[FAST]()
            values = np.memmap(self.path, DTYPES[tensor.dtype], "r", self._places[tensor.name], tensor.shape).ravel()
            for start in range(0, len(values), PIECE):
                digest.update(values[start : start + PIECE].astype(np.float32))
            self.twin_checksum = digest.hexdigest()

    def missing(self) -> list[str]:
        return self._expected.missing(set(self.stored))

    def trails(self, last: "Transfer") -> bool:
        """Return whether this first bucket is a rest that `last` did not need, and raise if it begins no update.

        An update begins as the one before did, unless it has another label. A late or repeated bucket would otherwise
        put earlier weights into the next update.
        """
        if not self.stored or (last.twin_checksum and self.stored.keys() <= TWINS - last.stored.keys()):
            return True
        if self.opening.isdisjoint(last.opening) and last.opening and self.version in (None, last.version):
            raise Conflict(f"tensor {min(self.opening)} came after its update had ended; pause before each update")
        return False

    def seal(self, *, may_lack_twin: bool) -> None:
        """Turn the file into a finished upload. Like one that a trainer writes in place, it is not synced."""
        if missing := self.missing():
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise InvalidCheckpoint(f"{SOURCE} ended without tensor {missing[0]}{more}")
        self._expected.check(self._announced, whole=True)  # Only now can a deeper model be told from a prediction head.
        entries = {name: (tensor.dtype, tensor.shape, byte_size(tensor)) for name, tensor in self.stored.items()}
        text = safetensors_header(entries, {"format": "pt"})[8:].ljust(self._expected.header_bytes - 8)
        try:
            if may_lack_twin:
                self.hash_lone_twin()
            with self._moving:
                with self.path.open("r+b") as file:
                    file.write(len(text).to_bytes(8, "little") + text)
                self.path.parent.rename(self._finished)
        except OSError as error:
            raise UpdateRefused(f"the version store could not take {SOURCE}: {error.strerror}") from None

    def remove(self) -> None:
        with self._moving:
            remove_folder(self.path.parent)
            remove_folder(self._finished)


def remove_unfinished(store_root: Path) -> None:
    """Remove the transfers of an API that was killed together with its receivers."""
    for folder in Uploads(store_root).root.glob(f"{_PREFIX}*{OPEN}"):
        remove_folder(folder)


def _describe(name: str, dtype: str, shape: tuple[int, ...]) -> _Described:
    if (stored_as := TORCH_DTYPES.get(dtype.removeprefix("torch."))) is None:
        raise InvalidCheckpoint(f"tensor {name} is {dtype}; convert it to float32, float16 or bfloat16")
    return _Described(name, stored_as, shape)
