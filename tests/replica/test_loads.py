"""What a worker loads from a store, without a fleet."""

import numpy as np
import pytest

from orchestrator.checkpoints.architecture import EMBEDDING
from orchestrator.settings import EngineSettings
from orchestrator.store.upkeep import MIN_DELTAS
from tests.backends.test_patching import SMALL, staged_bytes
from tests.store.runs import Run
from tests.store.test_working_copies import advance, copies, keep_up
from workers.engine import Engine
from workers.replica.loads import Load
from workers.replica.source import StoreSource


@pytest.mark.parametrize("damage", ["a value", "a NaN", "a name"])
def test_a_damaged_working_copy_costs_no_load(tmp_path, damage):
    advance(run := Run(tmp_path, "float32"), MIN_DELTAS)
    engine = Engine(EngineSettings(**SMALL, compute="bfloat16"), run.store.base)
    expected = staged_bytes(engine, engine.load(run.store.reader(run.served).arrays()))
    keep_up(run)
    (copy,), row = copies(run), run.tensors[EMBEDDING][0]
    wrong = {"a value": row * 2, "a NaN": row * np.nan}
    old, new = (row.tobytes(), wrong[damage].tobytes()) if damage in wrong else (b"embed_tokens", b"embed_tokenz")
    copy.write_bytes(copy.read_bytes().replace(old, new))

    for check_only in (True, False):
        load = Load(run.served, None, verify=True, check_only=check_only)
        load.start(engine, StoreSource(run.store), None, lambda _: None, lambda: None)
        assert load.done.wait(120) and load.error is None
    assert staged_bytes(engine, load.weights) == expected
