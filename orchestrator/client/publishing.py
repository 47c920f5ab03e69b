"""Gets a trainer's weights to the coordinator, which stores only what has changed.

The client makes the delta itself where that spares it writing or sending the whole. For a state dict on the
coordinator's host, the base is the policy's full version in the store. For an upload, it is the checkpoint that this
client last published to that policy, whose files it keeps open.
"""

import io
import json
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.canonical import canonical_pieces, canonical_size, check_config, is_sha256
from orchestrator.checkpoints.comparison import write_delta
from orchestrator.checkpoints.delta import DELTA_FILE
from orchestrator.checkpoints.derived import BASE_FIELD
from orchestrator.checkpoints.layout import ADAPTER_CONFIG, ADAPTER_FILE, SINGLE_FILE, adapter_folder
from orchestrator.checkpoints.reader import open_checkpoint
from orchestrator.checkpoints.saves import SAVE_FILE, Save
from orchestrator.checkpoints.tensors import Tensors
from orchestrator.client.shapes import UpdateResult
from orchestrator.client.state_dict import NAME, adapter_tensors, as_tensors, plain_config
from orchestrator.client.submitting import Submitter
from orchestrator.discovery import api_url_file
from orchestrator.errors import Conflict, InvalidCheckpoint, InvalidRequest, Unavailable, UpdateRefused
from orchestrator.protocol.progress import Meter
from orchestrator.protocol.state import FleetState, ModelInfo
from orchestrator.store.journal import Journal
from orchestrator.store.uploads import SCRATCH_PREFIX, Files, Uploads
from orchestrator.store.versions import VersionStore

Weights = str | PathLike[str] | Mapping[str, Any]
"""A checkpoint's or an adapter's folder, or a state dict."""
Update = Callable[[dict[str, Any]], UpdateResult]
"""Runs the update, given its `model_path` or its `upload`."""

_ADVICE = "if the trainer does not share the coordinator's disk and user, set REGATTA_API_URL to upload the weights"

logger = logging.getLogger(__name__)


class Api(NamedTuple):
    url: str
    key: str | None
    explicit: bool
    """Whether the caller named it. `regatta connection` puts it in the environment on the coordinator's host too."""


class _Published(NamedTuple):
    checksum: str
    tensors: Tensors
    files: ExitStack

    def close(self) -> None:
        with suppress(InvalidCheckpoint):  # The trainer has overwritten the files since, which no longer matters.
            self.files.close()


