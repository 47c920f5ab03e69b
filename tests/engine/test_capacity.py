"""How memory is divided among the pools, for models of real sizes."""

from types import SimpleNamespace

import pytest

from orchestrator.errors import StartupError
from orchestrator.settings import EngineSettings
from workers.backends.setup import DEFAULT_LIMITS
from workers.engine.capacity import plan_capacity
from workers.model.interface import Memory
from workers.scheduling.pools import Pools

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MODELS = {
    "hybrid": (Pools(384 * KIB, 0, 19 * MIB), None),
    "both attentions": (Pools(768 * KIB, 768 * KIB), 128),
    "long window": (Pools(512 * KIB, 1280 * KIB), 32768),
    "window alone": (Pools(0, 4 * MIB), 4096),
    "states alone": (Pools(0, 0, 19 * MIB), None),
}
POSITIONS = 1 << 17


def planned(name, free=22 * GIB, **settings):
    units, window = MODELS[name]
    memory = Memory(free, 3 * GIB, "the weights", units, (free - 3 * GIB) // 4, 3 * GIB)
    backend = SimpleNamespace(block_size=16, limits=DEFAULT_LIMITS)
    model = SimpleNamespace(max_positions=POSITIONS, window=window)
    return plan_capacity(EngineSettings(**settings), model, backend, memory)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("share", [1, 0.3])
def test_the_pools_fill_their_share_of_the_memory(name, share):
    pools, longest = planned(name, memory_share=share)
    taken = sum(count * unit for count, unit in zip(pools, MODELS[name][0], strict=True))
    assert 0.97 < taken / (19 * GIB / 4 * share) <= 1
    assert 10_000 < longest <= pools.blocks * 16


def test_a_small_hybrid_has_a_state_and_a_snapshot_for_each_sequence():
    pools, longest = planned("hybrid")
    assert pools.states > 2 * DEFAULT_LIMITS.max_num_seqs and longest > 1000 * DEFAULT_LIMITS.max_num_seqs


def test_a_long_sequence_that_is_asked_for_comes_before_the_other_pools():
    pools, longest = planned("hybrid", free=7 * GIB, max_model_len=POSITIONS)
    assert (pools, longest) == ((POSITIONS // 16, 0, 32), POSITIONS)
    assert planned("both attentions", free=10 * GIB, max_model_len=POSITIONS)[0] == (POSITIONS // 16, 9, 0)


@pytest.mark.parametrize(("blocks", "longest"), [(257, POSITIONS), (256, 4096)])
def test_a_pool_that_holds_the_window_serves_any_length(blocks, longest):
    pools, found = planned("window alone", num_kv_blocks=blocks)
    assert (pools.window_blocks, found) == (blocks, longest)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("hybrid", {"free": 3 * GIB + 30 * MIB}, "too little memory.* 2 recurrent states take 38 MiB"),
        ("both attentions", {"num_kv_blocks": 10**6}, "too little memory.* KV blocks for the window take"),
        ("window alone", {"num_kv_blocks": 256, "max_model_len": 5000}, "256 blocks .* too small for --max-model-len"),
    ],
)
def test_pools_that_cannot_serve_are_refused(name, settings, message):
    with pytest.raises(StartupError, match=message):
        planned(name, **settings)
