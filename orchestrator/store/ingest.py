"""Takes a checkpoint, a delta or an adapter into the version store.

Weights that differ little from the served version are stored as a delta, however they came. Workers may stage a
version once it is checked and written, while its file is synced. Only then may it be committed.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.checkpoints.adapter import open_adapter
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.canonical import (
    Checksum,
    canonical_header,
    canonical_pieces,
    canonical_size,
    check_config,
    checksum_of,
    is_sha256,
)
from orchestrator.checkpoints.comparison import write_delta
from orchestrator.checkpoints.delta import BASE_KEY, DELTA_FILE, RESULT_KEY, is_xor, patched
from orchestrator.checkpoints.derived import BASE_FIELD, Verified, wrong_result
from orchestrator.checkpoints.files import confine, exists, open_file
from orchestrator.checkpoints.hashes import FAST, HASHES
from orchestrator.checkpoints.layout import SINGLE_FILE, adapter_folder
from orchestrator.checkpoints.lineage import check_trained_on
from orchestrator.checkpoints.reader import open_checkpoint
from orchestrator.checkpoints.saves import Save
from orchestrator.checkpoints.shard import Shard, shards_of
from orchestrator.checkpoints.slime import SlimeDelta, find_slime_delta, open_slime_delta
from orchestrator.checkpoints.tensors import PIECE, Tensors
from orchestrator.errors import Conflict, InvalidCheckpoint
from orchestrator.protocol.progress import Meter
from orchestrator.protocol.weights import StoredFile, StoredWeights, Version
from orchestrator.store.files import drop_from_cache, partial_file, sync
from orchestrator.store.reading import VersionReader, file_digest, file_paths
from orchestrator.store.saves import Saves, uploaded_save
from orchestrator.store.uploads import SCRATCH_PREFIX
from orchestrator.store.working import discard_copies
from orchestrator.store.writeback import PacedWriter

MAX_DELTAS = 64
MAX_CHAIN_GROWTH = 1.5
"""A version is stored whole once its base has that many deltas, or deltas of this many times its size.

That bounds both the disk that a version needs and the time to read it without a working copy.
"""


@dataclass(frozen=True)
class Intake:
    """What an update knows about the weights that it brings, and how it follows their ingest."""

    within: Path | None = None
    """The folder that all the source's files must be inside."""
    uploaded: bool = False
    """Whether the source is an upload. Nobody will change its files, so the store may link to one."""
    served: Version | None = None
    """The only base that a delta may have."""
    delta: bool = True
    """Whether the weights may be stored as a delta on `served`."""
    origin: str | None = None
    """The `source` that the weights get, unless they come as a delta."""
    kept: Sequence[StoredWeights] = ()
    """If one of these has the same weights, they get its checksum, which may be of an earlier kind."""
    meter: Meter = field(default_factory=Meter)
    on_readable: Callable[[StoredWeights], object] | None = None
    """Called once the weights are checked and can be read from the store."""
    merged: bool = False
    """Whether the source is a PEFT model whose adapter has been merged, so that the adapter's tensors are dropped."""
    base: Version | None = None
    """The full version that an adapter would be applied to, if that is not `served`."""
    base_names: Sequence[str] = ()
    """The names of the model that an adapter must have been trained on."""


