"""A trainer that takes its softmax over a sample's masks gets the sample's log-probabilities."""

import numpy as np

from orchestrator import pad
from orchestrator.ledger.results import is_packed
from tests.checks import await_progress, oracle, start
from tests.tiny import VOCAB_SIZE


def test_masks_explain_the_log_probabilities_of_a_mixed_batch(fleet, models):
    cuts = [{"top_p": 0.9}, {"top_k": 5, "logprobs": 3}, {"min_p": 0.01}, {}]
    with fleet.client.paused():
        plain = start(fleet.client, max_tokens=9, top_k=5)
        handles = [start(fleet.client, n=2, max_tokens=8, return_sampling_mask=True, **cut) for cut in cuts]
    results = [handle.result(60) for handle in (plain, *handles)]
    assert "sampling_mask" not in results[0]["samples"][0]
    batch = pad(results)
    counts = batch.sampling_mask_counts
    assert not counts[0].any() and np.array_equal(counts[1:] > 0, batch.loss_mask[1:])
    assert set(counts[3:5].flat) == {0, 5} and set(counts[7:].flat) == {0, VOCAB_SIZE}
    masks = np.split(batch.sampling_mask, counts[counts > 0].cumsum()[:-1])
    tables = [oracle(models[0]).logprobs(ids) for ids in batch.token_ids.tolist()]
    for (row, column), mask in zip(np.argwhere(counts), masks, strict=True):
        token, scores = batch.token_ids[row, column], tables[row][column - 1]
        assert token in mask and (np.diff(mask) > 0).all()
        assert abs(scores[token] - np.logaddexp.reduce(scores[mask]) - batch.logprobs[row, column]) < 1e-3


def test_masks_survive_a_move_and_count_towards_a_packed_result(fleet):
    client, asked = fleet.client, {"n": 2, "max_tokens": 150, "seed": 3, "top_p": 0.99, "return_sampling_mask": True}
    fleet.steer("slow")
    moved = start(client, stream=True, **asked)
    await_progress(client, moved)
    client.fleet.evict(client.status()["workers"][0]["id"], crashed=False)
    fleet.steer("slow", on=False)
    assert moved.result(60)["samples"] == start(client, **asked).result(60)["samples"]
    assert is_packed(client.tickets.record(moved.id))
