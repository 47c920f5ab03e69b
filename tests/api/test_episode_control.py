"""The trainer decides how an episode's turns are drawn, and a trajectory says how each was."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from orchestrator import pad
from orchestrator.api.generation import turn_sampling
from orchestrator.cli.commands import cli
from orchestrator.errors import InvalidRequest, NotFound, Unavailable
from orchestrator.protocol.episode_settings import EpisodeSettings
from orchestrator.protocol.episodes import Episode
from orchestrator.protocol.rollouts import Rollout
from tests.api.calls import post, send, stream
from tests.api.harnesses.calls import CHAT, HISTORY, LIMIT, MESSAGES, RESPONSES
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


def reproduced_from_batch(model, batch):
    """The same for one row, from nothing but the arrays of `pad`."""
    (ids,), (counts,) = batch.token_ids, batch.sampling_mask_counts
    rows, masks = np.array(logprobs(model, ids.tolist())), np.split(batch.sampling_mask, counts.cumsum())
    found = np.zeros(len(ids))
    for at in np.flatnonzero(batch.loss_mask[0]):
        scores = rows[at - 1] / batch.temperatures[0, at]
        found[at] = scores[ids[at]] - np.logaddexp.reduce(scores[masks[at] if counts[at] else slice(None)])
    return pytest.approx(found.tolist(), abs=1e-3)


@pytest.mark.parametrize("api", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.6}, {"top_k": 5}])
def test_each_api_gives_log_probabilities_that_a_padded_batch_explains(http, fleet, models, api, sampling):
    fleet.client.update_weights(models[0])
    episode, letters = fleet.client.episode(sampling=sampling), {"structured_outputs": {"regex": "[a-z]{9}"}}
    asked = [{"top_p": 0.8, "temperature": 0.7}, {"temperature": 0.5}, {"temperature": 0, "top_k": 4}, {"top_k": 3}]
    asked += [letters | {"temperature": 0.8}, letters | {"temperature": 0}, letters | {"top_p": 0.7}]
    asked += [{"allowed_token_ids": [70, 80], "temperature": 0}, {"logit_bias": {"70": 2}, "temperature": 0}]
    for fields in asked[: 8 if "temperature" in sampling else 9]:
        route = chat(episode).removesuffix(CHAT) + api
        post(http, route, **{HISTORY[api]: HELLO, LIMIT[api]: 6} | fields)
    for trajectory in fleet.client.end_episode(episode)["trajectories"]:
        assert trajectory["logprobs"] == reproduced(models[0], trajectory)
        assert trajectory["logprobs"] == reproduced_from_batch(models[0], pad([trajectory]))


@pytest.mark.parametrize(
    ("fields", "mask_bytes", "chosen"),
    [
        (DIGITS, 0, (False, "raw_logprobs")),
        (DIGITS | {"max_tokens": 100}, 0, (True, "processed_logprobs")),
        (DIGITS | {"top_k": 20}, 0, (True, "processed_logprobs")),
        (DIGITS | {"max_tokens": 100, "logprobs_mode": "tempered_logprobs"}, 0, (True, "tempered_logprobs")),
        ({"structured_outputs": {"choice": ["a", "b"]}}, 0, (True, "processed_logprobs")),
        ({"top_k": 100_000}, 0, (False, "raw_logprobs")),
        ({"top_p": 0.9}, 0, (True, "processed_logprobs")),
        ({"top_p": 0.9}, 2**24, (False, "raw_logprobs")),
        ({"top_p": 0.9, "return_sampling_mask": True}, 2**24, (True, "processed_logprobs")),
        ({"temperature": 0.5}, 2**24, (False, "processed_logprobs")),
    ],
)
def test_a_turn_of_a_real_size_keeps_its_masks_or_needs_none(fields, mask_bytes, chosen):
    sizes = SimpleNamespace(model=SimpleNamespace(vocab_size=151_936), max_model_len=100_000, logprobs_mode=None)
    episode = Episode("e", EpisodeSettings(policy_id=""))
    episode.mask_bytes = mask_bytes
    asked = Rollout.parse(fields | {"prompt_token_ids": [1]})
    rollout = turn_sampling.for_episode(SimpleNamespace(snapshot=lambda: sizes), asked, episode)
    assert (rollout.return_sampling_mask, rollout.logprobs_mode) == chosen


def test_large_masks_go_to_redis_in_pieces_whoever_begins_and_ends_the_copy(http, fleet, models, monkeypatch):
    fleet.client.update_weights(models[0])
    connection = fleet.client.episode_logs._connection
    episode, call, sizes = fleet.client.episode(), connection.call, []
    doomed = fleet.start_api()
    fleet.steer("hold_step")
    with send(doomed, chat(episode), messages=HELLO, max_tokens=40, ignore_eos=True, top_k=50):
        until(lambda: fleet.client.read_episode(episode)["running_turns"])
        doomed.process.destroy()

    def call_and_die_once(command, request=None, *blobs, **options):
        if command in ("add_piece", "close_turn"):
            sizes.append(sum(map(len, blobs)))
            if len(sizes) == 3:
                raise Unavailable("the first copy ends here")
        return call(command, request, *blobs, **options)

    monkeypatch.setattr("orchestrator.ledger.episodes.CALL_BYTES", 300)
    monkeypatch.setattr(connection, "call", call_and_die_once)
    fleet.reset_faults()
    (trajectory,) = until(lambda: fleet.client.read_episode(episode)["trajectories"])
    assert len(sizes) > 6 and max(sizes) < 600
    assert sum(map(len, trajectory["sampling_mask"])) == 40 * 50
    assert trajectory["logprobs"] == reproduced(models[0], trajectory)
    assert archived(fleet, episode)["trajectories"] == [trajectory]


def archived(fleet, episode):
    """End an episode, and read it once Redis has forgotten it."""
    ended = fleet.client.end_episode(episode)
    until(lambda: not fleet.redis.exists("regatta:backlog"))
    fleet.redis.delete(*fleet.redis.keys(f"regatta:*:{episode['id']}"))
    assert fleet.client.read_episode(episode) == fleet.client.end_episode(episode) == ended
    return ended


def test_an_episode_without_turns_is_archived_too(http, fleet):
    group = fleet.client.episodes(2, sampling={"top_p": 0.5}, tags={"task": "none"})
    result = archived(fleet, group["episodes"][1])
    assert (result["trajectories"], result["messages"], result["index"]) == ([], [], 1)
    assert http.get(path(result, "?compact=true")).json() == result | {"token_ids": []}
    post(http, chat(group["episodes"][1]), 404, messages=HELLO)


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

    assert archived(fleet, episode) == result
    assert http.get(path(episode)).json() == http.delete(path(episode)).json() == result
    with pytest.raises(NotFound):
        fleet.client.read_episode("0" * 32)
