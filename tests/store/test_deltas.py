"""Deltas on their way into the store and out of it."""

import hashlib
import json
from itertools import count

import numpy as np
import pytest
from safetensors.numpy import save_file

from orchestrator.checkpoints.architecture import EMBEDDING, OUTPUT_HEAD
from orchestrator.checkpoints.canonical import canonical_pieces
from orchestrator.checkpoints.delta import DELTA_FILE, encode_delta
from orchestrator.checkpoints.tensors import PIECE
from orchestrator.client.state_dict import as_tensors
from orchestrator.errors import Conflict, InvalidCheckpoint
from orchestrator.protocol.weights import Version
from orchestrator.store.ingest import MAX_DELTAS, Intake
from orchestrator.store.versions import VersionStore
from tests.deltas import CHECKSUMS, save_slime_delta, stepped
from tests.published import as_published
from tests.tiny import tiny_tensors, write_tiny_model

NORM = "model.norm.weight"


class Run:
    """A store whose served version is whichever it took last."""

    def __init__(self, folder, dtype="bfloat16", **config):
        self.folder, self.tensors, self._numbers = folder, tiny_tensors(0, dtype, **config), count(1)
        self.store = VersionStore(folder / "store")
        self.store.initialise(str(write_tiny_model(folder / "model", 0, dtype, **config)))
        self.served = Version(label="0", created_at=0, **vars(self.store.initial))

    def take(self, source):
        label = f"step-{next(self._numbers)}"
        stored = self.store.ingest(source, label, Intake(served=self.served))
        self.served = Version(label=label, created_at=0, **vars(stored))
        return stored

    def encode(self, new, old=None):
        pair = (as_tensors(tensors, self.store.architecture) for tensors in (new, old or self.tensors))
        return encode_delta(*pair, self.served.checksum, lambda _: None)

    def delta(self, new, old=None):
        folder = self.folder / f"delta-{next(self._numbers)}"
        folder.mkdir()
        (folder / DELTA_FILE).write_bytes(b"".join(self.encode(new, old)))
        return folder

    def check(self, tensors):
        """The served version reads back as these tensors, and has the checksum that they have when sent whole."""
        reader = self.store.reader(self.served)
        file = b"".join(reader.file_bytes())
        save_file(tensors, self.folder / "whole.safetensors")
        whole = self.store.ingest(self.folder / "whole.safetensors", "whole")
        assert self.served.checksum == whole.checksum == hashlib.sha256(file).hexdigest()
        assert all(array.tobytes() == tensors[name].tobytes() for name, array in reader.arrays())

    def refuses(self, source, kind, cause):
        before = self.store.folders()
        with pytest.raises(kind, match=cause) as refusal:
            self.take(source)
        assert self.store.folders() == before
        return refusal.value


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_delta_gives_the_weights_bit_for_bit_in_a_twentieth_of_the_bytes(tmp_path, dtype):
    run = Run(tmp_path, dtype, vocab_size=PIECE // 64 + 100, tie_word_embeddings=True)
    new = stepped(run.tensors, 1)
    new[EMBEDDING].reshape(-1)[[0, PIECE - 1, PIECE, -1]] = -0.0, 1, 2, 3
    stored = run.take(run.delta(new))
    assert stored.files[-1].size == (run.store.path(stored.folder) / DELTA_FILE).stat().st_size < stored.size / 20
    run.check(new)


def test_a_chain_of_deltas_ends_in_a_whole_version(run):
    lengths = []
    for seed in range(MAX_DELTAS + 2):
        new = stepped(run.tensors, seed)
        lengths.append(len(run.take(run.delta(new)).files))
        run.tensors = new
        run.check(new)
    assert lengths == [*range(2, MAX_DELTAS + 2), 1, 2]


def test_no_delta_is_made_of_a_dense_step_or_another_type(run):
    assert run.encode(tiny_tensors(1, "bfloat16")) is None
    assert run.encode(run.tensors | {NORM: run.tensors[NORM].astype(np.float32)}) is None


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
    for delta in (run.delta(new), save_slime_delta(run.tensors, new, tmp_path, 1)):
        run.refuses(delta, InvalidCheckpoint, f"{NORM} contains NaN")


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
    assert refused > 50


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
    assert stored.checksum == hashlib.sha256(whole).hexdigest()


@pytest.mark.parametrize("name", ["model.layers.1.mlp.experts.6.up_proj.weight", "model.layers.1.mlp.gate.weight"])
def test_slimes_delta_against_another_expert_or_router_is_refused_by_its_name(tmp_path, name):
    run = Run(tmp_path, model_type="qwen3_moe")
    old = as_published(run.tensors, "qwen3_moe")
    old[name] = -old[name]
    delta = save_slime_delta(old, stepped(old, 1, 0.1), tmp_path, 1)
    run.refuses(delta, InvalidCheckpoint, f"{name} has the wrong checksum")
