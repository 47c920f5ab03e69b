"""Workers that do not have the coordinator's disk."""

import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from xxhash import xxh3_128_hexdigest

from orchestrator.errors import DeadlineExceeded, InvalidCheckpoint, RegattaError, StartupError, Unavailable
from orchestrator.net import transfers
from orchestrator.protocol.operations import UPDATE_WEIGHTS
from orchestrator.protocol.progress import Meter
from orchestrator.settings import ConnectionSettings
from orchestrator.store.versions import VersionStore
from tests.checks import PROMPT, largest_gap
from tests.relay import Relay
from tests.stack import free_port, until
from tests.tiny import write_tiny_adapter
from workers.replica.source import ApiSource, open_source


@pytest.fixture
def fleet(fleet, models):
    """It serves one whole file, whichever delta an earlier test has left."""
    if fleet.client.fleet.state().version.chain:
        fleet.client.publish(models[0], uuid.uuid4().hex, delta=False)
    return fleet


@pytest.fixture
def fetch(fleet, tmp_path):
    """Fetches the fleet's version as an engine would, and returns whether the copy is true."""

    def fetch(url, *, committed=False, meter=None, **changes):
        state = fleet.client.fleet.state()
        source = open_source(ConnectionSettings(data_dir=tmp_path, api_url=url), fleet.client.fleet, state)
        version = state.version.replace(**changes)
        try:
            with source.open(version, meter or Meter(), verify=False, committed=committed) as reader:
                return xxh3_128_hexdigest(b"".join(reader.file_bytes())) == version.digest
        except RegattaError:
            assert list(source.base.glob("**/*.safetensors")) == []
            raise

    return fetch


def test_a_worker_waits_for_the_api_and_follows_updates_through_it(stack, models, tmp_path):
    port, home = free_port(), tmp_path / "another host"
    left = home / "downloads/engine-dead/weights/model.safetensors"
    left.parent.mkdir(parents=True)
    left.touch()
    stack.start_coordinator()
    worker = stack.start_worker(data_dir=home, api_url=f"http://127.0.0.1:{port}", api_key="hush-hush")
    until(lambda: "fetching version 0" in worker.log())
    stack.client.update_weights(models[1])  # The worker has to give up on the version that it is waiting for.
    until(lambda: "fetching version 1" in worker.log())
    http = stack.start_api(port, api_key="hush-hush")
    assert stack.await_workers(1)[0]["version"] == "1"
    assert worker.log().count("fetching version") == 2

    http.process.stop()
    update = stack.client.submit(UPDATE_WEIGHTS, {"model_path": str(models[2])})
    until(lambda: "fetching version 2" in worker.log())
    stack.start_api(port, api_key="hush-hush")
    assert [outcome["outcome"] for outcome in update.result()["workers"]] == ["swapped"]
    assert largest_gap(stack.client.generate(PROMPT, max_tokens=8, temperature=0), {"2": models[2]}) < 1e-4
    assert len(list(home.glob("**/*.safetensors"))) == 1  # It is kept as the base of a later delta.
    assert "hush-hush" not in stack.logs()


def test_a_wrong_key_stops_a_worker_with_one_line(keyed, fleet, tmp_path):
    worker = fleet.start_role("worker", data_dir=tmp_path, api_url=keyed.url, api_key="hush-hush", num_kv_blocks=64)
    assert worker.wait(120) == 1
    [line] = [line for line in worker.log().splitlines() if " INFO " not in line]
    assert "refused the key" in line and "hush-hush" not in worker.log()
    until(lambda: len(fleet.client.status()["workers"]) == 1)


def test_a_broken_download_goes_on_from_its_last_byte(fetch, fleet, http):
    with Relay(http.base_url.port, receiving=["cut"] * 3) as relay:
        assert fetch(relay.url)
        assert relay.receiving == []
        assert relay.received < fleet.client.fleet.state().version.size + 10_000


def test_a_damaged_download_is_fetched_again(fetch, http):
    with Relay(http.base_url.port, receiving=["flip"]) as relay:
        assert fetch(relay.url)
        assert relay.receiving == []


@pytest.mark.parametrize("changes", [{"digest": "0" * 32}, {"size": 1000}])
def test_weights_that_are_always_wrong_are_refused(fetch, http, changes):
    with pytest.raises(InvalidCheckpoint, match="checksum is wrong"):
        fetch(str(http.base_url), committed=True, **changes)


def test_only_staging_runs_out_of_patience(fetch, monkeypatch):
    monkeypatch.setattr(transfers, "RETRY_SECONDS", 0)
    nowhere = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(Unavailable, match=f"the API at {nowhere} is unavailable"):
        fetch(nowhere)
    meter = Meter()
    with ThreadPoolExecutor(1) as pool:
        with socket.create_server(("127.0.0.1", 0)) as broken:
            broken.settimeout(60)
            committed = pool.submit(fetch, f"http://127.0.0.1:{broken.getsockname()[1]}", committed=True, meter=meter)
            for _ in range(4):  # Each further connection shows that the failure before it was retried.
                broken.accept()[0].close()
            meter.abandoned = True
        assert isinstance(committed.exception(), Unavailable)


def test_an_abandoned_load_that_comes_late_leaves_the_newer_loads_files(fleet, http, tmp_path):
    state, abandoned = fleet.client.fleet.state(), Meter()
    source = open_source(ConnectionSettings(data_dir=tmp_path, api_url=str(http.base_url)), fleet.client.fleet, state)
    earlier, abandoned.abandoned = state.version.replace(folder="earlier", chain=[]), True
    with source.open(state.version, Meter(), verify=True, committed=True) as reader:
        with pytest.raises(DeadlineExceeded), source.open(earlier, abandoned, verify=True, committed=False):
            pass
        assert xxh3_128_hexdigest(b"".join(reader.file_bytes())) == state.version.digest


def test_another_fleets_store_is_not_used(fetch, http, models, tmp_path):
    VersionStore(tmp_path / "store").initialise(str(models[1]))
    with pytest.raises(StartupError, match="--data-dir, or --api-url"):
        fetch(None)
    assert fetch(str(http.base_url))


def test_an_adapter_leaves_the_base_of_the_next_delta_where_it_is(fleet, http, models, tmp_path):
    client = fleet.client
    client.update_weights(write_tiny_adapter(tmp_path / "adapter", models[0]), policy="remote")
    try:
        source = ApiSource(http, client.fleet, tmp_path / "downloads")
        parts = client.find_policy("remote")[1].version.parts
        for part in parts:
            with source.open(part, Meter(), verify=True, committed=True) as reader:
                reader.check()
        assert {path.name for path in (source.base / "versions").iterdir()} == parts[-1].folders
    finally:
        client.drop_policy("remote")
