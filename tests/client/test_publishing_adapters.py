from types import SimpleNamespace

import pytest

from orchestrator import Client
from orchestrator.errors import InvalidCheckpoint, InvalidRequest
from tests.deltas import stepped
from tests.engine.test_transformers import ADAPTED
from tests.stack import Stack
from tests.tiny import save_adapter, tiny_adapter, tiny_tensors, write_tiny_model


@pytest.fixture(params=["in place", "by path", "by upload"])
def client(request, fleet, http, monkeypatch):
    with Client(fleet.redis_url, api_url=str(http.base_url) if request.param == "by upload" else None) as client:
        if request.param == "by path":
            monkeypatch.setattr("os.geteuid", lambda: -1)  # The coordinator's store is another user's.
        yield client
        for policy in client.status()["policies"][1:]:
            client.drop_policy(policy["policy"])


def whole_state_dict(base, adapter):
    state = {f"base_model.model.{name}".replace("q_proj.", "q_proj.base_layer."): base[name] for name in base}
    return state | {name.replace(".weight", ".default.weight"): array for name, array in adapter.items()}


def test_an_adapter_is_the_same_in_every_form(client, models, tmp_path):
    config, tensors = tiny_adapter(models[0], dtype="bfloat16", target_modules=["q_proj"])
    checksum = client.publish(save_adapter(tmp_path, config, tensors), policy="a")["checksum"]
    like_peft = SimpleNamespace(to_dict=lambda: config | {"target_modules": {"q_proj"}})
    for state, given in ((tensors, config), (whole_state_dict(tiny_tensors(0), tensors), like_peft)):
        update = client.publish(state, adapter_config=given, policy="a")
        assert (update["checksum"], update["changed"]) == (checksum, False)
    with pytest.raises(InvalidCheckpoint, match=r"tensor .*norm.* differs from that of the base"):
        client.publish(whole_state_dict(tiny_tensors(1), tensors), adapter_config=config, policy="a")


def test_each_policys_deltas_are_against_its_own_base(client, models):
    weights = {"a": tiny_tensors(1), "b": tiny_tensors(2)}
    config, adapter = tiny_adapter(models[0])
    for policy in weights:
        assert not client.publish(weights[policy], policy=policy)["delta"]
    client.publish(adapter, adapter_config=config, policy="a")
    for policy in weights:
        update = client.publish(stepped(weights[policy], 0), policy=policy)
        whole = client.publish(stepped(weights[policy], 0), policy=policy, delta=False)
        assert update["delta"] and not whole["changed"]


def test_a_state_dict_and_its_config_come_together(fleet, models):
    config, tensors = tiny_adapter(models[0])
    with pytest.raises(InvalidCheckpoint, match="adapter_config="):
        fleet.client.publish(tensors)
    with pytest.raises(InvalidCheckpoint, match="lora_alpha"):
        fleet.client.publish(tensors, adapter_config={"r": 4})
    with pytest.raises(InvalidCheckpoint, match="has no lora_A or lora_B"):
        fleet.client.publish(tiny_tensors(), adapter_config=config)
    for weights, given in ((models[0], config), (tensors, "config.json")):
        with pytest.raises(InvalidRequest, match=r"^adapter_config"):
            fleet.client.publish(weights, adapter_config=given)


def test_a_fleet_serves_an_adapter_of_experts_and_delta_nets_as_peft_computes_it(tmp_path):
    reference = ADAPTED["qwen3_5_moe"]
    model, lane = write_tiny_model(tmp_path / "model", **reference["tiny"]), reference["lanes"]["all"]
    (config, tensors), (case,) = tiny_adapter(model, **lane["adapter"]), lane["cases"]
    with Stack(tmp_path, model) as stack:
        client = stack.start().client
        checksum = client.publish(save_adapter(tmp_path / "adapter", config, tensors), policy="a")["checksum"]
        assert client.publish(tensors, adapter_config=config, policy="b")["checksum"] == checksum
        best = [top[0] for top in case["top_logprobs"]]
        (sample,) = client.generate(case["prompt"], policy="b", temperature=0, max_tokens=len(best))["samples"]
    assert sample["token_ids"] == [token for token, _ in best]
    assert sample["logprobs"] == pytest.approx([logprob for _, logprob in best], abs=1e-3)
