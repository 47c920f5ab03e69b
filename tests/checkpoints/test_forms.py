"""One model has one checksum, whoever saved it."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from orchestrator.checkpoints.architecture import EMBEDDING, Architecture
from orchestrator.checkpoints.canonical import canonical_pieces
from orchestrator.checkpoints.reader import open_checkpoint
from orchestrator.checkpoints.tensors import PIECE, as_array
from orchestrator.client.state_dict import as_tensors
from orchestrator.errors import InvalidCheckpoint
from tests.published import as_published, write_published_model
from tests.tiny import FAMILY_OPTIONS, tiny_config, tiny_tensors

EXPERTS = "model.layers.1.mlp.experts"


def tiny(family, dtype="bfloat16", **options):
    options["model_type"] = family
    return tiny_tensors(0, dtype, **options), Architecture.from_config(tiny_config(**options))


def stored(state, architecture, **options):
    return b"".join(canonical_pieces("", as_tensors(state, architecture, **options)))


@pytest.mark.parametrize("family", FAMILY_OPTIONS)
def test_a_publishers_files_and_a_state_dict_are_stored_alike(tmp_path, family):
    state, architecture = tiny(family)
    folder = write_published_model(tmp_path, family, dtype="bfloat16")
    assert Architecture.from_folder(folder) == architecture
    with open_checkpoint(folder, architecture) as tensors:
        assert all(np.array_equal(as_array(tensors[name]), state[name]) for name in state)
        assert b"".join(canonical_pieces(folder, tensors)) == stored(state, architecture)


def test_a_router_that_a_trainer_widened_is_the_same_router():
    state, architecture = tiny("deepseek_v3")
    router = "model.layers.1.mlp.gate.weight"
    widened = state[router].astype(np.float32)
    assert stored(state | {router: widened}, architecture) == stored(state, architecture)
    assert stored(state | {router: np.nextafter(widened, 9)}, architecture) != stored(state, architecture)


def test_a_dense_models_vectors_keep_the_type_that_stored_checksums_depend_on():
    assert {tensor.dtype for tensor in as_tensors(*tiny("llama")).values()} == {"BF16"}


@pytest.mark.parametrize("width", [1000, PIECE // 64 + 7])
@pytest.mark.parametrize("mixed", [False, True])
def test_single_experts_are_read_in_whole_pieces(tmp_path, width, mixed):
    options = {"moe_intermediate_size": width, "num_hidden_layers": 1, "num_experts": 20 if width == 1000 else 3}
    state, architecture = tiny("qwen3_moe", **options)
    name, files = "model.layers.0.mlp.experts.gate_up_proj", as_published(state, "qwen3_moe")
    one = name.replace("gate_up_proj", "1.up_proj.weight")
    save_file(files | {one: files[one].astype(np.float32)} if mixed else files, tmp_path / "model.safetensors")
    with open_checkpoint(tmp_path, architecture) as tensors:
        assert tensors[name].dtype == ("F32" if mixed else "BF16")
        into = np.empty(state[name].size, np.float32 if mixed else state[name].dtype)
        for source, target in ((tensors, None), (tensors, into), (as_tensors(state, architecture), None)):
            pieces = [piece.copy() for piece in source[name].pieces(target)]
            assert [len(piece) for piece in pieces] == [PIECE] * (into.size // PIECE) + [into.size % PIECE]
            assert np.array_equal(np.concatenate(pieces), state[name].ravel())
        assert np.array_equal(into, state[name].ravel())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({f"{EXPERTS}.5.up_proj.weight": None}, rf"missing tensor {EXPERTS}.5.up_proj.weight$"),
        ({f"{EXPERTS}.5.down_proj.weight": (40, 64)}, rf"{EXPERTS}.5.down_proj.weight has shape \[40, 64\]"),
        ({f"{EXPERTS}.12.up_proj.weight": (40, 64)}, f"unexpected tensor {EXPERTS}.12.up_proj.weight$"),
        ({f"{EXPERTS}.down_proj": (12, 64, 40)}, f"unexpected tensor {EXPERTS}.0.down_proj.weight and 11 more"),
        ({"model.layers.3.eh_proj.weight": None}, "unexpected tensor model.layers.3.mlp"),
        ({"model.visual.pos_embed.weight": (4, 8)}, "unexpected tensor model.visual"),
    ],
)
def test_a_wrong_tensor_is_refused_by_its_own_name(change, cause):
    state, architecture = tiny("glm4_moe")
    files = {name: tensor for name, tensor in as_published(state, "glm4_moe").items() if name not in change}
    with pytest.raises(InvalidCheckpoint, match=cause):
        as_tensors(files | {name: np.ones(shape, np.float32) for name, shape in change.items() if shape}, architecture)


def test_a_nan_is_refused_by_its_experts_name():
    state, architecture = tiny("qwen3_moe")
    state[f"{EXPERTS}.gate_up_proj"][5, -1, -1] = np.nan
    with pytest.raises(InvalidCheckpoint, match=f"{EXPERTS}.5.up_proj.weight contains NaN"):
        stored(as_published(state, "qwen3_moe"), architecture)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_moe", {"linear_value_head_dim": 16}),
        ("granitemoe", {"intermediate_size": 32}),
        ("ernie4_5_moe", {"moe_num_experts": 64}),
        ("deepseek_v3", {"kv_lora_rank": 56}),
        ("gpt_oss", {"intermediate_size": 64}),
    ],
)
def test_paddles_layout_is_recognised_even_in_square_matrices(family, options):
    import paddle

    state, architecture = tiny(family, "float32", **options)
    for form in (state, as_published(state, family)):
        for flips in ((), (2,), (2, 3)):
            kept = [name for name in form if name.endswith((EMBEDDING.removeprefix("model."), "bias", "conv1d.weight"))]
            given = {name: one.mT if one.ndim in flips and name not in kept else one for name, one in form.items()}
            tensors = {name: paddle.to_tensor(np.ascontiguousarray(one)) for name, one in given.items()}
            assert stored(tensors, architecture) == stored(state, architecture), flips


def test_a_merged_peft_model_may_have_wrapped_its_experts_twice():
    state, architecture = tiny("qwen3_moe")
    wrapped = {
        "base_model.model." + name.replace("experts.", "experts.base_layer.base_layer."): tensor
        for name, tensor in state.items()
    }
    wrapped[f"base_model.model.{EXPERTS}.base_layer.lora_A.default.weight"] = np.ones((32, 64), np.float32)
    assert stored(wrapped, architecture, merged=True) == stored(state, architecture)
