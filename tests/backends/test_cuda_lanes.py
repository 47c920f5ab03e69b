"""Adapters, several bases and sampling masks on the cuda back end, under Triton's interpreter."""

import pytest

from orchestrator.checkpoints.adapter_config import MAX_RANK
from orchestrator.errors import UpdateRefused
from tests.engine.driving import Run, expected_logprobs, generate, load, load_adapter, rollout, start, swap
from tests.engine.lanes import Lanes
from tests.engine.test_masks import TRUNCATIONS, check_masks
from tests.tiny import save_adapter, tiny_adapter, write_tiny_model
from workers.backends.cuda.kernels.adapters import MOST_RANKS

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
PROMPT = [(7 * index) % 300 for index in range(67)]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return [write_tiny_model(tmp_path_factory.mktemp("base"), seed, **SMALL) for seed in range(2)]


def test_each_lane_has_its_own_weights_and_the_same_bits_as_alone(tmp_path):
    lanes = Lanes(tmp_path, dtype="float32", **SMALL)
    engine = lanes.start(kernels="cuda")
    prompts = {"all": PROMPT, "": PROMPT[:3], "uneven": PROMPT[:5], "b-uneven": PROMPT[:5]}
    batch = [rollout(prompt, policy=lane or None, max_tokens=2) for lane, prompt in prompts.items()]
    together = Run(engine, *batch).finish()
    for (lane, prompt), (sample,) in zip(prompts.items(), together, strict=True):
        assert sample.logprobs == pytest.approx(lanes.expected(lane, prompt, sample.token_ids), abs=2e-4)
    assert [generate(engine, one) for one in batch[1:3]] == together[1:3]


def test_an_adapter_sums_several_pieces_of_inputs_and_modules_that_straddle_tiles(tmp_path):
    """The last of `down_proj`'s three pieces is short, and `k_proj` starts at column 250 of tiles of 256."""
    sizes = {"num_attention_heads": 5, "head_dim": 50, "intermediate_size": 523}
    lanes = Lanes(tmp_path, dtype="float32", **SMALL | sizes)
    batch = [rollout(PROMPT[:4], policy=lane, max_tokens=1) for lane in ("all", "uneven")]
    for one, (sample,) in zip(batch, Run(lanes.start(kernels="cuda"), *batch).finish(), strict=True):
        assert sample.logprobs == pytest.approx(lanes.expected(one.policy, PROMPT[:4], sample.token_ids), abs=2e-4)


def test_the_kernels_have_room_for_any_rank_that_is_accepted():
    assert MAX_RANK <= MOST_RANKS


def test_masks(bases):
    check_masks(start(bases[0], kernels="cuda"), {None: bases[0]}, TRUNCATIONS[1:3], max_tokens=2)


def test_an_update_from_the_host_overwrites_only_weights_that_no_lane_keeps(bases):
    engine, one = start(bases[0], kernels="cuda"), rollout(max_tokens=1)
    engine.assign("pin", engine.lanes[""].weights, None, "0", 0, keep_kv=False)
    filler = engine.backend.device.allocate(engine.backend.device.free_memory() - 1000)
    staged = load(engine, bases[1])
    del filler
    swap(engine, staged, "1", 1, keep_kv=False)
    for policy, folder in zip(("pin", None), bases, strict=True):
        (sample,) = generate(engine, one.model_copy(update={"policy": policy}))
        assert sample.logprobs == pytest.approx(expected_logprobs(folder, one, sample), abs=1e-4)


def test_an_adapter_takes_what_was_reckoned_or_is_refused(bases, tmp_path):
    engine = start(bases[0], kernels="cuda", dtype="float16")
    device, (config, tensors) = engine.backend.device, tiny_adapter(bases[0], rank=MAX_RANK)
    folder, before = save_adapter(tmp_path / "plain", config, tensors), device.free_memory()
    adapter, stored = load_adapter(engine, folder), sum(tensor.nbytes for tensor in tensors.values())
    assert stored / 2 < before - device.free_memory() <= engine.bytes_for(stored, is_adapter=True) < 0.6 * stored
    del adapter
    assert device.free_memory() == before
    huge = save_adapter(tmp_path / "huge", config | {"lora_alpha": 1e12}, tensors)
    with pytest.raises(UpdateRefused, match="too large for float16"):
        load_adapter(engine, huge)
    filler = device.allocate(before - 1000)
    with pytest.raises(UpdateRefused, match="too little memory on the GPU for the adapter"):
        load_adapter(engine, folder)
    del filler
