"""Weights from a real process group, over gloo. Each join starts PyTorch anew, so a test does much with one group."""

import pickle
import shutil
import uuid

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.checks import largest_gap
from tests.collective.trainer import GROUP, GroupTrainer, Rank
from tests.stack import free_port, until
from tests.tiny import write_tiny_model

BUCKET = "/update_weights_from_distributed"


def served(fleet, policy=None):
    return fleet.client.find_policy(policy)[1].version.label


def assert_serves(fleet, reply, folder, policy=None):
    assert reply.status_code == 200, reply.text
    label = reply.json()["weight_version"]
    assert served(fleet, policy) == label
    result = fleet.client.generate([5, 6, 7], max_tokens=4, ignore_eos=True, policy=policy)
    assert largest_gap(result, {label: folder}) < 1e-3


def assert_refused(reply, words, status=409):
    assert (reply.status_code, words in reply.text) == (status, True), reply.text


def changed(folder, source, edit):
    shutil.copytree(source, folder)
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_sglangs_routes_take_each_form_of_update(fleet, trainer, models, http, tmp_path):
    names, before = trainer.load(models[1]), served(fleet)
    assert trainer.join().is_success

    # AReaL sends no end, so the last bucket is the end.
    assert trainer.bucket(names[:9]).json()["weight_version"] is None and served(fleet) == before
    assert_serves(fleet, last := trainer.bucket(names[9:]), models[1])
    assert trainer.post("/end_weight_update").json()["weight_version"] == last.json()["weight_version"]

    # Any API takes the calls, and a wrapped model's names and buffers do no harm.
    def wrapped(weights):
        return {f"module.{name}": one for name, one in weights.items()} | {"a.inv_freq": np.ones(3, np.float32)}

    other, label, before = GroupTrainer(trainer.rank, http), uuid.uuid4().hex, served(fleet)
    names = other.load(changed(tmp_path / "wrapped", models[2], wrapped))
    assert other.post("/begin_weight_update").is_success
    for some in (names[:3], names[3:]):
        assert other.bucket(some, load_format="flattened_bucket", weight_version=label).is_success
    assert served(fleet) == before
    assert_serves(fleet, other.post("/end_weight_update"), models[2])
    assert served(fleet) == label

    # An end that comes too early changes nothing, however often it comes.
    names = trainer.load(models[0])
    assert trainer.post("/begin_weight_update").is_success and trainer.bucket(names[1:]).is_success
    assert_refused(other.post("/end_weight_update"), f"without tensor {names[0]}", 400)
    assert_refused(trainer.post("/end_weight_update"), f"without tensor {names[0]}")

    # The coordinator checks the values, as it does for any update.
    def diverged(weights):
        weights[names[0]].flat[0] = np.inf
        return weights

    trainer.load(changed(tmp_path / "diverged", models[0], diverged))
    assert_refused(trainer.bucket(names), "infinity", 400)
    assert_refused(trainer.post("/end_weight_update"), "infinity")
    assert served(fleet) == label

    # A trainer that starts again keeps nothing of its first attempt.
    trainer.load(models[0])
    assert trainer.bucket(names[:9]).is_success
    trainer.load(models[1])
    assert trainer.bucket(names[:9]).is_success
    assert_serves(fleet, trainer.bucket(names[9:]), models[1])

    # AReaL would never learn that it leaves a tensor out, if its next call succeeded.
    before = served(fleet)
    assert trainer.bucket(names[1:]).is_success
    assert_refused(trainer.post("/continue_generation"), f"before tensor {names[0]} had come")
    assert_refused(trainer.bucket(names[:1]), "no such process group")
    assert served(fleet) == before


