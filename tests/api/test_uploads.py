import hashlib
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import httpx
import psutil
import pytest

from orchestrator.client.uploader import upload_checkpoint
from orchestrator.coordinator.spent_uploads import STALE, is_spent
from orchestrator.errors import InvalidCheckpoint, InvalidRequest, Unavailable, UpdateRefused
from orchestrator.net import transfers
from orchestrator.protocol.operations import UPDATE_WEIGHTS
from orchestrator.store.uploads import Uploads
from tests.checks import PROMPT, largest_gap
from tests.relay import Relay
from tests.stack import ROOT, clean_environment, free_port, until
from tests.tiny import save_sharded, tiny_tensors


@pytest.fixture
def uploads(fleet):
    return fleet.data_dir / "store/uploads"


def update(fleet, upload, **arguments):
    return fleet.client.submit(UPDATE_WEIGHTS, {"upload": upload, **arguments})


def begin(http):
    upload = http.post("/v1/uploads").json()["id"]
    return upload, f"/v1/uploads/{upload}"


def line(content, name):
    return f"{hashlib.sha256(content).hexdigest()}  {name}\n"


def test_uploaded_shards_are_served_and_nothing_else_is_sent(keyed, fleet, uploads, models, tmp_path):
    shards = save_sharded(tiny_tensors(1), tmp_path)
    for name in ("optimizer.safetensors", "trainer_state.json", "training_args.bin"):
        (tmp_path / name).write_text("not weights")
    upload = upload_checkpoint(keyed.url, keyed.key, tmp_path)
    sent = {path.name for path in (uploads / upload).iterdir()}
    assert sent == {
        "SHA256SUMS",
        "regatta-save.json",
        "model.safetensors.index.json",
        *(shard.name for shard in shards),
    }
    version = keyed.post("/v1/update_weights", json={"upload": upload}).json()["result"]["version"]
    result = fleet.client.generate(PROMPT, max_tokens=8, temperature=0)
    assert largest_gap(result, {version: models[1]}) < 1e-4


def test_one_file_of_any_name_can_be_uploaded(keyed, fleet, models, tmp_path):
    file = shutil.copy(models[1] / "model.safetensors", tmp_path / "step 7?.safetensors")
    assert update(fleet, upload_checkpoint(keyed.url, keyed.key, file)).result()["changed"]


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("sha256sum")), reason="needs curl and sha256sum")
def test_the_manuals_curl_commands_publish_a_checkpoint(keyed, fleet, models):
    script = re.search(r"```sh\n(auth=.*?)```", (ROOT / "docs/how-to/publish.md").read_text(), re.DOTALL)[1]
    settings = {"REGATTA_API_URL": keyed.url.rstrip("/"), "REGATTA_API_KEY": keyed.key, "no_proxy": "*"}
    subprocess.run(["sh", "-ec", script], cwd=models[2], env=clean_environment() | settings, check=True)
    assert not fleet.client.update_weights(models[2])["changed"]


def test_an_upload_is_visible_only_once_whole_and_right(http, fleet, uploads, models):
    content = (models[1] / "model.safetensors").read_bytes()
    listing = line(content, "model.safetensors")
    upload, route = begin(http)
    assert "model.safetensors is missing" in http.post(route, content=listing).text
    http.put(f"{route}/model.safetensors", content=content[:-1])
    assert "model.safetensors has another checksum" in http.post(route, content=listing).text
    with pytest.raises(InvalidCheckpoint, match="does not exist"):
        update(fleet, upload).result()

    http.put(f"{route}/model.safetensors", content=content)
    http.put(f"{route}/unlisted.json", content=b"{}")
    assert [http.post(route, content=listing).status_code for _ in range(2)] == [200, 200]
    assert sorted(path.name for path in (uploads / upload).iterdir()) == ["SHA256SUMS", "model.safetensors"]
    changes = http.put(f"{route}/a.json"), http.post(route, content=line(b"", "a.json")), http.delete(route)
    assert [reply.status_code for reply in changes] == [409] * 3
    assert update(fleet, upload).result()["changed"]


def test_a_broken_transfer_leaves_the_earlier_copy(http, uploads):
    upload, route = begin(http)
    folder = uploads / f"{upload}.open"
    http.put(f"{route}/a.safetensors", content=b"first")

    def breaking():
        yield bytes(3 << 20)
        until(lambda: len(list(folder.iterdir())) == 2)
        raise ConnectionAbortedError

    with pytest.raises((ConnectionAbortedError, httpx.TransportError)):
        http.put(f"{route}/a.safetensors", content=breaking())
    until(lambda: [path.read_bytes() for path in folder.iterdir()] == [b"first"])
    assert http.delete(route).status_code == 204
    assert not folder.exists()


@pytest.mark.parametrize("fault", ["cut", "flip"])
def test_the_uploader_sends_a_broken_or_damaged_file_again(http, fleet, models, fault):
    with Relay(http.base_url.port, sending=[fault]) as relay:
        upload = upload_checkpoint(relay.url, None, models[1])
        assert relay.sending == []
    assert update(fleet, upload).result()["changed"]
    assert not fleet.client.update_weights(models[1])["changed"]


