"""A version store that takes a run's steps, without a fleet."""

from itertools import count

import pytest
from safetensors.numpy import save_file

from orchestrator.checkpoints.canonical import checksum_of
from orchestrator.checkpoints.comparison import write_delta
from orchestrator.checkpoints.delta import DELTA_FILE
from orchestrator.client.state_dict import as_tensors
from orchestrator.protocol.weights import Version
from orchestrator.store.ingest import Intake
from orchestrator.store.versions import VersionStore
from tests.tiny import tiny_tensors, write_tiny_model


class Run:
    """A store whose served version is whichever it took last."""

    def __init__(self, folder, dtype="bfloat16", **config):
        self.folder, self.tensors, self._numbers = folder, tiny_tensors(0, dtype, **config), count(1)
        self.store = VersionStore(folder / "store")
        self.store.initialise(str(write_tiny_model(folder / "model", 0, dtype, **config)))
        self.served = Version(label="0", created_at=0, **vars(self.store.initial))

    def take(self, source, **options):
        label = f"step-{next(self._numbers)}"
        stored = self.store.ingest(source, label, Intake(served=self.served, **options))
        self.served = Version(label=label, created_at=0, **vars(stored))
        return stored

    def whole(self, tensors):
        save_file(tensors, self.folder / "whole.safetensors")
        return self.folder / "whole.safetensors"

    def step(self, tensors):
        self.tensors = tensors
        return self.take(self.whole(tensors))

    def delta(self, new, old=None):
        """A delta against `old` that claims to be against the served version."""
        folder = self.folder / f"delta-{next(self._numbers)}"
        folder.mkdir()
        pair = [as_tensors(tensors, self.store.architecture) for tensors in (new, old or self.tensors)]
        actual = checksum_of(pair[1])
        with (folder / DELTA_FILE).open("wb") as file:
            assert write_delta(file, *pair, actual, lambda _: None)
        data = (folder / DELTA_FILE).read_bytes()
        (folder / DELTA_FILE).write_bytes(data.replace(actual.encode(), self.served.checksum.encode(), 1))
        return folder

    def check(self, tensors):
        """The served version reads back as these tensors, and has the checksum that they have when sent whole."""
        reader, whole = self.store.reader(self.served), self.store.ingest(self.whole(tensors), "whole")
        assert self.served.checksum == whole.checksum
        assert b"".join(reader.file_bytes()) == (self.store.path("whole") / "model.safetensors").read_bytes()
        reader.check()

    def refuses(self, source, kind, cause):
        before = self.store.folders()
        with pytest.raises(kind, match=cause) as refusal:
            self.take(source)
        assert self.store.folders() == before
        return refusal.value
