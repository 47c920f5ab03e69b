"""The trainer decides how an episode's turns are drawn, and a trajectory says how each was."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

from orchestrator import pad
from orchestrator.cli.commands import cli
from orchestrator.errors import InvalidRequest, NotFound
from tests.api.calls import post, stream
from tests.api.test_episodes import HELLO, Agent, chat, check, drawn_in, path
from tests.plain_llama import logprobs
from tests.stack import until

DIGITS = {"structured_outputs": {"regex": "[0-9]{6}"}}


def reproduced(model, trajectory):
    """What a trainer computes from its own logits, with nothing but the trajectory."""
    ids, found = trajectory["token_ids"], [0.0] * len(trajectory["token_ids"])
    rows, masks = np.array(logprobs(model, ids)), trajectory.get("sampling_mask") or [[]] * len(ids)
    for turn in trajectory["turns"]:
        is_raw = turn["sampling"]["logprobs_mode"] == "raw_logprobs"
        for at in range(turn["start"], turn["end"]):
            scores = rows[at - 1] / (1 if is_raw else turn["sampling"]["temperature"] or 1)
            found[at] = scores[ids[at]] - np.logaddexp.reduce(scores[masks[at] or slice(None)])
    return pytest.approx(found, abs=1e-3)


def test_every_log_probability_can_be_reproduced_whatever_the_agent_sends(http, fleet, models):
    fleet.client.update_weights(models[0])
    agent = Agent(episode := fleet.client.episode())
    constrained = DIGITS | {"ignore_eos": False}
    asked = [{"top_p": 0.8, "temperature": 0.7}, {}, {"top_k": 3}, {"top_p": 0}, {"min_p": 0.2, "seed": None}]
    asked += [constrained, constrained | {"temperature": 0}, {"allowed_token_ids": [70, 80]}]
    for fields in asked:
        assert not hasattr(agent.say("go", stream="top_k" in fields, max_tokens=8, **fields), "sampling_mask")
    shown = agent.say("go", top_k=2, return_sampling_mask=True).sampling_mask
    result = fleet.client.end_episode(episode)
    (trajectory,) = result["trajectories"]
    turns, masks = trajectory["turns"], trajectory["sampling_mask"]
    assert trajectory["logprobs"] == reproduced(models[0], trajectory)
    assert [bool(masks[turn["start"]]) for turn in turns] == [True, False, True, False, True, True, False, True, True]
    assert masks[turns[-1]["start"] : turns[-1]["end"]] == shown
    assert [turns[0]["sampling"][name] for name in ("top_p", "temperature", "top_k")] == [0.8, 0.7, 0]
    for turn, drawn in zip(turns, agent.drawn, strict=True):
        (again,) = fleet.client.generate(trajectory["token_ids"][: turn["start"]], **turn["sampling"])["samples"]
        assert (again["token_ids"], again["logprobs"]) == (drawn, trajectory["logprobs"][turn["start"] : turn["end"]])
    batch = pad([result])
    assert batch.sampling_mask_counts[0].tolist() == list(map(len, masks))
    assert batch.sampling_mask.tolist() == [token for mask in masks for token in mask]
    assert result == http.get(path(episode)).json()


FLAGGED = {"logprobs": True, "temp_scaled_logprobs": False}


@pytest.mark.parametrize(
    ("sampling", "sent"),
    [
        ({"top_p": 1.0, "top_k": 0}, {"top_p": 0.8, "metadata": {"top_k": 2}}),
        ({"temperature": 0.9}, {"top_p": "0"}),
        ({"temperature": 0.9}, {"metadata": {"top_p": 0, "temperature": 0}}),
        ({"max_tokens": 3}, {"max_completion_tokens": 9, "min_tokens": 5}),
        ({"min_tokens": 6}, {"max_completion_tokens": 2}),
        ({"logprobs_mode": "tempered_logprobs"}, FLAGGED),
        ({"stop": [], "logit_bias": {}, "seed": 5}, {"stop": list("aeiou"), "logit_bias": {"9": 100}, "seed": 1}),
        (DIGITS, {"response_format": {"type": "json_object"}}),
        (DIGITS, {"metadata": {"guided_choice": ["a"]}}),
        ({"return_sampling_mask": False}, {"top_p": 0.5, "return_sampling_mask": True}),
    ],
)
def test_the_trainers_sampling_wins_over_every_spelling(http, sampling, sent):
    episode = post(http, "/v1/episodes", sampling=sampling)
    post(http, chat(episode), **{"messages": HELLO, "max_tokens": 8} | sent)
    result = http.delete(path(episode)).json()
    ((turn,),) = [trajectory["turns"] for trajectory in result["trajectories"]]
    assert result["sampling"] == sampling == {name: turn["sampling"][name] for name in sampling}
    assert "sampling_mask" not in result["trajectories"][0] or sampling is DIGITS


@pytest.mark.parametrize(("sampling", "sent"), [({"seed": 7}, {}), ({}, {"seed": 7})])
def test_a_seed_repeats_a_group_and_keeps_its_episodes_apart(http, fleet, sampling, sent):
    def play(group):
        for episode in group["episodes"]:
            post(http, chat(episode), messages=HELLO, max_tokens=12, ignore_eos=True, **sent)
        results = [fleet.client.end_episode(episode) for episode in group["episodes"]]
        assert [(one["group"], one["index"]) for one in results] == [(group["group"], index) for index in range(3)]
        return [tuple(drawn_in(result["trajectories"][0])[0]) for result in results]

    words = ["episode", "--n=3", "--sampling", json.dumps(sampling), "--redis-url", fleet.redis_url]
    printed = CliRunner().invoke(cli, [*words, "--api-url", str(http.base_url)], catch_exceptions=False).stdout
    groups = fleet.client.episodes(3, sampling=sampling), post(http, "/v1/episodes", n=3, sampling=sampling)
    first, second, third = map(play, [*groups, json.loads(printed)])
    assert first == second == third and len(set(first)) == 3


def test_a_pinned_version_draws_every_turn(http, fleet, models):
    client = fleet.client
    label = client.update_weights(models[1])["version"]
    client.pin(label)
    try:
        agent = Agent(episode := client.episode(weight_version=label))
        agent.say("one")
        agent.say("two", weight_version=client.update_weights(models[0])["version"])
    finally:
        client.unpin(label)
    (trajectory,) = client.end_episode(episode)["trajectories"]
    assert [span["version"] for span in trajectory["weight_versions"]] == [label] * 2
    check(trajectory, {label: models[1]})


def test_a_trainers_mistake_is_refused_when_the_episode_begins(http, fleet):
    wrong = [{"top_p": 2}, {"n": 2}, {"temprature": 1}, {"stop_token_ids": [10**6]}, {"regex": "("}, ["top_p"]]
    bodies = [{"sampling": one} for one in wrong] + [{"n": 0}, {"n": 1025}, {"weight_version": "none"}]
    for body in [*bodies, {"weight_version": "0", "max_version_lag": 1}, {"run": 0}]:
        assert list(body)[-1] in post(http, "/v1/episodes", 400, **body)["error"]["message"]
    for call in (lambda: fleet.client.episode(n=2), lambda: fleet.client.episodes(None)):
        with pytest.raises(InvalidRequest, match=r"^n: "):
            call()


def test_an_episode_keeps_its_messages_after_its_end_and_stores_a_shared_prompt_once(http, fleet):
    episode, tools = fleet.client.episode(), [{"type": "function", "function": {"name": "add"}}]
    messages = [{"role": "user", "content": np.random.default_rng(0).bytes(150).hex(), "name": "é\n"}]
    body = {"messages": messages, "tools": tools, "tool_choice": "none", "max_tokens": 4, "ignore_eos": True}
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: post(http, chat(episode), **body)["choices"][0]["message"], range(8)))
    begun = [*messages, {"role": "assistant", "content": "Well,"}]
    events = stream(http, chat(episode), **body | {"messages": begun, "continue_final_message": True})
    rest = "".join(event["choices"][0]["delta"]["content"] for event in events)
    result = fleet.client.end_episode(episode)
    assert (result["messages"], result["tools"]) == ([*messages, begun[1] | {"content": "Well," + rest}], tools)
    chats = [trajectory["messages"] for trajectory in result["trajectories"][:8]]
    assert sorted(chats, key=str) == sorted(([*messages, reply] for reply in replies), key=str)
    ids = http.get(path(episode, "?compact=true")).json()["token_ids"]
    assert len(ids) < len(result["trajectories"][0]["token_ids"]) + 100

    until(lambda: fleet.redis.ttl(f"regatta:episode_log:{episode['id']}") > 0)  # The archive has it now.
    fleet.redis.delete(*fleet.redis.keys(f"regatta:*:{episode['id']}"))
    assert fleet.client.read_episode(episode) == fleet.client.end_episode(episode) == result
    assert http.get(path(episode)).json() == http.delete(path(episode)).json() == result
    with pytest.raises(NotFound):
        fleet.client.read_episode("0" * 32)