def test_bad_names_ids_and_listings_are_refused(http, uploads):
    upload, route = begin(http)
    for name in (
        "model.bin",
        ".hidden.json",
        "..%2Fa.json",
        "a/b.json",
        "a%00.json",
        "a%20b.json",
        "a" * 300 + ".json",
    ):
        assert http.put(f"{route}/{name}", content=b"{}").status_code == 400, name
    for listing in (b"", b"\xff", b"{}", line(b"", "model.bin"), line(b"", "a.json") * 2):
        assert http.post(route, content=listing).status_code == 400, listing
    for unknown in ("0" * 32, "%2E%2E", f"{upload}.open"):
        assert http.put(f"/v1/uploads/{unknown}/a.json", content=b"{}").status_code == 404
    assert list((uploads / f"{upload}.open").iterdir()) == []
    assert [http.get(f"/v1/weights/{name}").status_code for name in ("%2E%2E", "unknown")] == [400, 404]


@pytest.mark.skipif(not psutil.LINUX, reason="reads the peak memory from /proc")
def test_size_and_memory_are_bounded(keyed, uploads):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{keyed.process.pid}/status").read_text())[1]) << 10

    def megabytes(count):
        return (bytes(1 << 20) for _ in range(count))

    (upload, route), before = begin(keyed), peak()
    assert keyed.put(f"{route}/a.safetensors", content=megabytes(60)).json()["size"] == 60 << 20
    assert peak() - before < 20 << 20
    assert keyed.put(f"{route}/b.safetensors", content=megabytes(10)).status_code == 413
    assert keyed.put(f"{route}/b.safetensors", content=bytes(10 << 20)).status_code == 413
    assert len(list((uploads / f"{upload}.open").iterdir())) == 1
    keyed.delete(route)


@pytest.mark.skipif(not psutil.LINUX, reason="limits another process's file size")
def test_a_disk_that_fills_up_is_a_clear_refusal(keyed, uploads, models):
    api, before = psutil.Process(keyed.process.pid), set(uploads.glob("*"))
    limits = api.rlimit(psutil.RLIMIT_FSIZE)
    api.rlimit(psutil.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(UpdateRefused, match="could not take the upload: File too large"):
            upload_checkpoint(keyed.url, keyed.key, models[1])
    finally:
        api.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert set(uploads.glob("*")) <= before


def test_a_file_that_cannot_fit_is_refused_before_its_first_byte(tmp_path):
    uploads = Uploads(tmp_path)
    with (
        pytest.raises(UpdateRefused, match="no room"),
        uploads.receive(uploads.begin(), "a.safetensors", size=1 << 60, limit=1 << 61),
    ):
        pass


def test_the_uploader_says_why_it_cannot(keyed, models, tmp_path, monkeypatch):
    with pytest.raises(InvalidRequest, match="refused the key"):
        upload_checkpoint(keyed.url, "wrong", models[1])
    with pytest.raises(InvalidRequest, match="needs a key"):
        upload_checkpoint(keyed.url, None, models[1])
    with pytest.raises(InvalidCheckpoint, match=r"no \.safetensors weights"):
        upload_checkpoint(keyed.url, keyed.key, tmp_path)
    monkeypatch.setattr(transfers, "RETRY_SECONDS", 0.1)
    with pytest.raises(Unavailable, match=r"the API at .* is unavailable"):
        upload_checkpoint(f"http://127.0.0.1:{free_port()}", None, models[1])


def test_uploads_go_when_stale_or_superseded_and_not_before(keyed, fleet, uploads, models):
    first, queued, unused, fresh = (upload_checkpoint(keyed.url, keyed.key, models[n]) for n in (1, 2, 0, 0))
    abandoned = f"{begin(keyed)[0]}.open"
    assert update(fleet, first).result()["changed"]
    assert not update(fleet, first).result()["changed"]

    fleet.steer("hold_load")
    ahead = fleet.client.submit(UPDATE_WEIGHTS, {"model_path": str(models[0])})
    behind = update(fleet, queued)
    for name in (queued, unused, abandoned):
        os.utime(uploads / name, (0, time.time() - 2 * STALE))
    until(lambda: not (uploads / abandoned).exists())
    fleet.steer("hold_load", on=False)
    assert ahead.result()["changed"] and behind.result()["changed"]
    until(lambda: not (uploads / first).exists() and not (uploads / unused).exists())
    assert (uploads / fresh).exists()


def test_an_upload_outlives_its_update_so_that_it_can_be_sent_again(http, fleet, uploads, models):
    def await_a_sweep():
        """The second stale upload can only go in a sweep that began after the one that removed the first."""
        for _ in range(2):
            stale = uploads / f"{begin(http)[0]}.open"
            os.utime(stale, (0, time.time() - 2 * STALE))
            until(lambda stale=stale: not stale.exists())

    upload = upload_checkpoint(str(http.base_url), None, models[1])
    fleet.steer("refuse_load")
    with pytest.raises(UpdateRefused):
        update(fleet, upload).result()
    fleet.steer("refuse_load", on=False)
    await_a_sweep()
    assert update(fleet, upload).result()["changed"]
    await_a_sweep()
    assert not update(fleet, upload).result()["changed"]


@pytest.mark.parametrize(
    ("state", "age", "spent"),
    [("SUCCESS", 59, False), ("SUCCESS", 61, True), ("FAILURE", 599, False), ("FAILURE", 601, True)],
)
def test_an_upload_is_spent_a_minute_after_success_and_ten_after_failure(tmp_path, state, age, spent):
    use = {"arguments": {"upload": tmp_path.name}, "state": state, "ended_at": 1000}
    assert is_spent(tmp_path, [use], updating=False, now=1000 + age) == spent
    assert not is_spent(tmp_path, [use | {"state": "STARTED"}, use], updating=False, now=1000 + age)


def test_an_unknown_hash_is_refused_like_any_other_field(http):
    _, place = begin(http)
    refusal = http.put(f"{place}/model.safetensors?hash=md5", content=b"a")
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "hash")
    http.delete(place).raise_for_status()
