"""Every import path that the docs, examples and benchmarks of release 0.1.0 name still works."""

import subprocess
import sys
from importlib import import_module

import pytest

from orchestrator.moved import MOVED
from tests.stack import ROOT

# Each row has the released module, the module that holds its names now, and the names that the release used.
RELEASED = [
    ("orchestrator", "orchestrator.client.batch", "Batch pad"),
    ("orchestrator", "orchestrator.client.handle", "Handle"),
    ("orchestrator", "orchestrator.client.shapes", "RolloutResult SampleResult Sampling UpdateResult"),
    ("orchestrator", "orchestrator.client.stream", "RolloutStream"),
    ("orchestrator", "orchestrator.client.trainer", "Client"),
    ("orchestrator.api.fields", "orchestrator.api.generation.fields", ""),
    ("orchestrator.checkpoints.architecture", None, "EMBEDDING OUTPUT_HEAD Architecture"),
    ("orchestrator.checkpoints.hub", None, "find_model"),
    ("orchestrator.checkpoints.reader", None, "read_tensors"),
    ("orchestrator.coordinator.journal", "orchestrator.store.journal", "Journal"),
    ("orchestrator.coordinator.updates", None, ""),
    ("orchestrator.discovery", None, "private_url_file"),
    ("orchestrator.errors", None, "Conflict DeadlineExceeded InvalidCheckpoint InvalidRequest NotFound Overloaded"),
    ("orchestrator.errors", None, "Overtaken RecordLost RegattaError RolloutFailed StartupError Unavailable"),
    ("orchestrator.errors", None, "UpdateRefused"),
    ("orchestrator.ledger.watcher", None, "Watcher"),
    ("orchestrator.probe", None, ""),
    ("orchestrator.rollouts", "orchestrator.protocol.rollouts", "Rollout"),
    ("orchestrator.samples", "orchestrator.protocol.samples", "Chunk Sample"),
    ("orchestrator.settings", None, "DEFAULT_MODEL EngineSettings"),
    ("orchestrator.tasks.transport", "orchestrator.broker.transport", "Backend Transport"),
    ("workers.consumer", "workers.consumer.worker", "Worker"),
    ("workers.engine", "workers.engine.engine", "Engine"),
    ("workers.loop", "workers.replica.loop", "SAVE_INTERVAL"),
    ("workers.model.decoder", None, ""),
    ("workers.scheduling.scheduler", None, "Scheduler"),
    ("workers.scheduling.sequence", None, "Sequence"),
    ("workers.scheduling.stats", None, "EngineStats"),
    ("workers.stopping", "workers.engine.stopping", ""),
]


@pytest.mark.parametrize(("released", "current", "names"), RELEASED)
def test_a_released_name_is_the_current_object(released, current, names):
    old, new = import_module(released), import_module(current or released)
    for name in names.split():
        assert getattr(old, name) is getattr(new, name)


@pytest.mark.parametrize(("released", "current"), MOVED.items())
def test_a_moved_module_is_loaded_once(released, current):
    assert import_module(released) is import_module(current)


@pytest.mark.parametrize("released", ["orchestrator.rollouts", "orchestrator.tasks.app", "workers.loop"])
def test_a_released_path_works_as_a_programs_first_import(released):
    subprocess.run([sys.executable, "-c", f"import {released}"], cwd=ROOT, check=True)
