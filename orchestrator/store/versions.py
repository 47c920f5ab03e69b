"""The version store: Regatta's own copy of the model and of each version of its weights.

store.json                            written last, so a store without it is empty
base/                                 the config, and the tokenizer and chat template as transformers saves them
upgrade.json                          the next content of base/, while an older store is being upgraded
versions/<folder>/model.safetensors   whole weights or an adapter; it appears by a rename
versions/<folder>/delta.safetensors   in its place, for a version that is stored as a delta
working/                              copies of served versions, which working.py describes
"""

import errno
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

from pydantic import BaseModel, ValidationError

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.canonical import canonical_pieces
from orchestrator.checkpoints.derived import BASE_FIELD
from orchestrator.checkpoints.files import exists, read_json
from orchestrator.checkpoints.hashes import hash_behind
from orchestrator.checkpoints.hub import BASE_FILES, as_path, find_model, local_folder, read_base
from orchestrator.checkpoints.layout import NOT_A_MODEL, adapter_folder
from orchestrator.checkpoints.reader import open_checkpoint
from orchestrator.errors import InvalidCheckpoint, InvalidRequest, StartupError, Unavailable, UpdateRefused
from orchestrator.protocol.progress import Meter
from orchestrator.protocol.weights import StoredWeights
from orchestrator.store.files import make_folder, remove_folder, write_whole
from orchestrator.store.ingest import Ingest, Intake
from orchestrator.store.reading import VersionReader
from orchestrator.store.saves import Saves
from orchestrator.store.upkeep import Upkeep
from orchestrator.store.working import discard_copies
from orchestrator.text.normalise import normalise

FORMAT = 5
INITIAL = "initial"


class _Manifest(BaseModel):
    format: int
    model: str
    origin: str
    """The hub id, or the folder as an absolute path."""
    initial: StoredWeights


class VersionStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.base = root / "base"
        self._versions = root / "versions"
        self._manifest_path = root / "store.json"
        self._upgrade_path = root / "upgrade.json"

    @cached_property
    def upkeep(self) -> Upkeep:
        return Upkeep(self._versions, self.reader)

    @property
    def initialised(self) -> bool:
        return exists(self._manifest_path)

    @property
    def origin(self) -> str:
        return self._manifest.origin

    @property
    def initial(self) -> StoredWeights:
        """The weights that the model came with. This description remains after their folder is removed."""
        return self._manifest.initial

    @cached_property
    def architecture(self) -> Architecture:
        # This raises unless the manifest exists and has a known format. Only then can `base` be trusted.
        _ = self._manifest
        return Architecture.from_folder(self.base)

    def base_files(self) -> dict[str, str]:
        """Return the normalised files of `base`, even if the store has not been upgraded yet."""
        if self._manifest.format >= 4:
            return read_base(self.base)
        # Formats 1 to 3 hold the tokenizer files as the model came with them.
        if exists(self._upgrade_path):
            return dict(json.loads(self._upgrade_path.read_bytes()))
        return normalise(read_base(self.base))

    def initialise(self, model: str, meter: Meter | None = None) -> None:
        """Fill an empty store with `model`, or check that `model` is what the store holds and upgrade its format."""
        meter = meter or Meter()
        try:
            if not self.initialised:
                with self._locked():
                    if not self.initialised:
                        self._fill(model, meter)
            if not self._holds(model, meter):
                raise StartupError(
                    f"{self.root} holds the model {self._manifest.origin}, not {model}; "
                    f"start with --model {self._manifest.origin}, or give {model} a --data-dir of its own"
                )
            if self._manifest.format < FORMAT:
                self._upgrade(meter)
        except (InvalidCheckpoint, UpdateRefused, OSError) as error:
            raise StartupError(" ".join(f"cannot load the model {model}: {error}".split())) from error

    def ingest(self, source: Path, folder: str, intake: Intake | None = None) -> StoredWeights:
        """Check a checkpoint, a delta or an adapter while storing it. It is on the disk when this returns."""
        attempt = partial(self._ingest, source, folder, self.architecture, intake or Intake())
        try:
            return attempt()
        except InvalidCheckpoint as error:
            if error.field != BASE_FIELD or not discard_copies(self._versions):
                raise
        return attempt()  # The fault may have been a working copy's, and not the delta's.

    def path(self, folder: str) -> Path:
        if folder in ("", ".", "..") or "/" in folder or "\0" in folder:
            raise InvalidRequest(f"{folder!r} cannot name a folder in the version store")
        return self._versions / folder

    def reader(self, weights: StoredWeights, meter: Meter | None = None, *, verify: bool = True) -> VersionReader:
        return VersionReader(self._versions, weights, self.architecture, meter or Meter(), verify)

    def folders(self) -> list[str]:
        """List the version folders, including those that a killed ingest left incomplete."""
        return sorted(path.name for path in self._versions.glob("*") if path.is_dir())

    def remove(self, folder: str) -> None:
        remove_folder(self.path(folder))

    @cached_property
    def _manifest(self) -> _Manifest:
        if not self.initialised:
            raise Unavailable(f"the version store {self.root} has no model yet; the coordinator fills it as it starts")
        try:
            content = read_json(self._manifest_path)
            if isinstance(content.get("format"), int) and content["format"] > FORMAT:
                raise StartupError(
                    f"{self.root} has store format {content['format']}, and this Regatta reads up to {FORMAT}; "
                    "upgrade regatta-rl, or use another --data-dir"
                )
            return _Manifest.model_validate(content)
        except (InvalidCheckpoint, ValidationError) as error:
            raise StartupError(f"{self._manifest_path} is damaged or unreadable; use another --data-dir") from error

    def _ingest(self, source: Path, folder: str, architecture: Architecture, intake: Intake) -> StoredWeights:
        target = self.path(folder)
        try:
            return Ingest(source, target, architecture, intake, Saves(self.root)).run()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                discard_copies(self._versions)  # The next update gets their room.
            raise UpdateRefused(
                f"the version store {self.root} could not take the weights: {error.strerror}"
            ) from error
        finally:
            with suppress(OSError):
                target.rmdir()  # The folder is empty only if the write failed and no earlier copy is there.

    @contextmanager
    def _locked(self) -> Iterator[None]:
        make_folder(self.root)
        with (self.root / "store.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _upgrade(self, meter: Meter) -> None:
        """Bring a store of an earlier format to this one, which the releases that wrote it refuse to open."""
        meter.begin("upgrading the version store")
        with self._locked():
            del self._manifest  # Another coordinator may have upgraded the store while this one waited.
            # The new files are first saved together, so that a start after a crash never normalises a mix of both.
            files = self.base_files()
            write_whole(self._upgrade_path, [json.dumps(files, ensure_ascii=False).encode()])
            self._write_base(files)
            self._write_manifest(self._manifest.model_copy(update={"format": FORMAT}))
            self._upgrade_path.unlink()

    def _write_base(self, files: Mapping[str, str]) -> None:
        for name in BASE_FILES:
            if name in files:
                write_whole(self.base / name, [files[name].encode()])
            else:  # An earlier format, or a killed attempt with another model, may have left one.
                (self.base / name).unlink(missing_ok=True)

    def _write_manifest(self, manifest: _Manifest) -> None:
        write_whole(self._manifest_path, [manifest.model_dump_json(indent=2).encode()])
        self._manifest = manifest

    def _fill(self, model: str, meter: Meter) -> None:
        meter.begin(f"finding or downloading {model}")
        source = find_model(model)
        if adapter_folder(source):
            raise InvalidCheckpoint(f"{source} {NOT_A_MODEL}")
        architecture = Architecture.from_folder(source)
        meter.begin("reading the tokenizer")
        files = normalise(read_base(source))
        initial = self._ingest(source, INITIAL, architecture, Intake(meter=meter))
        origin = _absolute(model) if local_folder(model) else model
        manifest = _Manifest(format=FORMAT, model=model, origin=origin, initial=initial)
        try:
            self._write_base(files)
            self._write_manifest(manifest)
        except OSError:
            if not self.initialised:
                self.remove(INITIAL)
            raise

    def _holds(self, model: str, meter: Meter) -> bool:
        manifest, architecture = self._manifest, self.architecture
        # A matching name is accepted without reading the weights, because a trainer may since have overwritten or
        # deleted the folder.
        if manifest.origin == _absolute(model) or (model == manifest.model and not local_folder(model)):
            return True
        expected = manifest.initial.digest or manifest.initial.checksum
        digest = hash_behind(expected)
        meter.begin(f"comparing {model} with the stored model", manifest.initial.size)
        try:
            source = find_model(model, download=False)
            if Architecture.from_folder(source) != architecture:
                return False
            with open_checkpoint(source, architecture) as tensors:
                for piece in canonical_pieces(source, tensors):
                    digest.update(piece)
                    meter.advance(len(piece))
        except InvalidCheckpoint:
            return False
        return digest.hexdigest() == expected


def _absolute(model: str) -> str:
    """Links are not resolved, because one such as `latest` changes its target during a run but names the same model."""
    return os.path.normpath(as_path(model).absolute())
