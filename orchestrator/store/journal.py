"""The fleet state on disk, from which an empty Redis is rebuilt, and the labels that have been used.

state/id                          a random id that identifies this store
state/<generation>-<epoch>.json   the state; the highest numbers win, so a late write of an old state is harmless
labels/<SHA-256 of the label>     marks a label as used, even after its version has been deleted
runs/<policy id>-<run>/           the same marks for the other runs; labels/ is for the default policy's first run
names/<SHA-256 of the name>       the run of a name whose policy was dropped or has not been made yet
"""

import os
import shutil
import threading
import uuid
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from orchestrator.protocol.policies import Vacancy
from orchestrator.protocol.state import FleetState, Stamp
from orchestrator.store.files import hashed_path, write_whole

_ADAPTER_MARK = b"\nadapter"
"""The end of the file that marks an adapter's label. No label has a newline."""


def _durable_part(state: FleetState) -> FleetState:
    """Drop the fields whose change needs no save."""
    return state.without_operations().replace(epoch=0)


class Journal:
    def __init__(self, root: Path) -> None:
        self._states = root / "state"
        self._labels = root / "labels"
        self._runs = root / "runs"
        self._names = root / "names"
        self._lock = threading.Lock()
        self.saved: FleetState | None = None

    @cached_property
    def store_id(self) -> str:
        path = self._states / "id"
        if not path.exists():
            candidate = path.with_name(f"id.{uuid.uuid4().hex}")
            write_whole(candidate, [uuid.uuid4().hex.encode()])
            with suppress(FileExistsError):
                os.link(candidate, path)
            candidate.unlink()
        return path.read_text()

    def load(self) -> FleetState | None:
        with self._lock:
            while files := self._files():
                with suppress(FileNotFoundError):  # A newer state has just replaced this file.
                    self.saved = FleetState.model_validate_json(files[max(files)].read_bytes())
                    break
            return self.saved

    def save(self, state: FleetState) -> None:
        with self._lock:
            if self.saved and (state.stamp <= self.saved.stamp or _durable_part(state) == _durable_part(self.saved)):
                return
            for policy in state.policies.values():
                for version in (*policy.kept, *policy.retained):
                    if not (path := self._label_file(policy.id, version.run, version.label)).exists():
                        write_whole(path, [version.label.encode(), _ADAPTER_MARK if version.rank else b""])
            for name, vacancy in state.dropped.items():
                is_new = self.saved is None or self.saved.dropped.get(name) != vacancy
                if is_new and (self.vacancy(name) or vacancy).run <= vacancy.run:  # A stalled leader may write late.
                    text = vacancy.model_dump_json(exclude={"run_order"})  # An empty Redis restarts that counter.
                    write_whole(hashed_path(self._names, name), [text.encode()])
            text = state.without_operations().model_dump_json(indent=2)
            write_whole(self._states / f"{state.generation}-{state.epoch}.json", [text.encode()])
            self.saved = state
            for stamp, path in self._files().items():
                if stamp < state.stamp:
                    path.unlink(missing_ok=True)

    def vacancy(self, name: str) -> Vacancy | None:
        with suppress(FileNotFoundError):
            return Vacancy.model_validate_json(hashed_path(self._names, name).read_bytes())
        return None

    def has_label(self, policy_id: str, run: int, label: str) -> bool:
        return self._label_file(policy_id, run, label).exists()

    def was_full(self, policy_id: str, run: int, label: str) -> bool:
        """Return whether the label has been used for full weights."""
        path = self._label_file(policy_id, run, label)
        return path.exists() and not path.read_bytes().endswith(_ADAPTER_MARK)

    def policies_with_labels(self) -> set[str]:
        return {path.name.partition("-")[0] for path in self._runs.glob("*-*")}

    def remove_labels(self, policy_id: str) -> None:
        for path in self._runs.glob(f"{policy_id}-*"):
            shutil.rmtree(path, ignore_errors=True)

    def _label_file(self, policy_id: str, run: int, label: str) -> Path:
        return hashed_path(self._runs / f"{policy_id}-{run}" if policy_id or run else self._labels, label)

    def _files(self) -> dict[Stamp, Path]:
        stamps = ((path.stem.split("-"), path) for path in self._states.glob("*-*.json"))
        return {(int(generation), int(epoch)): path for (generation, epoch), path in stamps}
