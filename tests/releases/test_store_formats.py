"""A store of each format opens whole, and takes deltas. record_store.py made those named store-N."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from orchestrator.errors import Conflict, InvalidCheckpoint
from orchestrator.protocol.state import FleetState
from orchestrator.protocol.weights import Version
from orchestrator.store.ingest import Intake
from orchestrator.store.journal import Journal
from orchestrator.store.versions import VersionStore
from orchestrator.text.model_text import ModelText
from tests.checks import PROMPT, largest_gap
from tests.deltas import save_model, save_slime_delta, stepped
from tests.releases.record import SHAPE, write_versions
from tests.releases.record_store import steps
from tests.store.test_versions import kill_before_writing
from tests.text.reference.cases import ASK, TEXTS, write_tokenizer
from tests.text.test_transformers import VALUES
from tests.tiny import tiny_tensors

HERE = Path(__file__).parent


@pytest.mark.parametrize(("release", "runs"), [("store-2", [1, 1]), ("store-4", [3, 2]), ("store-5", [3, 2])])
def test_a_run_goes_on_from_deltas_on_a_version_that_is_no_longer_kept(stack, tmp_path, release, runs):
    shutil.copytree(HERE / release / "store", stack.data_dir / "store")
    stack.model, weights = "/models/0", steps()
    client = stack.start().client
    seen = json.loads((HERE / release / "versions.json").read_text())
    assert client.versions() == seen and [len(kept["chain"]) for kept in seen["versions"]] == [2, 3]

    results = [client.generate(PROMPT, max_tokens=4)]
    assert client.publish(save_slime_delta(*weights[2:], tmp_path, 3), "step-3")["delta"]
    results.append(client.generate(PROMPT, max_tokens=4))
    client.rollback("step-1")
    results.append(client.generate(PROMPT, max_tokens=4))
    for number, result in zip((2, 3, 1), results, strict=True):
        folder = save_model(weights[number], tmp_path / str(number), **SHAPE)
        assert largest_gap(result, {f"step-{number}": folder}) < 1e-3
    assert [client.take_over(name)["run"] for name in ("dropped", "claimed")] == runs


def test_format_3_keeps_the_order_of_its_drops():
    (path,) = (HERE / "format-4/store/state").glob("*.json")
    state = FleetState.model_validate(json.loads(path.read_text()) | {"dropped": {"a": 7}})
    assert state.dropped["a"].run_order == 7


def test_format_1_keeps_its_checksums_and_takes_a_delta(tmp_path):
    store = VersionStore(shutil.copytree(HERE / "format-1/store", tmp_path / "store"))
    served = Journal(store.root).load().version
    again = store.ingest(write_versions(tmp_path)["step-1"], "again", Intake(served=served))
    assert again.checksum == served.checksum == hashlib.sha256(b"".join(store.reader(again).file_bytes())).hexdigest()

    old = tiny_tensors(1, **SHAPE)
    delta = save_slime_delta(old, stepped(old, 0), tmp_path, 2, base="step-1")
    stored = store.ingest(delta, "delta", Intake(served=served))
    assert stored.chain
    assert stored.checksum == store.ingest(save_model(stepped(old, 0), tmp_path / "new", **SHAPE), "whole").checksum
    assert dict(VersionStore(store.root).reader(stored).arrays())


@pytest.mark.parametrize("is_old_store", [True, False])
def test_deltas_that_were_written_for_format_4_are_still_taken(tmp_path, is_old_store):
    recorded, weights = json.loads((HERE / "store-4/versions.json").read_text())["versions"][-1], steps()
    if is_old_store:
        store = VersionStore(shutil.copytree(HERE / "store-4/store", tmp_path / "store"))
    else:
        (store := VersionStore(tmp_path / "store")).initialise(str(save_model(weights[0], tmp_path / "0", **SHAPE)))
    served = Version(label="0", created_at=0, **vars(store.initial))
    first, second = (HERE / "store-4/store/versions" / file["folder"] for file in recorded["chain"][1:])
    with pytest.raises((Conflict, InvalidCheckpoint), match="send the whole"):
        store.ingest(second, "early", Intake(served=served))
    for number, delta in enumerate((first, second), 1):
        stored = store.ingest(delta, f"new-{number}", Intake(served=served))
        served = Version(label=str(number), created_at=0, **vars(stored))
    assert len(served.chain) == 3
    assert hashlib.sha256(b"".join(store.reader(served).file_bytes())).hexdigest() == recorded["checksum"]


@pytest.mark.parametrize("killed_at", [None, "upgrade.json", "base/tokenizer_config.json", "store.json"])
def test_an_upgrade_normalises_the_tokenizer_wherever_it_was_killed(tmp_path, killed_at):
    root, case = shutil.copytree(HERE / "store-2/store", tmp_path / "store"), "the older files"
    config = (root / "base/config.json").read_text()
    write_tokenizer(root / "base", case, "qwen3")
    (root / "base/config.json").write_text(config)
    if killed_at:
        kill_before_writing(killed_at, root, "/models/0")
    before = VersionStore(root).base_files()

    VersionStore(root).initialise("/models/0")
    model = ModelText(root / "base")
    assert [model.encode(text) for text in TEXTS] == VALUES[case]["ids"]
    assert model.tokenizer.eos_token_id == VALUES[case]["eos_token_id"]
    assert model.render_chat({"messages": [ASK]}) == VALUES["qwen3: plain"]
    assert VersionStore(root).base_files() == before and not (root / "upgrade.json").exists()
