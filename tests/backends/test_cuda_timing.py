"""How a worker chooses its tilings and caches them. The trials run under Triton's interpreter, with made-up times."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
from triton.runtime.errors import OutOfResources, PTXASError

from orchestrator.errors import StartupError
from tests.engine.driving import generate, rollout, start
from tests.tiny import write_tiny_model
from workers.backends.cuda import interpreter, timing, workspace
from workers.backends.cuda.interpreter import Interpreter
from workers.backends.cuda.tuning import INTERPRETER_TUNING, Tiling, Tuning

REFERENCE, ALIKE, UNLIKE = (Tiling(64, *sizes) for sizes in ((256, 64), (128, 64), (256, 16)))
"""The interpreter rounds once in each turn of a matmul's loop, so another depth gives other bits."""
LIMITS = {"kernels": "cuda", "max_num_seqs": 2, "max_num_batched_tokens": 24, "max_model_len": 40}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 32}
    return write_tiny_model(tmp_path_factory.mktemp("model"), **sizes)


@pytest.fixture
def candidates(monkeypatch, tmp_path):
    """Gives the interpreter's kernels these candidates. The later one is, the faster it seems."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(timing, "seconds", lambda _, graphs: [1 / (1 + index) for index in range(len(graphs))])

    def give(**tilings):
        tuning = replace(INTERPRETER_TUNING, candidates=INTERPRETER_TUNING.candidates | tilings)
        monkeypatch.setattr(interpreter, "INTERPRETER_TUNING", tuning)

    return give


@pytest.fixture
def sweeps(candidates, monkeypatch):
    """A list that grows with each sweep. These sweeps run nothing, and find the second candidate best."""
    candidates(matmul=(REFERENCE, ALIKE, UNLIKE))
    made = []

    def sweep(device, layout, tuning, allocate):
        made.append(layout)
        results = [timing.Result(REFERENCE, 3, True), timing.Result(ALIKE, 2, True), timing.Result(UNLIKE, 1, False)]
        choices = (choice for step in timing.every_step(layout, tuning).values() for choice in step.choices)
        problems = {choice.problem for choice in choices if choice.tilings[1:]}
        return [(one, partial(timing.Trial, one, results)) for one in problems]

    monkeypatch.setattr(timing, "sweep", sweep)
    return made


def chosen(folder, **settings):
    return set(start(folder, **LIMITS | settings).backend.tuning.chosen.values())


def test_the_fastest_candidate_that_has_the_references_bits_is_used(folder, candidates, monkeypatch, caplog):
    one, capture, launched = rollout(range(3, 20), max_tokens=2), Interpreter.capture, set()
    plain = start(folder, **LIMITS)
    expected = generate(plain, one), plain.backend.device.free_memory()

    def noted_capture(device, launches):
        launched.update(launch.constants["TILE_OUTPUTS"] for launch in launches if "ACTION" in launch.constants)
        return capture(device, launches)

    monkeypatch.setattr(Interpreter, "capture", noted_capture)
    candidates(matmul=(REFERENCE, ALIKE, UNLIKE))
    engine = start(folder, **LIMITS)
    launched.clear()
    assert (generate(engine, one), engine.backend.device.free_memory()) == expected
    assert (set(engine.backend.tuning.chosen.values()), launched) == ({ALIKE}, {ALIKE.columns})
    assert "did not give the reference's bits, of matmul" in caplog.text


@pytest.mark.parametrize(
    "failure",
    [
        partial(OutOfResources, 2, 1, "shared memory"),
        partial(PTXASError, "it crashed"),
        partial(RuntimeError, "a pass"),
    ],
)
def test_a_candidate_that_cannot_be_built_is_left_out_and_keeps_no_memory(folder, candidates, monkeypatch, failure):
    plain, capture = start(folder, **LIMITS).backend, Interpreter.capture

    def load(_, launches):
        if any(launch.constants.get("TILE_OUTPUTS") == ALIKE.columns for launch in launches):
            error = failure()  # As in Triton, this makes a cycle, which holds the frames of all callers.
            raise error

    monkeypatch.setattr(Interpreter, "load", load)
    monkeypatch.setattr(Interpreter, "capture", lambda *given: load(*given) or capture(*given))
    candidates(matmul=(REFERENCE, ALIKE))
    gc.disable()
    try:
        backend = start(folder, **LIMITS).backend
        assert set(backend.tuning.chosen.values()) == {REFERENCE}
        assert backend.device.free_memory() == plain.device.free_memory()
    finally:
        gc.enable()


def test_a_candidate_that_faults_stops_one_start_and_is_not_run_again(folder, candidates, monkeypatch, caplog):
    def interpret(launch):
        if launch.constants.get("TILE_OUTPUTS") == ALIKE.columns:
            raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

    monkeypatch.setattr(interpreter, "_interpret", interpret)
    candidates(matmul=(REFERENCE, ALIKE))
    with pytest.raises(StartupError, match=r"matmul with Tiling\(rows=64, columns=128.*ILLEGAL_ADDRESS"):
        chosen(folder)
    assert chosen(folder) == set()
    assert "using slower default tilings" in caplog.text


def test_every_kernels_trial_does_work_and_finds_its_gpu_tiles_alike(tmp_path, candidates, monkeypatch):
    """Only the depth of a sum is kept, which is what the interpreter rounds by."""
    monkeypatch.setattr(workspace, "_SPARE_PARTIALS", 8)  # Each trial fills and hashes whole arrays.
    monkeypatch.setattr(workspace, "SCORED_ROWS", 2)
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 32, "num_hidden_layers": 1}
    families = {
        "deepseek_v3": {"kv_lora_rank": 260},
        "qwen3_5": {"layer_types": ["linear_attention"]},
        "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 1},
    }
    gpu, runs = Tuning.for_gpu(90, 1).candidates, {}
    pairs = {
        name: (first._replace(programs=1), last._replace(depth=first.depth, programs=2))
        for name, (first, *_, last) in gpu.items()
    }
    for kind, options in families.items():
        folder = write_tiny_model(tmp_path / kind, model_type=kind, **sizes | options)
        backend = start(folder, **LIMITS | {"max_num_batched_tokens": 70, "max_model_len": 80}).backend
        trials = timing.sweep(backend.device, backend.layout, replace(backend.tuning, candidates=pairs))
        runs |= {problem.kernel: run for problem, run in trials}
    assert {name: run().best for name, run in runs.items()} == dict.fromkeys(gpu, 1)


def test_a_trial_in_which_nothing_is_computed_keeps_the_reference(folder, candidates, monkeypatch):
    monkeypatch.setattr(interpreter, "_interpret", lambda _: None)
    monkeypatch.setattr(timing.Bench, "digest", lambda *_: b"unchanged")
    candidates(matmul=(REFERENCE, ALIKE))
    assert chosen(folder) == {REFERENCE}


def test_a_choice_is_reused_until_something_that_it_depends_on_changes(folder, sweeps, monkeypatch, tmp_path):
    assert (chosen(folder), chosen(folder, num_kv_blocks=50), len(sweeps)) == ({ALIKE}, {ALIKE}, 1)
    (tmp_path / "kernel.py").write_text("pass")
    changes = [
        lambda: chosen(folder, dtype="bfloat16"),
        lambda: chosen(folder, max_num_batched_tokens=70),
        lambda: chosen(folder, block_size=5),
        lambda: chosen(write_tiny_model(tmp_path / "other")),
        lambda: monkeypatch.setattr(workspace, "SCORED_ROWS", 128) or chosen(folder),
        lambda: monkeypatch.setattr(Interpreter, "kind", "another driver") or chosen(folder),
        lambda: monkeypatch.setattr(timing, "triton_key", lambda: "another Triton") or chosen(folder),
        lambda: monkeypatch.setenv("DISABLE_PTXAS_OPT", "1") or chosen(folder),
        lambda: monkeypatch.setattr(timing, "_SOURCES", tmp_path) or chosen(folder),
        lambda: (tmp_path / "kernel.py").write_text("...") and chosen(folder),
    ]
    for count, change in enumerate(changes, 2):
        assert (change(), len(sweeps)) == ({ALIKE}, count)


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[:-1], lambda data: data[:-1] + b"\2"])
def test_a_damaged_cache_is_written_anew(folder, sweeps, tmp_path, damage):
    chosen(folder)
    (path,) = tmp_path.glob("cache/*/*")
    path.write_bytes(damage(path.read_bytes()))
    assert (chosen(folder), chosen(folder), len(sweeps)) == ({ALIKE}, {ALIKE}, 2)


def test_a_cache_that_cannot_be_written_costs_only_time(folder, sweeps, tmp_path, caplog):
    (tmp_path / "cache").write_text("This file is where the folder should be.")
    assert (chosen(folder), chosen(folder), len(sweeps)) == ({ALIKE}, {ALIKE}, 2)
    assert "timing cannot be cached" in caplog.text


@pytest.mark.parametrize("one_device", [True, False])
def test_workers_that_start_together_leave_one_whole_file(folder, sweeps, tmp_path, one_device):
    backend = start(folder, **LIMITS).backend
    (path,) = tmp_path.glob("cache/*/*")
    whole = path.read_bytes()
    path.unlink()

    def tune(_):
        return backend._tune() if one_device else timing.tune(backend.device, backend.layout, None)

    with ThreadPoolExecutor(8) as workers:
        assert list(workers.map(tune, range(8))) == [backend.tuning] * 8
    assert [path.read_bytes() for path in tmp_path.glob("cache/*/*")] == [whole]
    assert len(sweeps) == 2 or not one_device


def test_without_memory_for_the_trials_the_references_serve_and_nothing_is_cached(folder, candidates, tmp_path, caplog):
    backend = start(folder, **LIMITS).backend
    backend.device.tuning = replace(
        backend.tuning, candidates=backend.tuning.candidates | {"matmul": (REFERENCE, ALIKE)}
    )
    filler = backend.device.allocate(backend.device.free_memory())
    tuning = timing.tune(backend.device, backend.layout, backend.device.allocate)
    assert (tuning.chosen, list(tmp_path.glob("cache/*/*"))) == ({}, [])
    assert "too little memory on the GPU to time" in caplog.text
    del filler