class Publisher:
    def __init__(self, client: Submitter, api: Api | None) -> None:
        self._client = client
        self._api = api
        self._lock = threading.Lock()
        self._last: dict[str, _Published] = {}
        self._architecture: tuple[str, Architecture] | None = None

    def publish(
        self,
        weights: Weights,
        update: Update,
        meter: Meter,
        *,
        delta: bool,
        merged: bool,
        policy: str | None = None,
        adapter_config: object = None,
    ) -> UpdateResult:
        if adapter_config is not None and (merged or isinstance(weights, str | PathLike)):
            raise InvalidRequest("adapter_config: only an unmerged adapter's state dict takes one", "adapter_config")
        if not delta:
            update = partial(_without_delta, update)
        if isinstance(weights, str | PathLike):
            folder = Path(weights).expanduser().absolute()
            if self._api is None or not delta or adapter_folder(folder):
                return self._send(folder, str(folder), update, meter, merged=merged)
            return self._send_changes(folder, str(folder), update, meter, policy, merged=merged)
        if not isinstance(weights, Mapping):
            kind = type(weights).__name__
            raise InvalidRequest(f"weights: give a folder or a model's state_dict(), not {kind}", "weights")
        state, model, architecture = self._fleet()
        store = self._local_store(state, model)
        if adapter_config is not None:
            config = plain_config(adapter_config)
            files: Files = {
                ADAPTER_CONFIG: [memoryview(json.dumps(config).encode())],
                ADAPTER_FILE: _whole(adapter_tensors(weights, config, architecture), meter),
            }
            return _send_in_place(store, update, files) if store else self._send_files(NAME, update, meter, files)
        tensors = as_tensors(weights, architecture, merged=merged)
        if store:
            send, base = partial(_send_in_place, store, update), state.delta_base(model.policy_key(policy))
            result = _as_delta(tensors, store.reader(base).open(), base.checksum, meter, send) if delta else None
            return result or send({SINGLE_FILE: _whole(tensors, meter)})
        with self._scratch({SINGLE_FILE: _whole(tensors, meter)}) as folder:
            if delta and self._api:
                return self._send_changes(folder, NAME, update, meter, policy)
            return self._send(folder, NAME, update, meter)

    def close(self) -> None:
        self._remember({}, others=())

    def _fleet(self) -> tuple[FleetState, ModelInfo, Architecture]:
        state, model = self._client.fleet.snapshot().started()
        if self._architecture is None or self._architecture[0] != state.store_id:
            with tempfile.TemporaryDirectory() as folder:
                self._client.fleet.copy_base(Path(folder))
                self._architecture = state.store_id, Architecture.from_folder(Path(folder))
        return state, model, self._architecture[1]

    def _local_store(self, state: FleetState, model: ModelInfo) -> VersionStore | None:
        """Return the fleet's store, if this process may write in it as the coordinator's own user."""
        if model.store_dir is None:
            return None
        store, api = VersionStore(Path(model.store_dir)), self._api
        with suppress(OSError):
            if api and (api.explicit or api_url_file(store.root.parent).read_text().strip() != api.url.rstrip("/")):
                return None
            is_ours = store.root.stat().st_uid == os.geteuid() and os.access(store.root, os.W_OK)
            if is_ours and store.initialised and Journal(store.root).store_id == state.store_id:
                return store
        return None

    def _send_changes(
        self, folder: Path, name: str, update: Update, meter: Meter, policy: str | None, *, merged: bool = False
    ) -> UpdateResult:
        with ExitStack() as files:
            try:
                state, model, architecture = self._fleet()
                check_config(folder, architecture)
                tensors = files.enter_context(open_checkpoint(folder, architecture, merged=merged))
            except (InvalidCheckpoint, Unavailable):  # It may be slime's delta. If not, the coordinator says why.
                return self._send(folder, name, update, meter, merged=merged)
            key = model.policy_key(policy)
            result, last = None, self._last.get(key)
            if last and last.checksum == state.delta_base(key).checksum:
                origin: dict[str, list[memoryview]] = {}
                if name != NAME and folder.is_dir():
                    origin[SAVE_FILE] = [memoryview(Save.of_checkpoint(folder, tensors).model_dump_json().encode())]

                def send(changes: Files) -> UpdateResult:
                    return self._send_files(name, update, meter, {**changes, **origin})

                result = _as_delta(tensors, nullcontext(last.tensors), last.checksum, meter, send)
            result = result or self._send(folder, name, update, meter, merged=merged)
            if not result.get("retained"):  # The next delta is made against what is served.
                self._remember({key: _Published(result["checksum"], tensors, files.pop_all())}, others=state.policies)
            return result

    def _remember(self, published: dict[str, _Published], others: Container[str]) -> None:
        """Keep these checkpoints open, and those of the policies in `others`. Close the rest."""
        with self._lock:
            earlier = self._last
            self._last = {key: last for key, last in earlier.items() if key in others} | published
            unwanted = [last for key, last in earlier.items() if self._last.get(key) is not last]
        for last in unwanted:  # The last close of a deleted checkpoint frees its disk, which can take seconds.
            threading.Thread(target=last.close, name="regatta", daemon=True).start()

    def _send_files(self, name: str, update: Update, meter: Meter, files: Files) -> UpdateResult:
        with self._scratch(files) as folder:
            return self._send(folder, name, update, meter)

    def _send(self, folder: Path, name: str, update: Update, meter: Meter, *, merged: bool = False) -> UpdateResult:
        with _explained(folder, name):
            if self._api is None:
                return update({"model_path": str(folder)})
            from orchestrator.client.uploader import upload_checkpoint  # Only an upload needs an HTTP client.

            return update({"upload": upload_checkpoint(self._api.url, self._api.key, folder, meter, merged=merged)})

    @contextmanager
    def _scratch(self, files: Files) -> Iterator[Path]:
        """Yield a temporary folder with these files. If it is sent by path, it is in the fleet's weights folder."""
        model = None if self._api else self._client.snapshot().model
        parent = model.weights_dir if model else None
        with ExitStack() as stack:
            try:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent)))
            except OSError as error:
                place = parent or "the temporary folder"
                raise UpdateRefused(f"cannot write to {place} ({error.strerror}); {_ADVICE}") from None
            try:
                for name, pieces in files.items():
                    with (folder / name).open("wb") as file:
                        file.writelines(pieces)
            except OSError as error:
                raise UpdateRefused(f"the weights could not be written to {folder.parent}: {error}") from None
            if parent:  # The coordinator may run as another user, so the files get that folder's read permissions.
                mode = Path(parent).stat().st_mode
                for name in files:
                    (folder / name).chmod(0o600 | mode & 0o044)
                folder.chmod(0o700 | mode & 0o2055)
            yield folder


def _without_delta(update: Update, source: dict[str, Any]) -> UpdateResult:
    return update(source | {"delta": False})


def _send_in_place(store: VersionStore, update: Update, files: Files) -> UpdateResult:
    """The coordinator links a checkpoint that is written here into a version's folder, so it is written only once."""
    with Uploads(store.root).written_in_place(files) as folder, _explained(folder, NAME):
        return update({"upload": folder.name})


def _whole(tensors: Tensors, meter: Meter) -> Iterator[memoryview]:
    meter.begin("writing", canonical_size(tensors))
    for piece in canonical_pieces(NAME, tensors, check=False):  # The coordinator checks every value.
        yield piece
        meter.advance(len(piece))


def _as_delta(
    tensors: Tensors,
    base: AbstractContextManager[Tensors],
    base_checksum: str,
    meter: Meter,
    send: Callable[[Files], UpdateResult],
) -> UpdateResult | None:
    """Publish a delta. `None` means that nothing has changed on the fleet, and that the whole must be sent."""
    if is_sha256(base_checksum):  # Only the coordinator can verify such a base.
        return None
    meter.begin("comparing with the served version", canonical_size(tensors))
    try:
        with base as old:
            compared = write_delta(file := io.BytesIO(), tensors, old, base_checksum, meter.advance)
    except InvalidCheckpoint as error:  # The base has been overwritten, pruned or damaged.
        logger.info("sending the whole weights, because no delta could be made: %s", error)
        return None
    try:
        return send({DELTA_FILE: [file.getbuffer()]}) if compared else None
    except (Conflict, InvalidCheckpoint) as error:
        if error.field != BASE_FIELD:
            raise
        logger.info("sending the whole weights, because the delta was refused: %s", error)
        return None


@contextmanager
def _explained(folder: Path, name: str) -> Iterator[None]:
    try:
        yield
    except InvalidCheckpoint as error:
        message = error.message
        unseen = message == f"{folder} does not exist" or message.endswith("Permission denied")
        if unseen and folder.exists():
            raise InvalidCheckpoint(f"for the coordinator, {message}; {_ADVICE}", error.field) from None
        raise InvalidCheckpoint(message.replace(f"{folder}:", f"{name}:"), error.field) from None
