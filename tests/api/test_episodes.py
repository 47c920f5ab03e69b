"""Episodes, through an unmodified OpenAI client, on a model whose ids do not survive decoding."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest
from click.testing import CliRunner

from orchestrator import Client, pad
from orchestrator.cli.commands import cli
from orchestrator.errors import InvalidRequest, NotFound
from tests.api.calls import expected, generated, post, send, streaming
from tests.stack import Stack, until
from tests.tiny import EOS_TOKEN_ID

CLOSING = [EOS_TOKEN_ID, ord("\n") + 3]
HELLO = [{"role": "user", "content": "Grüß dich"}]
LONG = {"max_tokens": 300, "ignore_eos": True}


class Agent:
    """Sends its whole history each turn, and notes the ids that each reply shows."""

    def __init__(self, episode):
        self.openai = openai.OpenAI(base_url=episode["base_url"], api_key="none", max_retries=0)
        self.messages, self.prompts, self.drawn = [], [], []

    def say(self, text, stream=False, max_tokens=12, **fields):
        messages = [*self.messages, {"role": "user", "content": text}]
        extra = {"return_token_ids": True, "ignore_eos": True, "seed": len(messages)} | fields
        asked = {"model": "gpt-4o", "messages": messages, "max_tokens": max_tokens, "extra_body": extra}
        reply = self.openai.chat.completions.create(**asked, stream=stream)
        if stream:
            choices = [chunk.choices[0] for chunk in reply]
            message = {"role": "assistant", "content": "".join(choice.delta.content for choice in choices)}
        else:
            choices, message = reply.choices, reply.choices[0].message.model_dump()
        self.messages = [*messages, message]
        self.prompts.append(choices[0].prompt_token_ids)
        self.drawn.append([token for choice in choices for token in choice.token_ids])
        return choices[-1]


def path(episode, route=""):
    return f"/v1/episodes/{episode['id']}{route}"


def chat(episode):
    return urlsplit(episode["base_url"]).path + "/chat/completions"


def drawn_in(trajectory):
    return [trajectory["token_ids"][turn["start"] : turn["end"]] for turn in trajectory["turns"]]


def check(trajectory, weights):
    """The loss is on the turns alone, and each log-probability there is its version's."""
    ids, mask, logprobs = (trajectory[name] for name in ("token_ids", "loss_mask", "logprobs"))
    assert len(ids) == len(mask) == len(logprobs)
    is_unanswered = trajectory["branched"] == "unanswered"
    for parts in (trajectory["turns"], trajectory["weight_versions"]):
        covered = [place for part in parts for place in range(part["start"], part["end"])]
        assert [place for place, has_loss in enumerate(mask) if has_loss] == ([] if is_unanswered else covered)
    for span in trajectory["weight_versions"]:
        start, end = span["start"], span["end"]
        assert logprobs[start:end] == expected(weights[span["version"]], ids[:start], ids[start:end])
    assert {place for place, logprob in enumerate(logprobs) if logprob} <= set(covered)


def test_a_trajectory_has_the_ids_that_were_drawn_across_an_update(http, fleet, models):
    episode = post(http, "/v1/episodes", tags={"task": "a:b {c}"})
    agent, first = Agent(episode), fleet.client.status()["version"]
    assert [model.id for model in agent.openai.models.list()] == ["tiny"]
    agent.say("one")
    agent.say("two", stream=True)
    second = fleet.client.update_weights(models[1])["version"]
    at_once = {"ignore_eos": False, "logit_bias": {EOS_TOKEN_ID: 100}, "logprobs_mode": "raw_logprobs"}
    assert agent.say("three", **at_once).finish_reason == "stop"
    assert agent.say("four", stop=list("aeiostn"), max_tokens=200, stream=True).finish_reason == "stop"
    assert agent.say("five", stop_token_ids=CLOSING[1:], **at_once | {"logit_bias": {CLOSING[1]: 100}}).stop_reason

    result = http.get(path(episode)).json()
    (trajectory,) = result["trajectories"]
    assert (result["tags"], trajectory["branched"], drawn_in(trajectory)) == ({"task": "a:b {c}"}, None, agent.drawn)
    assert fleet.client.encode(agent.messages[:-1]) != agent.prompts[-1]
    ids, turns = trajectory["token_ids"], trajectory["turns"]
    assert [ids[: turn["start"]] for turn in turns] == agent.prompts
    assert [ids[turn["end"] - (turn is turns[2]) :][:2] for turn in turns] == [CLOSING] * 5
    assert [span["version"] for span in trajectory["weight_versions"]] == [first] * 2 + [second] * 3
    check(trajectory, {first: models[0], second: models[1]})

    assert fleet.client.read_episode(episode) == result == http.delete(path(episode)).json()
    rollout = fleet.client.generate([5, 6], max_tokens=1)
    rollout["samples"][0]["loss_mask"] = [0]  # This key is the trainer's own.
    batch = pad([trajectory, result, rollout])
    assert batch.loss_mask[2].sum() == 1
    assert batch.token_ids[1].tolist() == ids and batch.loss_mask[0].tolist() == trajectory["loss_mask"]
    assert batch.logprobs[0].tolist() == pytest.approx(trajectory["logprobs"])
    assert set(batch.versions[0][batch.loss_mask[0]]) == {first, second} and batch.rollout.tolist() == [0, 1, 2]
    with pytest.raises(openai.NotFoundError, match="has been ended"):
        agent.say("six")


