"""A family whose layers differ needs only its specs, and its tensors may come in any order."""

from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.families import FAMILIES, qwen3
from orchestrator.checkpoints.layers import LayerSpec
from orchestrator.checkpoints.mlps import Mlp
from orchestrator.errors import InvalidCheckpoint, StartupError
from tests.engine.driving import Run, generate, load_adapter, rollout, start, swap
from tests.plain_llama import PlainLlama
from tests.tiny import read_adapter, tiny_config, tiny_tensors, write_tiny_adapter, write_tiny_model

ENGINES = {
    "cpu": {"kernels": "cpu", "threads": 2},
    "bfloat16": {"kernels": "cpu", "compute": "bfloat16"},
    "portable": {"kernels": "portable"},
    "cuda": {"kernels": "cuda"},
}
UNIFORM = {"model_type": "qwen3", "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 10}


def write_uneven_model(folder, monkeypatch, *heads):
    """Each layer has its own numbers of query and KV heads, and the second has a narrower MLP."""
    attentions = [Attention(*pair, head_dim=10, qk_norm=True) for pair in heads]
    layers = list(map(LayerSpec, attentions, (Mlp(128), Mlp(47))))
    monkeypatch.setitem(FAMILIES, "uneven", SimpleNamespace(DEFAULTS=qwen3.DEFAULTS, layers=lambda _: layers))
    return write_tiny_model(folder, model_type="uneven")


def as_uniform_model(tensors):
    """Heads and MLP units whose weights are zero add nothing, so this model computes the same."""
    padded = {name: np.zeros_like(array) for name, array in tiny_tensors(**UNIFORM).items()}
    for name, array in tensors.items():
        padded[name][tuple(map(slice, array.shape))] = array
    return PlainLlama.of_tensors(tiny_config(**UNIFORM), padded)


@pytest.mark.parametrize("name", ENGINES)
def test_layers_of_different_shapes_serve_a_group_and_an_adapter(tmp_path, monkeypatch, name):
    folder = write_uneven_model(tmp_path / "model", monkeypatch, (4, 2), (6, 3))
    engine, adapter = start(folder, block_size=4, **ENGINES[name]), write_tiny_adapter(tmp_path / "adapter", folder)
    engine.assign("adapted", engine.lanes[""].weights, load_adapter(engine, adapter), "1", 0, keep_kv=False)
    base, lora = load_file(folder / "model.safetensors"), dict(read_adapter(adapter, engine.architecture))
    merged = dict(base)
    for module in (name.removesuffix(".scale") for name in lora if name.endswith(".scale")):
        update = lora[f"{module}.scale"] * lora[f"{module}.lora_B.weight"] @ lora[f"{module}.lora_A.weight"]
        merged[f"{module}.weight"] = base[f"{module}.weight"] + update

    # The prompt ends inside a block, which the group's second sample copies.
    prompt = [5, 17, 99, 204, 31, 8]
    groups = Run(engine, *(rollout(prompt, n=2, max_tokens=3, policy=lane) for lane in (None, "adapted"))).finish()
    for tensors, samples in zip((base, merged), groups, strict=True):
        for sample in samples:
            expected = as_uniform_model(tensors).logprobs(prompt + sample.token_ids)[range(5, 8), sample.token_ids]
            assert sample.logprobs == pytest.approx(expected, abs=0.1 if name == "bfloat16" else 2e-4)
    assert engine.overflows_on_host(base.items(), lora.items(), known_finite=False) is False


def test_layers_may_group_their_heads_differently_except_on_cuda(tmp_path, monkeypatch):
    folder = write_uneven_model(tmp_path, monkeypatch, (4, 1), (3, 3))
    (ours,), (theirs,) = (generate(start(folder, kernels=name), rollout()) for name in ("cpu", "portable"))
    assert ours.token_ids == theirs.token_ids and ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-4)
    with pytest.raises(StartupError, match="same number of query heads for each KV head"):
        start(folder, kernels="cuda")


@pytest.mark.parametrize("name", ["cpu", "portable", "cuda"])
def test_the_order_of_the_tensors_changes_no_bit(tmp_path, name):
    config = {"model_type": "ernie4_5", "use_bias": True, "num_hidden_layers": 1}
    engine, one = start(write_tiny_model(tmp_path, **config), **ENGINES[name]), rollout(max_tokens=2)
    expected, tensors = generate(engine, one), list(tiny_tensors(**config).items())
    shuffled = [tensors[index] for index in np.random.default_rng(0).permutation(len(tensors))]
    if name == "cuda":  # On a full device, the new weights take the place of the old ones, and reuse their graphs.
        engine.filler = engine.backend.device.allocate(engine.backend.device.free_memory() - 1000)
    swap(engine, engine.load(shuffled), "0", 0, keep_kv=False)
    assert generate(engine, one) == expected
    assert engine.overflows_on_host(shuffled, [], known_finite=False) is False


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors[:-2] + tensors[-1:], "missing tensor model.norm.weight"),
        (lambda tensors: tensors + tensors[-1:], "lm_head.weight is unexpected, or came twice"),
        (lambda tensors: [("model.norm.weight", np.ones(3, np.float32))], r"has shape \[3\], not \[64\]"),
    ],
)
def test_a_source_that_gives_other_tensors_is_refused(tmp_path, change, cause):
    engine, tensors = start(write_tiny_model(tmp_path), kernels="portable"), change(list(tiny_tensors().items()))
    with pytest.raises(InvalidCheckpoint, match=cause):
        engine.load(tensors)
    with pytest.raises(InvalidCheckpoint, match=cause):
        engine.overflows_on_host(tensors, [], known_finite=False)