def test_a_policys_pipeline_stages_fill_one_update(fleet, trainer, models):
    policy, names, before = "stages", trainer.load(models[2]), served(fleet)
    staged = GroupTrainer(trainer.rank, trainer.http, f"/policies/{policy}")
    staged.tensors = trainer.tensors
    assert staged.join("pp_0").is_success and staged.join("pp_1").is_success
    assert_refused(trainer.post(BUCKET, **trainer.announcing(names, "pp_0")), "no such process group")
    assert staged.bucket(names[:9], "pp_1").is_success
    assert_serves(fleet, staged.bucket(names[9:], "pp_0"), models[2], policy)
    assert served(fleet) == before

    # gloo itself takes a broadcast that is too short, which would leave other bytes in the tensor.
    assert_refused(staged.bucket(names, "pp_0", halved=True), "shorter than")
    assert_refused(staged.post(BUCKET, **staged.announcing(names, "pp_1")), "shorter than")
    fleet.client.drop_policy(policy)


def test_a_trainer_that_is_killed_in_mid_broadcast_has_a_successor(fleet, trainer, ranks, models, torch_python):
    ranks.append(Rank(torch_python))
    names, before = trainer.load(models[1]), served(fleet)
    assert trainer.join().is_success and trainer.post("/pause_generation").is_success
    reply = trainer.pool.submit(trainer.post, BUCKET, **trainer.announcing(names))
    assert trainer.rank("send", names[:9], GROUP) == {"result": None}
    trainer.rank.close()
    assert_refused(reply.result(), "the weights have not changed")
    assert_refused(trainer.post("/end_weight_update"), "the weights have not changed")
    until(lambda: not trainer.http.process.children())
    assert served(fleet) == before and fleet.client.status()["paused"]

    successor = GroupTrainer(ranks[-1], trainer.http)
    assert successor.join().is_success and not fleet.client.status()["paused"]
    assert_serves(fleet, successor.bucket(successor.load(models[2])), models[2])

    # The broadcast of a refused call is already on its way, and must not be taken for the next call's.
    assert_refused(successor.bucket(names, load_format="direct"), "load_format", 400)
    assert "error" in successor.sent
    assert_refused(successor.post(BUCKET, **successor.announcing(names)), "no such process group")


def test_an_unpacking_successor_leaves_an_operators_pause(fleet, trainer, models):
    names, uploads = trainer.load(models[1]), fleet.data_dir / "store" / "uploads"
    assert trainer.join().is_success
    assert (uploads / ".receiver").stat().st_mode & 0o777 == 0o600
    fleet.client.pause()
    assert trainer.post("/pause_generation").is_success and trainer.bucket(names[:9]).is_success

    # A file that is lost must not come back with zeros for its earlier tensors.
    shutil.rmtree(next(uploads.glob("0000*.open")))
    assert_refused(trainer.bucket(names[9:]), "No such file")
    assert trainer.join_as_vllm().is_success and fleet.client.status()["paused"]
    fleet.client.resume()

    assert trainer.post("/start_weight_update").is_success and trainer.bucket_as_vllm(names).is_success
    assert_serves(fleet, reply := trainer.post("/finish_weight_update", weight_version="unpacked"), models[1])
    assert reply.json()["weight_version"] == "unpacked"
    assert trainer.post("/shutdown_weight_transfer_engine").is_success
    until(lambda: not trainer.http.process.children())


def test_vllms_routes_take_both_packings_without_being_told(fleet, trainer, models):
    assert trainer.join_as_vllm(packed=True, packed_buffer_size_bytes=20_000).is_success
    for layout, folder in (("whole", models[1]), ("split", models[2])):
        assert trainer.post("/start_weight_update").is_success
        # From 0.36, vLLM names its tensors only the first time.
        assert trainer.bucket_as_vllm(trainer.load(folder), layout, 20_000, announce=layout == "whole").is_success
        assert_serves(fleet, trainer.post("/finish_weight_update"), folder)

    # TRL finishes even after a failure.
    names, before = list(trainer.tensors), served(fleet)
    trainer.tensors[names[-1]][1] = [2**39, 2**39]
    assert trainer.post("/start_weight_update").is_success and trainer.bucket_as_vllm(names[:1], "flat").is_success
    assert_refused(trainer.bucket_as_vllm(names[1:], "whole", 20_000), "has shape", 400)
    assert_refused(trainer.post("/finish_weight_update"), "has shape")
    assert served(fleet) == before


