"""Deltas on their way into the store and out of it."""

import io
import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from orchestrator.checkpoints.architecture import EMBEDDING, OUTPUT_HEAD
from orchestrator.checkpoints.canonical import canonical_pieces, checksum_of
from orchestrator.checkpoints.comparison import write_delta
from orchestrator.checkpoints.delta import DELTA_FILE
from orchestrator.checkpoints.tensors import PIECE
from orchestrator.client.state_dict import as_tensors
from orchestrator.errors import Conflict, InvalidCheckpoint
from orchestrator.protocol.progress import Meter
from orchestrator.store.ingest import MAX_DELTAS
from tests.deltas import CHECKSUMS, save_slime_delta, stepped
from tests.published import as_published
from tests.store.runs import Run
from tests.tiny import tiny_tensors

NORM = "model.norm.weight"


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


@pytest.mark.parametrize("way", [Run.delta, Run.whole])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_delta_gives_the_weights_bit_for_bit_in_a_twentieth_of_the_bytes(tmp_path, dtype, way):
    run = Run(tmp_path, dtype, vocab_size=PIECE // 64 + 100, tie_word_embeddings=True)
    new = stepped(run.tensors, 1)
    new[EMBEDDING].reshape(-1)[[0, PIECE - 1, PIECE, -1]] = -0.0, 1, 2, 3
    stored = run.take(way(run, new))
    assert stored.files[-1].size == (run.store.path(stored.folder) / DELTA_FILE).stat().st_size < stored.size / 20
    run.check(new)


def test_gaps_of_any_length_and_pieces_without_changes_are_kept(tmp_path):
    run = Run(tmp_path, vocab_size=3 * PIECE // 64, tie_word_embeddings=True)
    embedding = run.tensors[EMBEDDING].copy()
    embedding.reshape(-1)[np.cumsum([255, 1, 255, 256, 257, 512, 70_000, 2 * PIECE])] = 7
    assert run.step(run.tensors | {EMBEDDING: embedding}).files[-1].size < 5000
    run.check(run.tensors)


def test_fifty_steps_take_under_a_twelfth_of_whole_copies(tmp_path):
    run = Run(tmp_path, vocab_size=8000)
    stored = [run.step(stepped(run.tensors, seed)) for seed in range(50)]
    assert sum(one.files[-1].size for one in stored) < 0.06 * 50 * run.served.size
    run.check(run.tensors)


@pytest.mark.parametrize("way", [Run.delta, Run.whole])
@pytest.mark.parametrize(("share", "most"), [(0.001, MAX_DELTAS), (0.1, 12)])
def test_a_chain_ends_in_a_whole_version_once_it_is_long_or_large(run, way, share, most):
    lengths = [1]
    while 1 not in lengths[1:] and len(lengths) <= most + 1:
        new = stepped(run.tensors, len(lengths), share)
        lengths.append(len(run.take(way(run, new)).files))
        run.tensors = new
    assert lengths == [*range(1, len(lengths)), 1] and len(lengths) > most - 3
    run.check(new)


def test_a_dense_step_or_another_type_is_stored_whole(run):
    assert not run.step(tiny_tensors(1, "bfloat16")).chain
    assert not run.step(stepped(run.tensors, 1, 0.3)).chain
    assert not run.step(run.tensors | {NORM: run.tensors[NORM].astype(np.float32)}).chain


def test_a_delta_is_stored_whole_if_the_update_asks_for_that(run, tmp_path):
    first, second = stepped(run.tensors, 1), stepped(run.tensors, 2)
    assert not run.take(run.delta(first), delta=False).chain
    assert not run.take(save_slime_delta(first, second, tmp_path, 1, base=run.served.label), delta=False).chain
    run.check(second)


@pytest.mark.parametrize("length", [100, None])
def test_a_checkpoint_that_is_cut_or_saved_again_while_it_is_compared_is_refused(run, length):
    class Saving(Meter):
        def advance(self, count):
            os.truncate(source, length) if length else os.utime(source, ns=(0, 0))

    source = run.whole(stepped(run.tensors, 1))
    with pytest.raises(InvalidCheckpoint, match="changed while it was being read"):
        run.take(source, meter=Saving())
    assert run.store.folders() == ["initial"]


def test_a_step_that_changes_everything_is_noticed_before_any_comparison(run):
    new, base = (as_tensors(tiny_tensors(seed), run.store.architecture) for seed in range(2))
    assert write_delta(file := io.BytesIO(), new, base, "", pytest.fail) is None and file.tell() == 0


@pytest.mark.parametrize("checksum", CHECKSUMS)
@pytest.mark.parametrize("encoding", ["xor", "overwrite"])
def test_slimes_deltas_follow_one_another(tmp_path, encoding, checksum):
    run = Run(tmp_path, vocab_size=PIECE // 64 + 100, tie_word_embeddings=True)
    for number, share in enumerate((0.02, 0, 0.9), 1):
        new = stepped(run.tensors, number, share)
        stored = run.take(save_slime_delta(run.tensors, new, tmp_path, number, encoding=encoding, checksum=checksum))
        assert stored.files[-1].size < stored.size / 20 if share < 0.9 else not stored.chain
        run.tensors = new
        run.check(new)


def test_slime_may_send_a_tied_head_too(tmp_path):
    run = Run(tmp_path, tie_word_embeddings=True)
    new = stepped(run.tensors, 1)
    old, tied = (tensors | {OUTPUT_HEAD: tensors[EMBEDDING]} for tensors in (run.tensors, new))
    untied = new | {OUTPUT_HEAD: stepped(new, 2)[EMBEDDING]}
    run.refuses(save_slime_delta(old, untied, tmp_path / "bad", 1), InvalidCheckpoint, "tie_word_embeddings")
    run.take(save_slime_delta(old, tied, tmp_path, 1))
    run.check(new)


def test_a_delta_against_the_wrong_base_is_refused(run, tmp_path):
    other = stepped(run.tensors, 1)
    new = stepped(other, 2)
    late = run.delta(other)
    refusals = [
        run.refuses(save_slime_delta(run.tensors, other, tmp_path, 5), Conflict, "'000004'.*serves version '0'"),
        run.refuses(save_slime_delta(other, new, tmp_path, 1), InvalidCheckpoint, "wrong checksum"),
        run.refuses(run.delta(other | {NORM: -other[NORM]}, other), InvalidCheckpoint, "wrong checksum"),
    ]
    run.take(run.delta(stepped(run.tensors, 3)))
    refusals.append(run.refuses(late, Conflict, "send the whole"))
    assert {refusal.field for refusal in refusals} == {"base_version"}


def test_a_damaged_base_gets_no_delta(run, tmp_path):
    file = run.store.path("initial") / "model.safetensors"
    save_file(run.tensors | {NORM: -run.tensors[NORM]}, file)
    new = stepped(run.tensors, 1)
    for delta in (run.delta(new), save_slime_delta(run.tensors, new, tmp_path, 1)):
        assert run.refuses(delta, InvalidCheckpoint, "checksum").field == "base_version"


def test_a_delta_may_not_bring_a_nan(run, tmp_path):
    new = stepped(run.tensors, 1)
    new[NORM][3] = np.nan
    own = run.delta(new | {NORM: np.nan_to_num(new[NORM].astype(np.float32), nan=7).astype(new[NORM].dtype)})
    data, (seven, nan) = (own / DELTA_FILE).read_bytes(), np.array([[7], [np.nan]], new[NORM].dtype)
    (own / DELTA_FILE).write_bytes(data.replace(seven.tobytes() + b"\x04", nan.tobytes() + b"\x04"))
    for source in (own, run.whole(new), save_slime_delta(run.tensors, new, tmp_path, 1)):
        run.refuses(source, InvalidCheckpoint, f"{NORM} contains NaN")


@pytest.mark.parametrize(
    ("encoding", "edit", "cause"),
    [
        ("xor", lambda data: data[:-1], "too little data"),
        ("xor", lambda data: data + bytes(10**6), "too much data"),
        ("overwrite", lambda data: data[:-1], "too little data"),
        ("overwrite", lambda data: b"\xff" * 4 + data[4:], "more changes than bytes"),
        ("overwrite", lambda data: data[:4] + b"\xff" * 4 + data[8:], "outside the tensor"),
    ],
)
def test_a_malformed_slime_tensor_is_named(run, tmp_path, encoding, edit, cause):
    delta = save_slime_delta(run.tensors, stepped(run.tensors, 1), tmp_path, 1, encoding=encoding, edit=edit)
    run.refuses(delta, InvalidCheckpoint, f"tensor {EMBEDDING} .*{cause}")


@pytest.mark.parametrize("field", ["delta_encoding", "compression_format", "checksum_format"])
def test_an_unknown_slime_format_is_named(run, tmp_path, field):
    path = save_slime_delta(run.tensors, stepped(run.tensors, 1), tmp_path, 1) / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["metadata"][field] = "other"
    path.write_text(json.dumps(index))
    run.refuses(path.parent, InvalidCheckpoint, field)


def test_damage_anywhere_in_a_delta_is_refused_or_harmless(run):
    new = stepped(run.tensors, 1)
    path, served, refused = run.delta(new) / DELTA_FILE, run.served, 0
    sound = path.read_bytes()
    for place in np.random.default_rng(0).integers(len(sound), size=60):
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 4]) + sound[place + 1 :])
        try:
            run.take(path.parent)
        except (InvalidCheckpoint, Conflict):
            refused += 1
        else:
            run.check(new)
            run.served = served
    assert refused > 40


