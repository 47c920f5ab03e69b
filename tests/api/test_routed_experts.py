"""Routed experts through a fleet: the client, `pad`, continuation, episodes and the dialects."""

import base64
import io
import json

import numpy as np
import pytest

from orchestrator import pad
from orchestrator.api.generation.turn_experts import MAX_RENEWED_ROWS, TurnExperts
from orchestrator.errors import InvalidRequest
from orchestrator.ledger import results
from orchestrator.protocol.episodes import Episode
from orchestrator.protocol.rollouts import Rollout
from tests.api.calls import post, stream
from tests.api.family_fleet import family_fleet, on_first_weights, serve
from tests.api.test_episodes import Agent, path
from tests.checks import PROMPT, await_progress, labels, start
from tests.experts import chosen, expected_rows
from tests.protocol.test_experts import entries_of_turn
from tests.stack import until

ASKED = {"return_routed_experts": True}


@pytest.fixture(scope="module")
def _mixture(tmp_path_factory):
    with family_fleet(tmp_path_factory, "ernie4_5_moe") as stack:
        yield stack


@pytest.fixture
def mixture(_mixture):
    """A fleet for a model with 3 layers, of which the first is dense, and 3 experts for each token."""
    return on_first_weights(_mixture)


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


def test_rows_survive_a_killed_engine_an_update_and_a_continuation(mixture):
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


def from_npy(text):
    return np.load(io.BytesIO(base64.b64decode(text, validate=True)))


def with_zeros(stack, token_ids):
    return chosen(stack.folders[0], token_ids).clip(min=0)


def test_vllm_routes_give_a_npy_file_with_the_last_chunk(mixture, http):
    prompt, short = list(range(300)), {"max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
    tokens = {"token_ids": prompt, "sampling_params": short | {"n": 2, "routed_experts_prompt_start": 7}}
    for choice in post(mixture.http, "/inference/v1/generate", **tokens)["choices"]:
        rows = from_npy(choice["routed_experts"])
        assert rows.dtype == np.uint8 and np.array_equal(rows, with_zeros(mixture, prompt + choice["token_ids"])[7:])
    assert "routed_experts" not in post(http, "/inference/v1/generate", **tokens)["choices"][0]
    assert "routed_experts" not in post(mixture.http, "/v1/completions", prompt=PROMPT)["choices"][0]
    scored = post(mixture.http, "/v1/completions", prompt=PROMPT, max_tokens=0, echo=True, **ASKED)["choices"][0]
    assert np.array_equal(from_npy(scored["routed_experts"]), with_zeros(mixture, PROMPT))
    refusal = post(mixture.http, "/v1/completions", 400, prompt=PROMPT, routed_experts_prompt_start=6)["error"]
    assert refusal["param"] == "routed_experts_prompt_start"

    always = mixture.start_api(enable_return_routed_experts=True)
    events = stream(always, "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], **short)
    *earlier, last = choices = [event["choices"][0] for event in events]
    ids = choices[0]["prompt_token_ids"] + [token for choice in choices for token in choice["token_ids"]]
    assert np.array_equal(from_npy(last["routed_experts"]), with_zeros(mixture, ids))
    assert not any(choice["routed_experts"] for choice in earlier)
    declined = post(always, "/v1/completions", prompt=PROMPT, return_routed_experts=False)
    assert "routed_experts" not in declined["choices"][0]
    always.process.destroy()


@pytest.mark.parametrize(("given", "position"), [(None, 0), (2, 2), (-1, 4), (5, 5)])
def test_sglang_gives_int32(mixture, given, position):
    body = ASKED | {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 3}, "routed_experts_start_len": given}
    for output in (post(mixture.http, "/generate", **body), stream(mixture.http, "/generate", **body)[-1]):
        meta = output["meta_info"]
        rows = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32).reshape(-1, 3, 3)
        assert np.array_equal(rows, with_zeros(mixture, PROMPT + output["output_ids"])[position:])
        assert meta["routed_experts_start_len"] == position