def test_turns_that_run_at_once_each_have_their_loss_in_one_trajectory(http, fleet, models):
    agent = Agent(episode := post(http, "/v1/episodes"))
    agent.say("one")

    def ask(seed):
        body = {"messages": agent.messages + HELLO, "seed": seed, "max_tokens": 9, "return_token_ids": True}
        return post(http, chat(episode), **body)["choices"][0]["token_ids"]

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(ask, range(4)))
    trajectories = fleet.client.end_episode(episode["id"])["trajectories"]
    assert [one["branched"] for one in trajectories] == [None, "retry", "retry", "retry"]
    assert sorted(ids for one in trajectories for ids in drawn_in(one)) == sorted(agent.drawn + replies)
    for trajectory in trajectories:
        assert trajectory["token_ids"][len(agent.prompts[0]) :][:12] == agent.drawn[0]
        check(trajectory, {fleet.client.status()["version"]: models[0]})


def test_ending_an_episode_ends_its_running_turn(http, fleet):
    episode = post(http, "/v1/episodes")
    fleet.steer("slow")
    with streaming(http, chat(episode), messages=HELLO, return_token_ids=True, **LONG) as events:
        choices = [next(events)["choices"][0]]
        assert http.get(path(episode)).json()["running_turns"] == 1
        result = http.delete(path(episode)).json()
        choices += [event["choices"][0] for event in events]
    (trajectory,) = result["trajectories"]
    assert drawn_in(trajectory) == [[token for choice in choices for token in choice["token_ids"]]]
    assert choices[-1]["finish_reason"] == trajectory["turns"][0]["finish_reason"] == "abort"
    assert http.delete(path(episode)).json() == result
    until(lambda: fleet.redis.ttl(f"regatta:episode_log:{episode['id']}") > 0)  # It waits for the archive.
    lives = {key.split(":")[1]: fleet.redis.ttl(key) for key in fleet.redis.keys(f"regatta:*:{episode['id']}")}
    assert lives.pop("unanswered") > 60  # Scores may come later.
    assert lives and all(0 < life <= 60 for life in lives.values())


def test_an_episode_keeps_to_its_policy_and_counts_the_lag_from_its_first_token(http, fleet, models):
    client = fleet.client
    client.update_weights(models[1], "a", policy="side")
    try:
        agent = Agent(episode := post(http, "/v1/episodes", policy="side", max_version_lag=1))
        assert [model.id for model in agent.openai.models.list()] == ["side"]
        assert "not for the policy" in str(post(http, chat(client.episode()), 400, messages=HELLO, model="side"))
        client.update_weights(models[2], "b", policy="side")
        agent.say("one")
        client.take_over("side")
        client.update_weights(models[0], "c", policy="side")
        assert agent.say("two").finish_reason == "length"
        client.update_weights(models[1], "d", policy="side")
        late = agent.say("three")
        assert (late.finish_reason, late.stop_reason, late.token_ids) == ("abort", "stale", [])
    finally:
        client.drop_policy("side")
    until(lambda: http.post(chat(episode), json={"messages": HELLO}).status_code == 409)
    (trajectory,) = client.read_episode(episode)["trajectories"]
    assert [(span["version"], span.get("run")) for span in trajectory["weight_versions"]] == [("b", None), ("c", 1)]
    assert trajectory["turns"][-1]["stop_reason"] == "stale"
    check(trajectory, {"b": models[2], "c": models[0]})


def test_bad_requests_are_refused_and_leave_no_turn(http, fleet):
    for body in ({"tags": {"a": 1}}, {"tags": {"a:b": ""}}, {"tags": ["a"]}, {"max_version_lag": -1}, {"tag": {}}):
        assert post(http, "/v1/episodes", 400, **body)["error"]["param"] in body
    post(http, "/v1/episodes", 404, policy="nobody")
    episode = post(http, "/v1/episodes", max_version_lag=3)
    refused = {"n": 2, "prompt_token_ids": [5], "messages": [], "max_version_lag": 1, "weight_version": "0"}
    for name, value in refused.items():
        assert post(http, chat(episode), 400, **{"messages": HELLO, name: value})["error"]["param"] == name
    post(http, chat(episode), 400)
    assert http.delete(path(episode)).json()["trajectories"] == []
    for unknown in ({"id": "0" * 32}, {"id": "*"}):
        answers = http.get(path(unknown)), http.delete(path(unknown)), http.get(path(unknown, "/v1/models"))
        assert {answer.status_code for answer in (*answers, http.post(path(unknown, "/v1/chat/completions")))} == {404}
    with pytest.raises(NotFound):
        fleet.client.read_episode(None)
    with pytest.raises(InvalidRequest, match="tags"):
        fleet.client.episode(tags={"step": 3})


