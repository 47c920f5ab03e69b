"""A version that rollouts name stays on the device after an update only if both fit there."""

import pytest

from orchestrator.protocol.policies import DEFAULT, Policy
from orchestrator.protocol.state import FleetState
from orchestrator.settings import EngineSettings
from tests.backends.test_patching import SMALL
from tests.stack import until
from tests.store.runs import Run
from tests.store.test_working_copies import advance
from workers.backends.cuda import interpreter
from workers.engine import Engine
from workers.replica.source import StoreSource
from workers.replica.versions import Versions


@pytest.mark.parametrize(("copies", "is_held"), [(1.5, False), (8, True)])
def test_a_version_is_held_only_if_the_device_has_room_beside_the_next(tmp_path, monkeypatch, copies, is_held):
    def follow(state):
        until(lambda: versions.follow(state) or versions.is_current(state))

    run, settings = Run(tmp_path, "float32", vocab_size=50_000), EngineSettings(**SMALL, kernels="cuda")
    layout = Engine(settings, run.store.base).backend.layout
    monkeypatch.setattr(interpreter, "MEMORY", int(layout.workspace_bytes + copies * layout.offsets.size))
    versions = Versions(Engine(settings, run.store.base), StoreSource(run.store), lambda: None)
    policy = Policy(id=DEFAULT, version=run.served, kept=[])
    follow(state := FleetState(store_id="", policies={DEFAULT: policy}))

    advance(run)
    pin = policy.implicit_pin
    follow(state := state.with_policy(DEFAULT, policy.serving(run.served, "recompute", 1)).holding([pin]))
    versions.assign_implicit_pins([pin.id])
    assert (pin.id in versions.runs, versions.unloaded) == (is_held, [])
    assert versions.report_fields()["version"] == run.served.label