class Ingest:
    def __init__(self, source: Path, target: Path, architecture: Architecture, intake: Intake, saves: Saves) -> None:
        self._saves = saves
        self._save: Save | None = None
        self._source = source
        self._target = target
        self._architecture = architecture
        self._intake = intake
        self._meter = intake.meter
        self._files = ExitStack()
        self._alias: str | None = None
        self._rank: int | None = None
        self._is_delta = False

    def run(self) -> StoredWeights:
        self._meter.begin("opening the checkpoint")
        if self._intake.uploaded and (save := uploaded_save(self._source)):
            self._saves.check(save)
            self._save = save
        stored = self._store()
        if self._save:
            self._saves.remember(self._save)
        return stored

    def _check_finished(self, save: Save | None) -> None:
        """Refuse a folder that is only partly saved again. An upload or a scratch folder is written only once."""
        if save and not (self._intake.uploaded or self._source.name.startswith(SCRATCH_PREFIX)):
            self._saves.check(save)
            self._save = save

    @contextmanager
    def _remembering_a_refusal(self, shards: Iterable[Shard] = ()) -> Iterator[None]:
        """Record a complete save even if its values are refused, so that the folder's next save is compared with it."""
        try:
            yield
        except InvalidCheckpoint:
            for shard in shards:
                shard.check_unchanged()
            if self._save:
                self._saves.remember(self._save)
            raise

    def _store(self) -> StoredWeights:
        source, within = self._source, self._intake.within
        check_config(source, self._architecture, within)
        with self._files:
            if not self._intake.merged and adapter_folder(source, within):
                return self._from_adapter()
            if slime := find_slime_delta(source, within):
                return self._from_slime(slime)
            if exists(confine(source, within) / DELTA_FILE):
                delta = Shard(source / DELTA_FILE, self._files.enter_context(open_file(source / DELTA_FILE, within)))
                if BASE_KEY in delta.metadata:
                    with self._remembering_a_refusal():
                        return self._from_delta(delta)
            checkpoint = open_checkpoint(source, self._architecture, within=within, merged=self._intake.merged)
            tensors = self._files.enter_context(checkpoint)
            shards, header = shards_of(tensors), canonical_header(tensors)
            shard = next(iter(shards))
            self._check_finished(None if shard.path == source else Save.of_checkpoint(source, tensors))
            is_canonical = shard.size == canonical_size(tensors) and shard.read(0, len(header)).tobytes() == header
            with self._remembering_a_refusal(shards):
                if stored := self._as_delta(tensors):
                    return stored
                # Linux prefers to cache files that have been read several times. Unless it forgets the earlier
                # versions, it may evict this one before the workers have read it.
                drop_from_cache({path for kept in self._intake.kept for path in file_paths(self._target.parent, kept)})
                return self._store_whole(tensors, shard.path if is_canonical else None)

    def _from_adapter(self) -> StoredWeights:
        adapter = self._files.enter_context(open_adapter(self._source, self._architecture, within=self._intake.within))
        self._check_finished(adapter.save)
        if base := self._intake.base or self._intake.served:
            check_trained_on(adapter.trained_on, self._intake.base_names, base.label)
        if base and adapter.base_copies:
            self._meter.begin("comparing with the base")
            with self._reader(base).without_copy().open() as tensors:
                adapter.check_base(self._source, tensors, base.label)
        self._rank = adapter.rank
        return self._store_whole(adapter.tensors)

    def _from_delta(self, delta: Shard) -> StoredWeights:
        wanted = delta.metadata[BASE_KEY]

        def is_wanted(served: Version) -> bool:
            # A checksum of the other kind cannot be compared. The result's checksum shows a wrong base all the same.
            return served.checksum == wanted or (is_sha256(wanted) and not is_sha256(served.checksum))

        served, base = self._open_base(f"the weights with checksum {wanted[:64]}", is_wanted)
        tensors = patched(base, delta)
        if is_xor(delta):
            stated = delta.metadata
            checked = {name: Verified(new, delta.path, FAST, stated.get(name, "")) for name, new in tensors.items()}
            return self._as_delta(checked) or self._store_whole(checked)
        self._meter.begin("checking the delta", served.size)
        if (checksum := checksum_of(tensors, self._meter.advance)) != delta.metadata[RESULT_KEY]:
            raise wrong_result(delta.path, "the model")
        if not self._may_follow(served):
            return self._store_whole(tensors)
        with partial_file(self._target / DELTA_FILE) as partial:
            if not self._link(delta.path, partial):
                self._meter.begin("storing the delta", delta.size)
                with partial.open("wb") as file, PacedWriter(file) as writer:
                    for start in range(0, delta.size, PIECE):
                        writer.write(delta.read(start, min(PIECE, delta.size - start)).data)
                        self._meter.advance(min(PIECE, delta.size - start))
            return self._seal_delta(partial, served, checksum if delta.tensors else None)

    def _from_slime(self, delta: SlimeDelta) -> StoredWeights:
        self._alias, wanted = delta.version, f"version {delta.base_version!r}"
        served, base = self._open_base(wanted, lambda one: delta.is_against(one.label, one.alias))
        opened = open_slime_delta(self._source, delta, base, self._architecture, self._intake.within)
        tensors = self._files.enter_context(opened)
        if stored := self._as_delta(tensors, base):
            return stored
        self._meter.begin("verifying the base", served.size)
        with self._reading_the_base():  # The delta has no checksum for a tensor that it leaves alone.
            if is_sha256(served.checksum):
                self._reader(served).check()
            elif checksum_of(base, self._meter.advance) != served.checksum:
                raise InvalidCheckpoint(f"version {served.label!r} is damaged: its checksum is wrong")
        return self._store_whole(tensors)

    def _as_delta(self, tensors: Tensors, base: Tensors | None = None) -> StoredWeights | None:
        """Store what differs from the served version, unless the whole is better. `base` is that version, if open."""
        served = self._intake.served
        if served is None or not self._may_follow(served):
            return None
        with partial_file(self._target / DELTA_FILE) as partial, ExitStack() as files:
            try:
                base = base or files.enter_context(self._reader(served).open())
                self._meter.begin("comparing with the served version", served.size)
                with partial.open("wb") as file:
                    compared = write_delta(file, tensors, base, served.checksum, self._meter.advance)
                if compared and is_sha256(served.checksum):
                    self._meter.begin("verifying the base", served.size)
                    self._reader(served).check()
            except InvalidCheckpoint as error:
                # Whole weights replace a damaged base. If the fault is their own, storing them finds it again.
                if error.field == BASE_FIELD and not self._is_delta:
                    discard_copies(self._target.parent)
                return None
            files.close()
            return compared and self._seal_delta(partial, served, compared.checksum if compared.has_changes else None)

    def _may_follow(self, base: StoredWeights) -> bool:
        """Return whether the weights may be stored as a further delta on these."""
        deltas = base.files[1:]
        has_room = len(deltas) < MAX_DELTAS and sum(delta.size for delta in deltas) < MAX_CHAIN_GROWTH * base.size
        return has_room and self._intake.delta

    def _reader(self, base: Version) -> VersionReader:
        return VersionReader(self._target.parent, base, self._architecture, self._meter)

    def _open_base(self, wanted: str, is_wanted: Callable[[Version], bool]) -> tuple[Version, Tensors]:
        """Return the served version and its tensors, if that is the base which a delta was made against."""
        served, self._is_delta = self._intake.served, True
        if served is None or not is_wanted(served):
            serving = f"version {served.label!r}" if served else "nothing"
            problem = f"the delta was made against {wanted}, but the fleet serves {serving}"
            raise Conflict(f"{problem}; send the whole checkpoint", BASE_FIELD)
        with self._reading_the_base():
            return served, self._files.enter_context(self._reader(served).open())

    @contextmanager
    def _reading_the_base(self) -> Iterator[None]:
        try:
            yield
        except InvalidCheckpoint as error:
            raise InvalidCheckpoint(f"the delta's base is unusable: {error}", BASE_FIELD) from None

    def _store_whole(self, tensors: Tensors, original: Path | None = None) -> StoredWeights:
        """`original` is a file that has the canonical bytes already."""
        path, size = self._target / SINGLE_FILE, canonical_size(tensors)
        checksum, digest = Checksum(tensors), HASHES[FAST]()
        with partial_file(path) as partial:
            linked = self._link(original, partial)
            with partial.open("rb" if linked else "wb") as file, PacedWriter(file) as writer:
                self._meter.begin("checking" if linked else "checking and copying", size)
                for piece in canonical_pieces(self._source, tensors, checksum=checksum):
                    self._meter.advance(len(piece))
                    digest.update(piece)
                    if not linked:
                        writer.write(piece)
            known = (kept.checksum for kept in self._intake.kept if kept.digest == digest.hexdigest())
            weights = self._describe(next(known, checksum.hexdigest()), size, digest.hexdigest())
            return self._seal(partial, path, weights)

    def _link(self, original: Path | None, partial: Path) -> bool:
        if original and self._intake.uploaded:
            with suppress(OSError):  # Some file systems have no hard links, and there the file is copied.
                os.link(original, partial)
                return True
        return False

    def _describe(self, checksum: str, size: int, digest: str | None) -> StoredWeights:
        source = None if self._is_delta else self._intake.origin
        weights = StoredWeights(folder=self._target.name, checksum=checksum, size=size, digest=digest)
        return weights.replace(alias=self._alias, rank=self._rank, source=source)

    def _seal_delta(self, partial: Path, base: Version, checksum: str | None) -> StoredWeights:
        """`checksum` is `None` if nothing has changed, so that the weights keep a checksum of an earlier kind."""
        with open_file(partial) as file:
            delta = Shard(partial, file)
            stored = StoredFile(folder=self._target.name, size=delta.size, digest=file_digest(delta))
        weights = self._describe(checksum or base.checksum, base.size, None if checksum else base.digest)
        return self._seal(partial, self._target / DELTA_FILE, weights.replace(chain=[*base.files, stored]))

    def _seal(self, partial: Path, path: Path, weights: StoredWeights) -> StoredWeights:
        if self._intake.on_readable:
            # A crash may now leave a damaged file under its final name. No committed state names it, so it is pruned.
            partial = partial.replace(path)
            self._intake.on_readable(weights)
        self._meter.begin("syncing to disk", partial.stat().st_size, partial.stat().st_size)
        sync(partial)
        partial.replace(path)
        sync(path.parent)
        return weights
