"""Routed experts as bytes, in a log and in a continued result."""

import json

import numpy as np
import pytest

from orchestrator import pad
from orchestrator.errors import InvalidRequest
from orchestrator.protocol import json_pieces
from orchestrator.protocol.columns import BASIC, EXPERTS
from orchestrator.protocol.continuation import AbortedResult
from orchestrator.protocol.episode_settings import EpisodeSettings
from orchestrator.protocol.episodes import Drawn, Episode, Opening, pack, pack_in_pieces
from orchestrator.protocol.experts import PackedExperts, pack_rows, unpack_rows
from orchestrator.protocol.log_format import MAX_ENTRY_BYTES
from orchestrator.protocol.log_reader import LogReader
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.tokens import Tokens


def random_rows(count, layers, top_k, num_experts, seed=0):
    """The first layer is dense."""
    firsts = np.random.default_rng(seed).integers(num_experts, size=(count, layers, 1))
    rows = (firsts + np.arange(top_k)) % num_experts
    rows[:, 0] = -1
    return rows


@pytest.mark.parametrize(("top_k", "num_experts", "width"), [(1, 255, 1), (1, 256, 2), (2, 256, 1), (8, 257, 2)])
def test_an_expert_takes_one_byte_wherever_that_is_enough(top_k, num_experts, width):
    rows = random_rows(2000, 3, top_k, num_experts)
    packed = pack_rows(rows, num_experts)
    assert rows.max() == num_experts - 1 and packed.nbytes == rows.size * width
    assert np.array_equal(unpack_rows(packed), rows)


def aborted(rows, length):
    span = {"version": "0", "start": 0, "end": length}
    columns = {"token_ids": [7] * length, "logprobs": [-1.0] * length, "routed_experts": rows}
    return columns | {"weight_versions": [span] * bool(length), "finish_reason": "abort"}


def entries_of(samples, prompt_length, shape, start=0):
    asked = {"return_routed_experts": True, "routed_experts_start": start, "n": len(samples)}
    rollout = Rollout.parse(asked | {"prompt_token_ids": [3] * prompt_length})
    return AbortedResult.check({"samples": samples, "continuation": {}}).entries(rollout, 100, 0, shape)


def listed(log):
    samples = [segment.tokens.to_json(EXPERTS.name) for segment in log.take().values()]
    return json.loads(b"".join(json_pieces.encode(samples)))


@pytest.mark.parametrize("shape", [(48, 8, 128), (24, 8, 512)])
def test_a_long_prompt_is_stored_in_small_entries_and_once_for_the_samples_that_share_it(shape):
    shared, other = (random_rows(1503, *shape, seed).tolist() for seed in range(2))
    rows = [shared, shared[:1500], shared[:1501], other]
    entries = entries_of([aborted(one, len(one) - 1499) for one in rows], 1500, shape)
    assert max(map(len, entries)) < MAX_ENTRY_BYTES + 200 and sum(map(len, entries)) < 2.2 * 1500 * 384
    log, counting = LogReader(4), LogReader(4, BASIC)
    for entry in [*entries[-3:-1], *entries]:  # A worker died before it had saved all of a prompt's rows.
        log.feed([entry])
    counting.feed(entries)
    assert listed(log) == rows
    assert counting.counts[EXPERTS.name] == pytest.approx(sum(np.size(one) for one in rows), rel=0.01)


@pytest.mark.parametrize("length", [1, 3])
def test_a_start_at_the_end_of_the_prompt_leaves_only_the_output(length):
    rows = random_rows(length - 1, 2, 2, 8).tolist()
    (log := LogReader(2)).feed(entries_of([aborted(rows, length), aborted([], 0)], 4, (2, 2, 8), start=4))
    assert listed(log) == [rows]


@pytest.mark.parametrize("rows", [None, "x", [[[0, 8]]], [[[0, -2]]], [[[0.5, 1]]], [[[0]]], [[[0, 1]], [[0]]], []])
def test_rows_that_were_changed_are_refused(rows):
    with pytest.raises(InvalidRequest, match="routed_experts: "):
        entries_of([aborted(rows, 1)], 1, (1, 2, 8))


def test_pad_refuses_the_rows_of_two_models():
    samples = [aborted(random_rows(2, layers, 2, 8).tolist(), 1) for layers in (2, 3)]
    with pytest.raises(InvalidRequest, match="does not fit row 1"):
        pad([{"prompt_token_ids": [3, 3], "samples": samples}])


def test_the_limit_admits_a_real_group():
    def check(n):
        asked = {"prompt_token_ids": [3] * 4000, "n": n, "max_tokens": 32_000, "return_routed_experts": True}
        Rollout.parse(asked).check_fits(vocab_size=9, max_model_len=36_000, has_tokenizer=False, experts=(94, 8, 128))

    check(64)
    with pytest.raises(InvalidRequest, match="lower n or max_tokens"):
        check(128)


def entries_of_turn(prompt_length):
    """Return the log of an episode whose one turn drew 10 tokens, and that turn's rows."""
    rows = PackedExperts.of_rows(pack_rows(random_rows(prompt_length + 9, 48, 8, 128), 128), 10)
    tokens = Tokens(Tokens.unscored([5] * 10).columns | {EXPERTS.name: rows})
    drawn = Drawn([{"version": "earlier", "start": 0, "end": 10}], "length", None, 0, tokens)
    opening = Opening(None, "history", 0, "", "", [], np.full(prompt_length, 3))
    return [pack("turn", opening), *pack_in_pieces("turn", drawn, 100_000)], rows


def test_an_api_keeps_only_where_an_episodes_rows_are():
    entries, rows = entries_of_turn(1000)
    whole, lean = (Episode("e", EpisodeSettings(policy_id=""), keeps_experts=keeps) for keeps in (True, False))
    for episode in (whole, lean):
        episode.feed(0, entries)
        assert [one[:2] for one in episode.turns["turn"].expert_ranges] == [(0, 1009)]
    assert np.array_equal(whole.turns["turn"].drawn.tokens.experts.rows(), rows.rows())
    assert lean.size < 20_000 < 1009 * 384 < whole.size
