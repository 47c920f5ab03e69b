"""A training run's operations on a mixture and on a hybrid, which begin as their publishers' files."""

import numpy as np
import pytest

from orchestrator import Client
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.errors import InvalidCheckpoint
from tests.checks import labels
from tests.deltas import save_slime_delta, stepped
from tests.published import as_published, write_published_model
from tests.stack import Stack, until
from tests.tiny import tiny_tensors
from workers.model.numpy_step import NumpyStaging, NumpyStep
from workers.model.weights import build_weights

PROMPT = list(range(10, 50))


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe"])
def test_updates_deltas_sleep_a_pin_and_the_audit(tmp_path, family):
    model = write_published_model(tmp_path / "model", family)
    architecture, states = Architecture.from_folder(model), [tiny_tensors(seed, model_type=family) for seed in (0, 1)]

    def assert_serves(label, state, **options):
        (sample,) = client.generate(PROMPT, max_tokens=6, ignore_eos=True, **options)["samples"]
        step = NumpyStep(architecture, PROMPT + sample["token_ids"], {}, "float32")
        rows = step.logprobs(build_weights(state.items(), architecture, NumpyStaging()))[len(PROMPT) - 1 :]
        assert labels(sample) == [label]
        assert sample["logprobs"] == pytest.approx(rows[np.arange(6), sample["token_ids"]], abs=1e-3)

    with Stack(tmp_path, model) as stack:
        client = stack.start(coordinator={"keep_versions": 5}, kernels="cpu").client
        assert_serves(client.status()["version"], states[0])
        assert not client.publish(states[0])["changed"]

        assert not client.publish(states[1], "fused")["delta"]
        assert_serves("fused", states[1])
        client.pin("fused")
        states.append(stepped(states[1], 2))
        assert client.publish(states[2], "delta")["delta"]
        assert_serves("delta", states[2])

        states.append(stepped(states[2], 3))
        old, new = (as_published(state, family) for state in states[2:])
        client.sleep()
        slimes = client.update_weights(save_slime_delta(old, new, tmp_path, 1, base="delta"), "slime")
        client.wakeup()
        assert_serves("slime", states[3])
        assert_serves("fused", states[1], weight_version="fused")
        assert client.publish(states[3], delta=False)["checksum"] == slimes["checksum"]

        until(lambda: not client.status()["archive"]["backlog"])
        audit = client.audit("delta")
        assert (audit["passed"], audit["checked"]["tokens"], audit["largest_difference"]) == (True, 6, 0.0)

        with Client(stack.redis_url, api_url=str(stack.start_api().base_url)) as remote:
            label = remote.publish(model)["version"]
            assert_serves(label, states[0])
            lost = next(name for name in new if name.endswith("layers.2.mlp.experts.5.up_proj.weight"))
            with pytest.raises(InvalidCheckpoint, match=r"missing tensor .*layers.2.mlp.experts.5.up_proj.weight$"):
                remote.publish({name: tensor for name, tensor in new.items() if name != lost})