def test_the_key_guards_episodes_and_the_base_url_is_the_callers(keyed, fleet):
    elsewhere = keyed.post("/v1/episodes", headers={"Host": "fleet.example:8443"}).json()
    assert elsewhere["base_url"].startswith("http://fleet.example:8443/v1/episodes/")
    with Client(fleet.redis_url, api_url=keyed.url) as client:
        episode = asyncio.run(client.aio.episode())
        for method in ("GET", "DELETE"):
            assert keyed.request(method, path(episode), headers={"Authorization": ""}).status_code == 401
        agent = Agent(episode)
        agent.say("one")
        assert drawn_in(asyncio.run(client.aio.end_episode(episode))["trajectories"][0]) == agent.drawn


def test_the_commands(http, fleet):
    def run(*words):
        result = CliRunner().invoke(cli, [*words, "--redis-url", fleet.redis_url], catch_exceptions=False)
        return json.loads(result.stdout)

    episode = run("episode", "--tag", "url:http://a", "--api-url", str(http.base_url))
    Agent(episode).say("one")
    result = run("read-episode", episode["id"])
    assert result["tags"] == {"url": "http://a"}
    assert result == http.get(path(episode)).json() == run("end-episode", episode["id"])


def test_an_episode_survives_what_rollouts_survive_and_has_limits(tmp_path, models):
    limits = {"lease": 2, "result_ttl": 2, "max_episodes": 2, "max_episode_bytes": 8000, "episode_ttl": 900}
    with Stack(tmp_path, models[0]) as stack:
        client = stack.start(coordinator=limits).client
        doomed, other = stack.start_api(), stack.start_api()
        episode = post(doomed, "/v1/episodes")
        agent = Agent(episode)
        agent.say("one")

        # The API dies in mid-turn, and the turn ends with nobody there to read it before its record expires.
        stack.steer("hold_step")
        with send(doomed, chat(episode), messages=agent.messages + HELLO, max_tokens=40, ignore_eos=True):
            until(lambda: client.read_episode(episode)["running_turns"])
            doomed.process.destroy()
        stack.reset_faults()
        until(lambda: not stack.redis.keys("regatta:ticket:*") and not stack.redis.keys("celery-task-meta-*"))

        # The agent asks another API again. That turn spans an update and the other processes' deaths.
        agent.openai.base_url = str(other.base_url.join(urlsplit(episode["base_url"]).path))
        stack.steer("slow")
        before = generated(stack)
        with ThreadPoolExecutor(1) as pool:
            turn = pool.submit(agent.say, HELLO[0]["content"], stream=True, max_tokens=300)
            until(lambda: generated(stack) > before)
            stack.kill_engine_and_hold_the_next()
            stack.coordinator.kill()
            stack.redis_server.stop()
            stack.start_redis()
            stack.start_coordinator(**limits)
            until(lambda: "leading on version" in stack.coordinator.log())
            client.update_weights(models[1], "new")
            stack.reset_faults()
            turn.result()
        agent.say("three")

        kept, unanswered = other.get(path(episode)).json()["trajectories"]
        assert drawn_in(kept) == agent.drawn
        assert [span["version"] for span in kept["weight_versions"]] == ["0", "0", "new", "new"]
        assert (unanswered["branched"], len(drawn_in(unanswered)[0])) == ("unanswered", 40)
        for trajectory in (kept, unanswered):
            check(trajectory, {"0": models[0], "new": models[1]})

        assert 800 < stack.redis.zscore("regatta:episodes", episode["id"]) / 1000 - stack.redis.time()[0] <= 901
        full = until(lambda: (one := other.post(chat(episode), json={"messages": HELLO} | LONG)).is_error and [one])[0]
        assert full.status_code == 409 and "--max-episode-bytes" in full.text
        assert client.episode()["base_url"].startswith(str(other.base_url))
        assert "--max-episodes" in str(post(other, "/v1/episodes", 429))
        assert other.delete(path(episode)).json()["trajectories"][0] == kept
        post(other, "/v1/episodes")


def test_a_process_forgets_the_turns_that_redis_has_lost(http, fleet):
    agent = Agent(episode := post(http, "/v1/episodes"))
    agent.say("one")
    earlier = {key: fleet.redis.dump(key) for key in fleet.redis.keys(f"regatta:*:{episode['id']}")}
    agent.say("two")
    agent.say("three")
    for key, value in earlier.items():
        fleet.redis.restore(key, 60_000, value, replace=True)
    agent.say("four")
    (trajectory,) = fleet.client.end_episode(episode)["trajectories"]
    assert drawn_in(trajectory) == [agent.drawn[0], agent.drawn[3]]


def test_an_episode_is_read_in_pages(http, fleet, monkeypatch):
    agent = Agent(episode := post(http, "/v1/episodes"))
    for text in ("one", "two", "three"):
        agent.say(text)
    monkeypatch.setattr("orchestrator.ledger.episodes.CALL_BYTES", 1)
    assert fleet.client.read_episode(episode) == http.get(path(episode)).json()
