"""Exports from a running fleet: through its store, its API and the commands."""

import io
import json
import shutil
import subprocess
import tarfile
from contextlib import nullcontext

import numpy as np
import pytest
from safetensors.numpy import load_file
from xxhash import xxh3_128_hexdigest

from orchestrator import Client
from orchestrator.errors import Conflict, InvalidCheckpoint, InvalidRequest, NotFound, Unavailable
from orchestrator.export import model_files
from orchestrator.export.folder import write_folder
from orchestrator.protocol.catalog import ExportRequest
from tests.checks import PROMPT
from tests.cli.invoking import invoke
from tests.deltas import stepped
from tests.export.agreement import export_cases, gaps_in_torch, tiny_model
from tests.relay import Relay
from tests.stack import Stack, until
from tests.tiny import tiny_tensors, write_tiny_adapter


@pytest.fixture
def client(fleet, models, request):
    """It has a policy of its own, which serves `models[0]` as `first`."""
    with Client(fleet.redis_url, policy=request.node.name) as client:
        client.publish(models[0], "first")
        yield client
        client.drop_policy()


@pytest.fixture(params=["store", "api"])
def exporter(request, fleet, client):
    url = str(request.getfixturevalue("http").base_url) if request.param == "api" else None
    with Client(fleet.redis_url, policy=client.policy, api_url=url) as exporter:
        yield exporter