@pytest.mark.parametrize("encoding", ["xor", "overwrite"])
@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen3_5_moe", "bfloat16"), ("granitemoe", "float32"), ("glm4_moe", "float16")]
)
def test_slimes_delta_has_the_trainers_names_and_types(tmp_path, family, dtype, published, encoding):
    run = Run(tmp_path, dtype, model_type=family)
    new = {name: -one if one.ndim == 1 else one for name, one in stepped(run.tensors, 1).items()}
    for name in filter(lambda name: ".experts." in name, new):
        new[name][1:3] = run.tensors[name][1:3]
    old, given = (as_published(one, family) if published else one for one in (run.tensors, new))
    given = given | {name: -given[name] for name in given if name.startswith(("mtp", "model.layers.3"))}
    stored = run.take(save_slime_delta(old, given, tmp_path, 1, encoding=encoding))
    assert len(stored.files) == 2
    whole = b"".join(canonical_pieces("", as_tensors(new, run.store.architecture)))
    assert b"".join(run.store.reader(run.served).file_bytes()) == whole
    assert stored.checksum == checksum_of(as_tensors(new, run.store.architecture))


@pytest.mark.parametrize("name", ["model.layers.1.mlp.experts.6.up_proj.weight", "model.layers.1.mlp.gate.weight"])
def test_slimes_delta_against_another_expert_or_router_is_refused_by_its_name(tmp_path, name):
    run = Run(tmp_path, model_type="qwen3_moe")
    old = as_published(run.tensors, "qwen3_moe")
    old[name] = -old[name]
    delta = save_slime_delta(old, stepped(old, 1, 0.1), tmp_path, 1)
    run.refuses(delta, InvalidCheckpoint, f"{name} has the wrong checksum")
