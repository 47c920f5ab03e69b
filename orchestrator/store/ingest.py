"""Takes a checkpoint, a delta or an adapter into the version store.

One pass checks every value and writes the file. Workers may stage it from then on, while the file is synced and its
SHA-256 is finished. Only then may it be committed.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.checkpoints.adapter import open_adapter
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.canonical import canonical_header, canonical_pieces, canonical_size, check_config
from orchestrator.checkpoints.delta import BASE_FIELD, BASE_KEY, DELTA_FILE, encode_delta, patched, verified
from orchestrator.checkpoints.files import confine, exists, open_file
from orchestrator.checkpoints.hashes import FAST, HASHES
from orchestrator.checkpoints.layout import SINGLE_FILE, adapter_folder
from orchestrator.checkpoints.lineage import check_trained_on
from orchestrator.checkpoints.reader import open_checkpoint
from orchestrator.checkpoints.saves import Save
from orchestrator.checkpoints.shard import Shard, shards_of
from orchestrator.checkpoints.slime import SlimeDelta, find_slime_delta, open_slime_delta
from orchestrator.checkpoints.tensors import Tensors
from orchestrator.errors import Conflict, InvalidCheckpoint
from orchestrator.protocol.progress import Meter
from orchestrator.protocol.weights import StoredFile, StoredWeights, Version
from orchestrator.store.checksum import Checksum, growing
from orchestrator.store.files import drop_from_cache, partial_file, sync
from orchestrator.store.reading import VersionReader, file_paths
from orchestrator.store.saves import Saves, uploaded_save
from orchestrator.store.uploads import SCRATCH_PREFIX
from orchestrator.store.writeback import PacedWriter

MAX_DELTAS = 12
"""A version is stored as at most this many deltas, since each slows every read. The next one is stored whole."""


@dataclass(frozen=True)
class Intake:
    """What an update knows about the weights that it brings, and how it follows their ingest."""

    within: Path | None = None
    """The folder that all the source's files must be inside."""
    uploaded: bool = False
    """Whether the source is an upload. Nobody will change its files, so the store may link to one."""
    served: Version | None = None
    """The only base that a delta may have."""
    kept: Sequence[StoredWeights] = ()
    """If one of these has the same weights, its checksum is not computed again."""
    meter: Meter = field(default_factory=Meter)
    on_readable: Callable[[StoredWeights], object] | None = None
    """Called once the weights are checked and can be read from the store. Their `checksum` is still empty."""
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
            # Linux prefers to cache files that have been read several times. Unless it forgets the earlier versions,
            # it may evict this one before the workers have read it.
            drop_from_cache({path for kept in self._intake.kept for path in file_paths(self._target.parent, kept)})
            with self._remembering_a_refusal(shards):
                return self._store_whole(tensors, shard.path if is_canonical else None)

    def _from_adapter(self) -> StoredWeights:
        adapter = self._files.enter_context(open_adapter(self._source, self._architecture, within=self._intake.within))
        self._check_finished(adapter.save)
        if base := self._intake.base or self._intake.served:
            check_trained_on(adapter.trained_on, self._intake.base_names, base.label)
        if base and adapter.base_copies:
            self._meter.begin("comparing with the base")
            with self._reader(base).open() as tensors:
                adapter.check_base(self._source, tensors, base.label)
        self._rank = adapter.rank
        return self._store_whole(adapter.tensors)

    def _from_delta(self, delta: Shard) -> StoredWeights:
        wanted = delta.metadata[BASE_KEY]
        served, base = self._open_base(f"the weights with checksum {wanted[:64]}", lambda one: one.checksum == wanted)
        tensors = verified(patched(base, delta), delta)
        if len(served.files) > MAX_DELTAS:
            return self._store_whole(tensors)
        checksum = self._hashing(canonical_pieces(self._source, patched(base, delta), check=False))
        return self._store_delta(tensors, served, checksum, [delta.read(0, delta.size).data], delta.path)

    def _from_slime(self, delta: SlimeDelta) -> StoredWeights:
        self._alias, wanted = delta.version, f"version {delta.base_version!r}"
        served, base = self._open_base(wanted, lambda one: delta.is_against(one.label, one.alias))
        opened = open_slime_delta(self._source, delta, base, self._architecture, self._intake.within)
        tensors = self._files.enter_context(opened)
        checksum = self._hashing(canonical_pieces(self._source, tensors, check=False))
        self._meter.begin("verifying the base", served.size)
        with self._reading_the_base():  # The delta has no checksum for a tensor that it leaves alone.
            self._reader(served).check()
        self._meter.begin("converting the delta", served.size)
        fits = len(served.files) <= MAX_DELTAS
        if fits and (encoded := encode_delta(tensors, base, served.checksum, self._meter.advance)):
            return self._store_delta(tensors, served, checksum, encoded, None)
        return self._store_whole(tensors, checksum=checksum)

    def _hashing(self, pieces: Iterator[memoryview]) -> Checksum:
        return self._files.enter_context(closing(Checksum(pieces)))

    def _reader(self, base: Version) -> VersionReader:
        return VersionReader(self._target.parent, base, self._architecture, self._meter)

    def _open_base(self, wanted: str, is_wanted: Callable[[Version], bool]) -> tuple[Version, Tensors]:
        """Return the served version and its tensors, if that is the base which a delta was made against."""
        served = self._intake.served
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

    def _store_whole(
        self, tensors: Tensors, original: Path | None = None, checksum: Checksum | None = None
    ) -> StoredWeights:
        """`original` is a file that has the canonical bytes already. `checksum` is given if it is under way."""
        path, size = self._target / SINGLE_FILE, canonical_size(tensors)
        with partial_file(path) as partial:
            linked = self._link(original, partial)
            with partial.open("rb" if linked else "wb") as file, PacedWriter(file) as writer:
                checksum = checksum or self._hashing(growing(self._files.enter_context(partial.open("rb")), size))
                self._meter.begin("checking" if linked else "checking and copying", size)
                digest = self._digest(canonical_pieces(self._source, tensors), None if linked else writer.write)
            return self._seal(partial, path, self._describe(size, digest), checksum)

    def _store_delta(
        self, tensors: Tensors, base: Version, checksum: Checksum, encoded: list[memoryview], original: Path | None
    ) -> StoredWeights:
        self._meter.begin("checking the delta", base.size)
        weights = self._describe(base.size, self._digest(canonical_pieces(self._source, tensors)))
        path, size = self._target / DELTA_FILE, sum(map(len, encoded))
        with partial_file(path) as partial:
            linked = self._link(original, partial)
            with partial.open("rb" if linked else "wb") as file, PacedWriter(file) as writer:
                self._meter.begin("storing the delta", size)
                digest = self._digest(encoded, None if linked else writer.write)
            chain = [*base.files, StoredFile(folder=self._target.name, size=size, digest=digest)]
            return self._seal(partial, path, weights.replace(chain=chain), checksum)

    def _link(self, original: Path | None, partial: Path) -> bool:
        if original and self._intake.uploaded:
            with suppress(OSError):  # Some file systems have no hard links, and there the file is copied.
                os.link(original, partial)
                return True
        return False

    def _digest(self, pieces: Iterable[memoryview], write: Callable[[memoryview], object] | None = None) -> str:
        digest = HASHES[FAST]()
        for piece in pieces:
            self._meter.advance(len(piece))
            digest.update(piece)
            if write:
                write(piece)
        return digest.hexdigest()

    def _describe(self, size: int, digest: str) -> StoredWeights:
        folder = self._target.name
        return StoredWeights(folder=folder, checksum="", size=size, digest=digest, alias=self._alias, rank=self._rank)

    def _seal(self, partial: Path, path: Path, weights: StoredWeights, checksum: Checksum) -> StoredWeights:
        known = next((kept.checksum for kept in self._intake.kept if kept.digest == weights.digest), None)
        if known:
            checksum.close()
        if self._intake.on_readable:
            # A crash may now leave a damaged file under its final name. No committed state names it, so it is pruned.
            partial = partial.replace(path)
            self._intake.on_readable(weights)
        self._meter.begin("syncing to disk", partial.stat().st_size, partial.stat().st_size)
        sync(partial)
        weights = weights.replace(checksum=known or checksum.result(self._meter, weights.size))
        partial.replace(path)
        sync(path.parent)
        return weights
