"""Finds a version in a store, and opens its export. Nothing here writes to the store."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.hub import TOKENIZER_FILES
from orchestrator.errors import InvalidCheckpoint, InvalidRequest, NotFound
from orchestrator.export.adapter_files import adapter_files
from orchestrator.export.model_files import model_files
from orchestrator.export.stored import StoredTensors
from orchestrator.export.streams import BASE_FOLDER, MANIFEST, File
from orchestrator.protocol.catalog import ExportRequest, ExportResult, listing
from orchestrator.protocol.policies import Policy, policy_key
from orchestrator.protocol.state import FleetState
from orchestrator.protocol.weights import Version
from orchestrator.store.journal import Journal
from orchestrator.store.labels import Labels
from orchestrator.store.served import Served
from orchestrator.store.versions import VersionStore
from orchestrator.text.chat_template import with_template


class StoreSource:
    """`read_state` gives the state in Redis. Without it, the store's own copy of the committed state is used."""

    def __init__(self, store: VersionStore, read_state: Callable[[], FleetState | None] | None = None) -> None:
        self._store, self._journal = store, Journal(store.root)
        self._read_state = read_state or self._journal.load
        self._served = Served.load(store.root) or Served(name=store.origin)

    def policy_names(self) -> list[str]:
        """The default policy is first."""
        return [key or self._served.name for key in self._state().policies]

    def versions(self, policy: str | None) -> dict[str, Any]:
        return listing(self._policy(policy))

    @contextmanager
    def files(self, request: ExportRequest) -> Iterator[Iterator[File]]:
        """Yield the export's files. Reading them raises `InvalidCheckpoint` if the stored weights are damaged."""
        version = self._version(request)
        with ExitStack() as stack:
            while True:
                parts = version.parts if request.with_base else [version]
                try:
                    # An export cannot start again if a working copy is damaged, and a slow one would hold the copy up.
                    readers = (self._store.reader(part).without_copy() for part in parts)
                    opened = [stack.enter_context(closing(StoredTensors(reader))) for reader in readers]
                    break
                except InvalidCheckpoint:  # It may have been pruned just now, and another version may be served.
                    failed, version = version, self._version(request)
                    if version == failed:
                        raise
            yield self._files(self._describe(version, request, parts), opened, self._base_files())

    def _files(self, result: ExportResult, opened: list[StoredTensors], texts: dict[str, str]) -> Iterator[File]:
        yield File.of_json(MANIFEST, result)
        *bases, tensors = opened
        for base in bases:
            yield from (file._replace(name=f"{BASE_FOLDER}/{file.name}") for file in model_files(base, texts))
        if "base" in result:
            yield from (File.of_text(name, texts[name]) for name in TOKENIZER_FILES if name in texts)
            yield from adapter_files(tensors, self._store.architecture, result["base_model"])
        else:
            yield from model_files(tensors, texts)

    def _state(self) -> FleetState:
        if (state := self._read_state()) is None:
            raise NotFound(f"the fleet of {self._store.root} has no versions yet, since it has not started")
        return state

    def _policy(self, name: str | None) -> Policy:
        if policy := self._state().policies.get(policy_key(name, self._served.name)):
            return policy
        raise NotFound(f"no policy is called {name!r}; there are {', '.join(self.policy_names())}", "policy")

    def _version(self, request: ExportRequest) -> Version:
        policy = self._policy(request.policy)
        if request.version is not None:
            return Labels(self._journal).version(policy, request.version, request.run)
        if request.run is not None:
            raise InvalidRequest("run: it says which version is meant, so give that too", "run")
        return policy.version

    def _describe(self, version: Version, request: ExportRequest, parts: list[Version]) -> ExportResult:
        policy = policy_key(request.policy, self._served.name) or self._served.name
        size = sum(part.size for part in parts)
        result = ExportResult(
            policy=policy, version=version.label, run=version.run, checksum=version.checksum, size=size
        )
        if base := version.base:
            result["base"], result["base_run"], result["base_checksum"] = base.label, base.run, base.checksum
            result["base_model"] = self._store.origin if self._is_original(base) else None
        return result

    def _is_original(self, base: Version) -> bool:
        """Return whether `--model` has these weights. Otherwise PEFT would load the wrong base from there."""
        origin = Path(self._store.origin)
        try:  # A trainer may have deleted the folder since, or saved over it.
            saved_at = [path.stat().st_mtime for path in origin.glob("*.safetensors")] if origin.is_absolute() else [0]
            stored_at = min(base.created_at, (self._store.base / "config.json").stat().st_mtime)
        except OSError:
            return False
        return base.checksum == self._store.initial.checksum and max(saved_at, default=math.inf) <= stored_at

    def _base_files(self) -> dict[str, str]:
        files, template = self._store.base_files(), self._served.chat_template
        return with_template(files, template) if template else files