def test_trls_own_client_sends_an_update(fleet, trainer, models):
    trainer.load(models[2])
    assert trainer.rank("through_trl", str(trainer.http.base_url), free_port(), "split", 2**30) == {"result": None}
    assert_serves(fleet, trainer.http.get("/weight_info"), models[2])


def test_prime_rl_announces_its_layers_through_the_group(fleet, trainer, models, tmp_path):
    names, body = trainer.load(models[1]), {"weight_dir": str(tmp_path)}
    assert trainer.join_as_prime_rl().is_success
    assert_serves(fleet, trainer.during("/update_weights", body, "send_layers", [names[:3], names[3:]]), models[1])

    class Call:
        def __reduce__(self):
            return shutil.rmtree, (str(tmp_path),)

    reply = trainer.during("/update_weights", body, "send_layers", [names], pickle.dumps(Call()).hex())
    assert_refused(reply, "shutil.rmtree", 400)
    assert tmp_path.exists()


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "X-Real-IP", "Via"])
def test_no_host_is_the_callers_behind_a_proxy(trainer, header):
    body = {"master_address": "127.0.0.1", "master_port": free_port(), "rank_offset": 1, "world_size": 2}
    reply = trainer.http.post("/init_weights_update_group", json=body, headers={header: "127.0.0.1"})
    assert_refused(reply, "--collective-hosts", 403)


def test_a_tied_mixture_arrives_in_any_of_its_forms(stack, ranks, torch_python, tmp_path):
    options = {"model_type": "qwen3_moe", "tie_word_embeddings": True, "dtype": "bfloat16"}
    stack.model = write_tiny_model(tmp_path / "first", 0, **options)
    fused = write_tiny_model(tmp_path / "fused", 1, **options | {"dtype": "float32"})

    def unfused(weights):
        for name in [name for name in weights if weights[name].ndim == 3]:
            experts, _, kind = name.rpartition(".")
            kinds = ("gate", "up") if kind == "gate_up_proj" else ("down",)
            for index, expert in enumerate(weights.pop(name)):
                parts = zip(kinds, np.split(expert, len(kinds)), strict=True)
                weights |= {f"{experts}.{index}.{one}_proj.weight": part for one, part in parts}
        return weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}

    single = changed(tmp_path / "single", fused, unfused)
    untied = changed(tmp_path / "untied", single, lambda all: all | {"lm_head.weight": all["lm_head.weight"] + 1})
    stack.start(workers=0)
    trainer = GroupTrainer(ranks[-1], stack.start_api(collective_python=torch_python))
    (left_behind := stack.data_dir / "store" / "uploads" / f"{0:032}.open").mkdir(parents=True)
    assert trainer.join().is_success and not left_behind.exists()

    # A head that comes after its update is compared at once.
    body = [name for name in trainer.load(untied) if name != "lm_head.weight"]
    assert trainer.bucket(body, weight_version="0.5").is_success
    assert_refused(trainer.bucket(["lm_head.weight"]), "tie_word_embeddings", 400)
    trainer.rank("leave")
    assert trainer.join().is_success

    def checksum():
        return stack.client.find_policy()[1].version.checksum

    trainer.load(single)
    assert len(body) > len(load_file(fused / "model.safetensors"))
    assert trainer.bucket(body, weight_version="1").is_success
    assert trainer.bucket(["lm_head.weight"]).json()["weight_version"] == "1"
    assert checksum() == stack.client.update_weights(fused)["checksum"]

    trainer.load(untied)
    assert trainer.bucket(body).json()["weight_version"] is None
    assert_refused(trainer.bucket(["lm_head.weight"]), "tie_word_embeddings", 400)

    # The receiver outlives no API, and takes its file along.
    assert trainer.bucket(body[:3]).is_success
    [receiver] = trainer.http.process.children()
    trainer.http.process.kill()
    until(lambda: not list((stack.data_dir / "store" / "uploads").glob("*.open")))
    until(lambda: not receiver.is_running() or receiver.status() == "zombie")
    trainer.rank("leave")
