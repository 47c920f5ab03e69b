"""Each back end's kernels for experts, states, latents and windows, on batches that are made by hand."""

import numpy as np
import pytest

from tests.engine.driving import start
from tests.tiny import FAMILY_OPTIONS, tiny_tensors, write_tiny_model
from workers.model.adapters import group_by_target
from workers.model.batch import NO_STATE, AdaptedRows, Batch
from workers.model.draws import Draws, greedy_draws
from workers.model.numpy_step import NumpyStaging, NumpyStep
from workers.model.weights import build_weights
from workers.scheduling.pools import Pools

RAGGED = {
    "hidden_size": 70,
    "intermediate_size": 37,
    "moe_intermediate_size": 21,
    "linear_key_head_dim": 19,
    "linear_value_head_dim": 67,
    "linear_conv_kernel_dim": 3,
    "qk_nope_head_dim": 7,
    "v_head_dim": 9,
}
"""No size is a multiple of a vector's."""
TOKENS = np.random.default_rng(0).integers(0, 300, (3, 130))


def write_model(folder, family):
    latent = "kv_lora_rank" in FAMILY_OPTIONS[family]
    sizes = RAGGED | {"model_type": family} | ({"kv_lora_rank": 26} if latent else {"head_dim": 24})
    return write_tiny_model(folder, dtype="bfloat16", **sizes), tiny_tensors(dtype="bfloat16", **sizes)


def random_updates(model):
    generator, tensors = np.random.default_rng(1), {}
    for matmul in model.lora_targets:
        for name, (*experts, outputs, inputs) in matmul.adaptable.items():
            tensors[f"{name}.lora_A.weight"] = (
                generator.standard_normal((*experts, 3, inputs), np.float32) / inputs**0.5
            )
            tensors[f"{name}.lora_B.weight"] = generator.standard_normal((*experts, outputs, 3), np.float32)
            tensors[f"{name}.scale"] = np.float32([0.1])
    return group_by_target(tensors, model)


def score(engine, updates, chunks):
    """Return the log-probability and the experts of every token. Only the first sequence has the adapter.

    Each entry of `chunks` says how many tokens of each sequence a step takes.
    """
    backend, window = engine.backend, engine.architecture.window or 10**6
    size, weights, adapter = backend.block_size, engine.lanes[""].weights, backend.stage_adapter(updates)
    each = -(-TOKENS.shape[1] // size)
    backend.release_kv()
    backend.allocate_kv(Pools(1 + 3 * each, 1 + 3 * each, 6))
    done, states, found = [0] * 3, [NO_STATE] * 3, [[] for _ in TOKENS]
    for number, chunk in enumerate(chunks):
        owners = np.flatnonzero(chunk)
        counts, starts = np.take(chunk, owners), np.take(done, owners)
        rows, bounds = owners.repeat(counts), np.append(0, counts.cumsum())
        positions = np.arange(len(rows)) + (starts - bounds[:-1]).repeat(counts)
        tables = 1 + each * owners[:, None] + np.arange(each)
        sources, targets = np.take(states, owners), np.full(len(rows), NO_STATE)
        for owner, end, count in zip(owners, bounds[1:], counts, strict=True):
            states[owner] = targets[end - 1] = 2 * owner + number // 2 % 2  # Every other step is in place.
            done[owner] += count
        table = greedy_draws(len(rows))
        table["source"], table["forced_token"] = np.arange(len(rows)), TOKENS[rows, positions - 1]
        batch = Batch(
            TOKENS[rows, positions],
            positions,
            tables.astype(np.int32).ravel(),
            (each * np.arange(len(owners))).repeat(counts),
            bounds,
            (),
            (Draws(np.arange(len(rows)), table),),
            (AdaptedRows(0, 0, chunk[0]),) if chunk[0] else (),
            window_tables=(tables * (np.arange(each) >= (starts[:, None] + 1 - window) // size))
            .astype(np.int32)
            .ravel(),
            state_sources=sources,
            state_targets=targets,
            returns_routing=True,
        )
        (drawn,), routing = backend.run(batch, weights, [adapter] if chunk[0] else [])()
        for row, owner in enumerate(rows):
            found[owner].append((drawn.logprobs[row], None if routing is None else routing[row].tolist()))
    return found


WHOLE = [(130, 130, 130)]
MIXED = [(1, 0, 17), (1, 1, 1), (40, 1, 0), (1, 97, 1), (1, 1, 1), (0, 1, 9), (86, 29, 101)]


@pytest.mark.parametrize("kernels", ["cpu", "portable"])
@pytest.mark.parametrize("family", FAMILY_OPTIONS)
def test_a_back_end_computes_what_numpy_does(tmp_path, family, kernels):
    folder, tensors = write_model(tmp_path, family)
    engine = start(folder, kernels=kernels, block_size=4)
    model = engine.architecture
    updates, weights = random_updates(model), build_weights(tensors.items(), model, NumpyStaging())
    for index, (tokens, found) in enumerate(zip(TOKENS, score(engine, updates, MIXED), strict=True)):
        oracle = NumpyStep(model, tokens.tolist(), {} if index else updates, "float32")
        logprobs, routing = zip(*found, strict=True)
        assert logprobs == pytest.approx(oracle.logprobs(weights)[np.arange(130), np.roll(tokens, 1)], abs=3e-4)
        for layer in range(len(model.layers) if model.router else 0):
            assert (np.array(routing)[:, layer] == oracle.routed_experts.get(layer, -1)).all()


@pytest.mark.parametrize("compute", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", FAMILY_OPTIONS)
def test_the_cpu_back_end_gives_the_same_bits_however_it_computes(tmp_path, family, compute):
    folder, _ = write_model(tmp_path, family)
    ways = [(1, 16, WHOLE), (3, 6, MIXED), (2, 64, [(1, 1, 1)] * 130)]
    engines = [start(folder, compute=compute, threads=threads, block_size=size) for threads, size, _ in ways]
    updates = random_updates(engines[0].architecture)
    first, *others = (score(engine, updates, way[2]) for engine, way in zip(engines, ways, strict=True))
    assert others == [first, first]
    if compute == "bfloat16":  # Rounding may choose another expert, so single tokens can be far off.
        exact = score(start(folder), updates, WHOLE)
        gaps = [
            abs(ours[0] - theirs[0])
            for pair in zip(first, exact, strict=True)
            for ours, theirs in zip(*pair, strict=True)
        ]
        assert 0 < np.median(gaps) < 0.05