def stored_bytes(stack, episode):
    return int(stack.redis.hget(f"regatta:episode:{episode['id']}", "bytes"))


def test_an_episode_keeps_each_row_once_as_it_was_first_computed(mixture):
    client = mixture.client
    agent = Agent(episode := client.episode(sampling=ASKED))
    assert not hasattr(agent.say("one " * 60), "routed_experts")
    after_first = stored_bytes(mixture, episode)
    agent.say("two", stream=True, top_k=3)
    serve(mixture, 1)
    shown = agent.say("three", routed_experts_prompt_start=5).routed_experts
    assert stored_bytes(mixture, episode) - after_first < 2 * 250 * 9
    late = agent.say("four", routed_experts_prompt_start=len(agent.prompts[-1]) + 14).routed_experts

    (trajectory,) = (result := client.end_episode(episode))["trajectories"]
    ids, turns = trajectory["token_ids"], trajectory["turns"]
    old, new = (chosen(folder, ids) for folder in mixture.folders)
    wanted, updated_at, end = new.copy(), turns[1]["end"] - 1, turns[3]["end"] - 1
    wanted[:updated_at], wanted[end:] = old[:updated_at], -1
    assert trajectory["routed_experts"] == wanted.tolist() and end < len(wanted)
    assert np.array_equal(from_npy(shown), wanted[5 : turns[2]["end"] - 1].clip(min=0))
    assert np.array_equal(from_npy(late), wanted[turns[2]["start"] + 14 : end].clip(min=0))
    assert np.array_equal(pad([result]).routed_experts[0], [*wanted, np.full((3, 3), -1)])
    assert result == mixture.http.get(path(episode)).json()

    (compact,) = mixture.http.get(path(episode), params={"compact": True}).json()["trajectories"]
    own = {turn["task_id"]: (turn["routed_experts"], turn["end"] - 1) for turn in compact["turns"]}
    ranges = compact["routed_expert_ranges"]
    rows = [own[name][0][at - own[name][1]] for name, first, last in ranges for at in range(first, last)]
    assert rows == wanted[:end].tolist() and sum(len(stored) for stored, _ in own.values()) == end

    until(lambda: not mixture.redis.exists("regatta:backlog"))
    mixture.redis.delete(*mixture.redis.keys(f"regatta:*:{episode['id']}"))
    assert client.read_episode(episode) == result


def test_an_edited_history_borrows_the_rows_of_the_same_weights(mixture):
    agent, sizes = Agent(episode := mixture.client.episode(sampling=ASKED | {"routed_experts_start": 4})), []
    for number, ending in enumerate("abcd"):
        if number == 2:
            serve(mixture, 1)
        agent.messages = []
        agent.say("so " * 120 + ending, max_tokens=3)
        sizes.append(stored_bytes(mixture, episode))
    assert (np.diff([0, *sizes]) > 250 * 9).tolist() == [True, False, True, False]
    for number, trajectory in enumerate(mixture.client.end_episode(episode)["trajectories"]):
        computed = trajectory["token_ids"][: trajectory["turns"][0]["end"]]
        rows = chosen(mixture.folders[number // 2], computed)[4:].tolist()
        assert trajectory["routed_experts"][: len(rows)] == rows


@pytest.mark.parametrize("shared", [MAX_RENEWED_ROWS, MAX_RENEWED_ROWS + 1])
def test_a_long_context_is_not_stored_again_after_an_update(mixture, shared):
    episode = Episode.of("e", '{"policy_id": ""}', entries_of_turn(3000)[0])
    rollout = Rollout.parse(ASKED | {"prompt_token_ids": [3] * shared + [4, 4]})
    experts = TurnExperts(mixture.client, episode, None, "", rollout)
    assert (experts.start, experts.lender) == ((shared, "turn") if shared > MAX_RENEWED_ROWS else (0, None))