def content(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_holds(folder, tensors):
    found = {name: one for path in folder.glob("*.safetensors") for name, one in load_file(path).items()}
    np.testing.assert_equal(found, tensors)


def stored_folders(fleet, client):
    return [fleet.data_dir / "store/versions" / file.folder for file in client.find_policy()[1].version.files]


def test_transformers_and_peft_give_the_fleets_log_probabilities(torch_python, tmp_path):
    """`python -m tests.export.agreement` does this for every family. This one has the most kinds of tensors."""
    model = tiny_model(tmp_path / "model", "qwen3_5_moe")
    with Stack(tmp_path, model) as stack:
        cases = export_cases(stack.start().client, model, tmp_path)
    gaps = gaps_in_torch(torch_python, cases)
    assert set(gaps) == {"full", "delta", "all-linear", "uneven"} and max(gaps.values()) < 1e-3, gaps


def test_each_kind_of_version_can_be_published_back(client, exporter, models, tmp_path):
    step = stepped(tiny_tensors(0), 0)
    adapter = write_tiny_adapter(tmp_path / "given", models[0], lora_alpha=3.3, rank_pattern={"v_proj": 7})
    published = [client.publish(step, "delta"), client.publish(adapter, "lora")]
    assert published[0]["delta"]

    result = exporter.export(tmp_path / "lora")
    assert result == json.loads((tmp_path / "lora/regatta_version.json").read_text())
    assert (result["version"], result["base"], result["base_model"]) == ("lora", "delta", None)
    config = json.loads((tmp_path / "lora/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["rank_pattern"]) == (4, 3.3, {r"self_attn\.v_proj": 7})
    assert config["base_model_name_or_path"] is None  # The model's own weights would be the wrong base.
    assert exporter.export(tmp_path / "both", with_base=True)["base_model"] == str(tmp_path / "both/base")
    assert_holds(tmp_path / "both/base", step)
    exporter.export(tmp_path / "new/delta", "delta")
    assert_holds(tmp_path / "new/delta", step)

    client.publish(models[2])
    again = [client.publish(tmp_path / name) for name in ("new/delta", "both")]
    assert [one["checksum"] for one in again] == [one["checksum"] for one in published]


def test_a_large_model_is_sharded(client, tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "SHARD_BYTES", 70_000)  # The embeddings alone are larger.
    result = client.export(tmp_path / "out")
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    shards = {path.name: load_file(path) for path in (tmp_path / "out").glob("*.safetensors")}
    assert len(shards) > 4 and index["weight_map"] == {name: file for file, held in shards.items() for name in held}
    assert_holds(tmp_path / "out", tiny_tensors(0))
    assert client.publish(tmp_path / "out")["checksum"] == result["checksum"]


def test_nothing_is_replaced_and_a_refusal_leaves_nothing(client, exporter, tmp_path, monkeypatch):
    (tmp_path / "used").mkdir()
    (tmp_path / "used/notes").write_text("mine")
    (tmp_path / "empty").mkdir(0o700)
    for taken in ("used", "used/notes"):
        with pytest.raises(Conflict, match="replaces nothing"):
            exporter.export(tmp_path / taken)
    with pytest.raises(Unavailable, match="cannot write"):
        exporter.export(tmp_path / "used/notes/inside")
    with pytest.raises(NotFound, match="it keeps first"):
        exporter.export(tmp_path / "out", "other")
    with pytest.raises(NotFound, match="nobody"):
        exporter.export(tmp_path / "out", policy="nobody")
    with monkeypatch.context() as patch, pytest.raises(InvalidRequest, match="working folder"):
        patch.chdir(tmp_path / "empty")
        exporter.export(".")
    assert content(tmp_path) == {"used/notes": b"mine"} and len(list(tmp_path.iterdir())) == 2

    (killed := tmp_path / f".regatta-export-{'0' * 32}").mkdir()
    (killed / "model.safetensors").touch()
    exporter.export(tmp_path / "empty")
    assert (tmp_path / "empty").stat().st_mode & 0o777 == 0o700 and not killed.exists()


def test_a_file_that_appears_meanwhile_is_not_replaced(client, tmp_path):
    def files(opened):
        yield from opened
        client.export(tmp_path / "out")  # This one ends first, and leaves the other's draft alone.
        assert len(list(tmp_path.iterdir())) == 2

    with client.version_source().files(ExportRequest()) as opened, pytest.raises(Conflict):
        write_folder(tmp_path / "out", nullcontext(files(opened)), print)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_an_export_whose_first_files_are_deleted_fails(client, tmp_path):
    def files(opened):
        for file in opened:
            if file.name == "config.json":
                shutil.rmtree(*tmp_path.iterdir())
            yield file

    with client.version_source().files(ExportRequest()) as opened, pytest.raises(Unavailable, match="cannot write"):
        write_folder(tmp_path / "out", nullcontext(files(opened)), print)
    assert not list(tmp_path.iterdir())


def test_damage_is_named_and_nothing_is_written(fleet, client, exporter, models, tmp_path):
    client.publish(tiny_tensors(7), delta=False)
    (path,) = stored_folders(fleet, client)[0].glob("*.safetensors")
    with path.open("r+b") as file:
        file.seek(-1000, io.SEEK_END)
        file.write(b"damage")
    with pytest.raises(InvalidCheckpoint, match="is damaged"):
        exporter.export(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("fault", "message"), [("cut", "broke off"), ("flip", "damaged on its way")])
def test_a_faulty_transfer_writes_nothing(fleet, http, tmp_path, fault, message):
    relay = Relay(http.base_url.port, receiving=[fault])
    with relay, Client(fleet.redis_url, api_url=relay.url) as client, pytest.raises(Unavailable, match=message):
        client.export(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_version_may_be_pruned_during_its_export(fleet, client, tmp_path):
    client.publish(whole := tiny_tensors(5))
    client.publish(step := stepped(whole, 0))
    folders = stored_folders(fleet, client)
    with client.version_source().files(ExportRequest(policy=client.policy)) as opened:
        for seed in range(3):
            client.publish(tiny_tensors(10 + seed))
        until(lambda: not any(folder.exists() for folder in folders))
        write_folder(tmp_path / "out", nullcontext(opened), print)
    assert_holds(tmp_path / "out", step)


def test_the_route_sends_a_plain_tar_file(client, http, tmp_path):
    client.export(tmp_path / "direct")
    answer = http.get("/v1/export", params={"policy": client.policy, "version": "first", "with_base": "true"})
    (tmp_path / "sent").mkdir()
    subprocess.run(["tar", "-x", "-C", tmp_path / "sent"], input=answer.content, check=True)
    sent = content(tmp_path / "sent")
    checksums = sent.pop("XXH128SUMS").decode().splitlines()
    assert sent == content(tmp_path / "direct")
    assert checksums == [f"{xxh3_128_hexdigest(sent[name])}  {name}" for name in sorted(sent)]
    with tarfile.open(fileobj=io.BytesIO(answer.content)) as archive:
        assert archive.getnames()[-2] == "config.json"
    statuses = [http.get(f"/v1/export?{query}").status_code for query in ("version=no", "verson=1", "run=0")]
    assert statuses == [404, 400, 400]


def test_a_policys_address_exports_its_own_versions_only(fleet, client, http, models, tmp_path):
    client.publish(models[1], "second")
    address = ["--api-url", f"{str(http.base_url).rstrip('/')}/policies/{client.policy}"]
    invoke(fleet, "export", tmp_path / "served", *address)
    invoke(fleet, "export", tmp_path / "first", "--version", "first", *address)
    assert_holds(tmp_path / "served", tiny_tensors(1))
    assert_holds(tmp_path / "first", tiny_tensors(0))
    assert http.get("/policies/other/v1/export", params={"policy": client.policy}).status_code == 404


def test_the_commands_store_list_and_export_a_version(fleet, client, http, models, tmp_path):
    policy = ["--policy", client.policy]
    invoke(fleet, "update", models[1], "--version", "best", "--no-serve", *policy)
    table = invoke(fleet, "versions", *policy)
    assert [(line.split()[0], line.split()[-1]) for line in table.splitlines()] == [
        ("VERSION", "STATE"),
        ("first", "served"),
        ("best", "retained"),
    ]
    no_redis = ["--redis-url", f"unix://{tmp_path}/none.sock", "--api-url", http.base_url]
    assert json.loads(invoke(fleet, "versions", "--json", *policy, *no_redis)) == client.versions()
    output = invoke(fleet, "export", tmp_path / "out", "--version", "best", *policy, *no_redis)
    assert json.loads(output)["version"] == "best"
    assert_holds(tmp_path / "out", tiny_tensors(1))


def test_a_stopped_fleets_export_serves_the_same_samples(stack, models, tmp_path):
    (template := tmp_path / "template.jinja").write_text("{{ messages[0].content }}!")
    model = stack.model = shutil.copytree(models[0], tmp_path / "model")
    client = stack.start(coordinator={"chat_template": template, "served_model_name": "mine"}).client
    client.publish(write_tiny_adapter(tmp_path / "adapter", model), policy="side")
    assert client.export(tmp_path / "lora", policy="side")["base_model"] == str(model)
    shutil.copyfile(models[1] / "model.safetensors", model / "model.safetensors")
    assert client.export(tmp_path / "lora again", policy="side")["base_model"] is None
    shutil.rmtree(model)
    assert client.export(tmp_path / "lora alone", policy="side")["base_model"] is None
    client.publish(stepped(tiny_tensors(0), 0), "step")
    drawn = client.generate(PROMPT, max_tokens=8, seed=1)["samples"][0]
    for process in reversed(stack.processes):
        process.destroy()

    before, folder = content(stack.data_dir), ["--data-dir", stack.data_dir]
    assert invoke(stack, "versions", *folder).endswith("Other policies, for --policy: side\n")
    invoke(stack, "export", tmp_path / "out", "--policy", "mine", *folder)
    assert content(stack.data_dir) == before
    assert (tmp_path / "out/chat_template.jinja").read_text() == template.read_text()
    with Stack(tmp_path / "next", tmp_path / "out") as served:
        again = served.start().client.generate(PROMPT, max_tokens=8, seed=1)["samples"][0]
    assert (again["token_ids"], again["logprobs"]) == (drawn["token_ids"], drawn["logprobs"])
