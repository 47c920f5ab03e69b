"""Steps that give a sample several tokens, through a whole fleet. The model is a hybrid mixture."""

import pytest

from tests.api.calls import post, stream
from tests.api.family_fleet import family_fleet, on_first_weights, serve
from tests.api.test_episodes import Agent
from tests.checks import PROMPT, await_progress, labels, largest_gap, start, without_id
from tests.stack import until

ASKED = {"return_routed_experts": True}


@pytest.fixture(scope="module")
def _drafting(tmp_path_factory):
    flags = {"engine": "tests.engines:DraftingEngine", "block_size": 4, "max_num_seqs": 8}
    with family_fleet(tmp_path_factory, "qwen3_5_moe", **flags) as stack:
        yield stack


@pytest.fixture
def drafting(_drafting):
    return on_first_weights(_drafting)


def without_and_with_drafts(stack, call):
    """Return the first result. The calls that follow draft from it, and must give the same."""
    stack.steer("no_drafts")
    first, before = call(), stack.total("accepted_tokens")
    stack.steer("no_drafts", on=False)
    assert call() == call() == first
    until(lambda: stack.total("accepted_tokens") > before)
    return first


def test_a_result_has_the_same_columns(drafting):
    fields = ASKED | {"n": 3, "seed": 1, "top_k": 5, "return_sampling_mask": True, "logprobs": 2, "prompt_logprobs": 1}
    without_and_with_drafts(drafting, lambda: without_id(start(drafting.client, 60, **fields).result(60)))


def test_a_stream_ends_at_a_stop_string_among_drafts(drafting):
    body = {"prompt": PROMPT, "seed": 2, "max_tokens": 80, "allowed_token_ids": list(range(100, 126))}
    text = post(drafting.http, "/v1/completions", **body)["choices"][0]["text"]
    stop = text[41:45]

    def streamed():
        choices = [event["choices"][0] for event in stream(drafting.http, **body, stop=[stop], return_token_ids=True)]
        return "".join(one["text"] for one in choices), sum(len(one["token_ids"]) for one in choices)

    assert without_and_with_drafts(drafting, streamed) == (text[: text.index(stop)], text.index(stop) + len(stop))


def test_an_episode_has_the_same_trajectory(drafting):
    def trajectory():
        agent = Agent(episode := drafting.client.episode(sampling=ASKED))
        for turn in range(4):
            agent.say("so", stream=turn % 2, max_tokens=40, stop_token_ids=list(range(3, 20)))
        (only,) = drafting.client.end_episode(episode)["trajectories"]
        return [only[name] for name in ("token_ids", "logprobs", "loss_mask", "weight_versions", "routed_experts")]

    without_and_with_drafts(drafting, trajectory)


@pytest.mark.parametrize("mode", ["keep", "abort"])
def test_a_pause_and_an_update_lose_no_token_and_mislabel_none(drafting, mode):
    client, fields = drafting.client, ASKED | {"n": 2, "seed": 3, "stream": True}
    whole = start(client, 400, **fields).result(60)
    drafting.steer("slow")
    handle, strict = start(client, 400, **fields), start(client, 400, max_version_lag=0, **fields)
    await_progress(client, handle, strict)
    with client.paused(mode):
        serve(drafting, 1)
    drafting.steer("slow", on=False)
    result = client.continue_rollout(handle.result(60)) if mode == "abort" else handle.result(60)
    assert largest_gap(result, drafting.by_label, experts_start=0) < 1e-3
    for sample, cut, before in zip(result["samples"], strict.result(60)["samples"], whole["samples"], strict=True):
        assert labels(sample) == list(drafting.by_label) and len(sample["token_ids"]) == 400
        assert (cut["finish_reason"], labels(cut)) == ("abort", labels(before))
        assert cut["logprobs"] == before["logprobs"][: len(cut["token_ids"])]
