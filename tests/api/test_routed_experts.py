"""Routed experts through a fleet: the client, `pad`, continuation, episodes and the dialects."""

import json

import numpy as np
import pytest

from orchestrator import pad
from orchestrator.errors import InvalidRequest
from orchestrator.ledger import results
from tests.checks import PROMPT, await_progress, labels, start
from tests.experts import expected_rows
from tests.stack import Stack
from tests.tiny import write_tiny_model

ASKED = {"return_routed_experts": True}


@pytest.fixture(scope="module")
def _mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    folders = [write_tiny_model(folder / str(seed), seed, model_type="ernie4_5_moe") for seed in range(2)]
    with Stack(folder, folders[0]) as stack:
        stack.start(kernels="portable").folders = folders
        stack.http, stack.by_label = stack.start_api(), {}
        yield stack


def serve(stack, number):
    stack.by_label[stack.client.update_weights(stack.folders[number])["version"]] = stack.folders[number]


@pytest.fixture
def mixture(_mixture):
    """A fleet for a model with 3 layers, of which the first is dense, and 3 experts for each token."""
    _mixture.reset()
    serve(_mixture, 0)
    return _mixture


def check(stack, result, start=0):
    for sample in result["samples"]:
        assert sample["routed_experts"] == expected_rows(stack.by_label, result["prompt_token_ids"], sample, start)


def test_pad_puts_each_row_under_its_token(mixture):
    asked = [{}, ASKED | {"n": 2, "top_k": 4, "return_sampling_mask": True}, ASKED | {"routed_experts_start": 3}]
    handles = [start(mixture.client, 4 + index, **one) for index, one in enumerate(asked)]
    plain, group, late = (handle.result(60) for handle in handles)
    check(mixture, group)
    check(mixture, late, 3)
    assert "routed_experts" not in plain["samples"][0] and pad([plain]).routed_experts.shape == (1, 9, 0, 0)
    wanted = np.full((4, 11, 3, 3), -1)
    wanted[1:3, :9] = [sample["routed_experts"] for sample in group["samples"]]
    wanted[3, 3:10] = late["samples"][0]["routed_experts"]
    assert np.array_equal(pad([plain, group, late]).routed_experts, wanted)
    assert json.loads(mixture.redis.get(f"celery-task-meta-{group['id']}"))["result"] == group


def test_what_cannot_be_returned_is_refused_before_it_is_enqueued(mixture, fleet):
    with pytest.raises(InvalidRequest, match="return_routed_experts: the model has no experts"):
        fleet.client.rollout(PROMPT, **ASKED)
    for position in (-1, len(PROMPT) + 1):
        with pytest.raises(InvalidRequest, match="routed_experts_start"):
            mixture.client.rollout(PROMPT, **ASKED, routed_experts_start=position)


def test_rows_survive_a_killed_engine_an_update_and_a_continuation(mixture, monkeypatch):
    client = mixture.client
    mixture.steer("slow")
    handle = start(client, 150, n=2, stream=True, routed_experts_start=2, **ASKED)
    await_progress(client, handle)
    mixture.signal_engine(client.status()["workers"][0])
    serve(mixture, 1)
    await_progress(client, handle)
    handle.cancel()
    mixture.steer("slow", on=False)
    aborted = json.loads(json.dumps(handle.result(60)))
    check(mixture, aborted, 2)
    serve(mixture, 0)
    check(mixture, whole := client.continue_rollout(aborted), 2)
    assert [len(labels(sample)) for sample in whole["samples"]] == [3, 3]
    del aborted["samples"][1]["routed_experts"][0]
    with pytest.raises(InvalidRequest, match="routed_experts: must have the shape"):
        client.continue_rollout(aborted)


def test_a_large_result_makes_no_list_until_it_is_read(mixture, monkeypatch):
    monkeypatch.setattr(results, "PLAIN_LOGPROBS", 100)
    mixture.steer("slow")
    handle = start(mixture.client, 30, list(range(300)), n=8, stream=True, **ASKED)
    await_progress(mixture.client, handle)
    handle.cancel()
    mixture.steer("slow", on=False)
    batch = pad([aborted := handle.result(60)])
    whole = mixture.client.continue_rollout(aborted)
    assert not any(isinstance(dict.get(sample, "routed_experts"), list) for sample in aborted["samples"])
    check(mixture, json.loads(json.dumps(aborted)))
    check(mixture, whole)
    assert np.array_equal(batch.routed_experts, pad([aborted]).routed_experts)
