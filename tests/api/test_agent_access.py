"""What an agent can do with its `base_url`, and which of its turns a trainer learns from."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from orchestrator import Client, pad
from orchestrator.api.app import create_api
from orchestrator.api.http.context import Services
from orchestrator.settings import ApiSettings, ConnectionSettings
from tests.api.calls import generated, post, send
from tests.api.test_episodes import HELLO, LONG, Agent, chat, drawn_in, path
from tests.stack import until
from tests.strangers import as_stranger, needs_root

TURN = {"messages": HELLO, "max_tokens": 4, "ignore_eos": True}


def credential(episode):
    return episode["base_url"].split("/")[-2]


@needs_root
def test_a_base_url_works_for_any_user_on_any_api_until_the_end(http, keyed, fleet):
    episode = post(http, "/v1/episodes")
    headers = {"Authorization": "Bearer wrong", "Host": "host.docker.internal"}
    turns = [("ask", "POST", api.base_url.join(chat(episode)), TURN, headers) for api in (http, keyed)]
    cards = ("ask", "GET", episode["base_url"] + "/models")
    assert [status for status, _ in as_stranger(*turns, cards)] == [200] * 3
    assert [status for status, _ in as_stranger(("ask", "GET", http.base_url.join(path(episode))))] == [403]
    assert len(fleet.client.end_episode(episode)["trajectories"]) == 2
    for status, text in as_stranger(*turns, cards):
        assert status == 404 and credential(episode) not in text


def test_a_base_url_is_good_for_nothing_else_and_shows_nowhere(keyed, fleet):
    episode = post(keyed, "/v1/episodes", tags={"answer": "forty-two"})
    secret, root = credential(episode), episode["base_url"].removesuffix("/v1")
    with httpx.Client(base_url=keyed.url, headers={"Authorization": f"Bearer {secret}"}, trust_env=False) as agent:
        turn = agent.post(chat(episode), json=TURN).raise_for_status()
        refusals = [
            *(agent.request(method, url) for method in ("GET", "DELETE") for url in (root, path(episode))),
            *(agent.post(f"{root}{route}") for route in ("/v1/", "/v1/pause", "/v1/%2e%2e/%2e%2e/%2e%2e/pause")),
            agent.get(f"{root}/v1/"),
            agent.post("/v1/scores", json={"id": episode["id"], "scores": {"reward": [1]}}),
            agent.post(path(episode, "/v1/chat/completions"), json=TURN),
            keyed.post(path(episode, "/v1/chat/completions"), json=TURN),
            agent.post(chat(episode).replace(secret, f"agent-{episode['id']}"), content="not JSON"),
        ]
    assert {refusal.status_code for refusal in refusals} == {401, 403, 404}
    told = "".join(answer.text for answer in (turn, *refusals))
    assert "forty-two" not in told
    archived = until(lambda: keyed.get("/v1/rollouts", params={"episode": episode["id"]}).json()["rollouts"])
    stored = b"".join(word for command in fleet.redis_writes() for word in command).decode("latin-1")
    assert episode["id"] in stored
    assert secret not in told + json.dumps(archived) + stored + "".join(one.log() for one in fleet.processes)
    assert len(keyed.delete(path(episode)).json()["trajectories"]) == 1


def test_only_a_trainer_pins_a_turn_and_an_agent_changes_none_of_its_labels(http, keyed, fleet, models):
    pinned = fleet.client.status()["version"]
    fleet.client.pin(pinned)
    try:
        served = fleet.client.update_weights(models[1])["version"]
        episode, own = post(http, "/v1/episodes", tags={"split": "train"}), post(http, "/v1/episodes")
        fleet.client.update_weights(models[2], "first", policy="forbidden")
        chosen = {"weight_version": pinned, "run": 0}
        with httpx.Client(base_url=keyed.url, trust_env=False, timeout=60) as agent:
            for name, value in chosen.items():
                assert post(agent, chat(episode), 400, **TURN, **{name: value})["error"]["param"] == name
            labels = {
                "metadata": {"weight_version": pinned, "lora_path": "forbidden"},
                "tags": {"split": "test", "a": "b"},
            }
            post(agent, chat(episode), **TURN, **labels)
        for trainer in (http, keyed):
            post(trainer, chat(own), **TURN, weight_version=pinned)
        lagging = post(http, "/v1/episodes", max_version_lag=1)
        assert post(http, chat(lagging), 400, **TURN, weight_version=pinned)["error"]["param"] == "weight_version"
        fleet.client.drop_policy("forbidden")
    finally:
        fleet.client.unpin(pinned)
    (turn,) = until(lambda: http.get("/v1/rollouts", params={"episode": episode["id"]}).json()["rollouts"])
    assert turn["tags"] == {"split": "train", "a": "b"}
    drawn = [one for ended in map(fleet.client.end_episode, (episode, own)) for one in ended["trajectories"]]
    assert [one["weight_versions"][0]["version"] for one in drawn] == [served, pinned, pinned]


@pytest.mark.parametrize("field", ["request_id", "rid"])
def test_a_turns_request_id_is_a_name_only_if_the_trainer_gave_it(keyed, field):
    episode = post(keyed, "/v1/episodes")
    named = {field: (name := f"name-{episode['id']}")}
    with httpx.Client(base_url=keyed.url, trust_env=False, timeout=60) as agent:
        agents, trainers = (post(caller, chat(episode), **TURN, **named) for caller in (agent, keyed))
    assert agents["id"] == trainers["id"] == name
    until(lambda: len(keyed.get("/v1/rollouts", params={"episode": episode["id"]}).json()["rollouts"]) == 2)
    (found,) = keyed.get("/v1/rollouts", params={"request_id": name}).json()["rollouts"]
    assert found["id"] == trainers["choices"][0]["task_id"]


def check_loss(result, agent):
    """The loss is on what the agent kept, and the last trajectory has some tokens besides."""
    *kept, lost = result["trajectories"]
    assert [ids for one in kept for ids in drawn_in(one)] == agent.drawn
    assert lost["branched"] == "unanswered" and drawn_in(lost)[0] and not any(lost["loss_mask"])
    batch = pad([result])
    assert batch.token_ids[batch.loss_mask].tolist() == [token for ids in agent.drawn for token in ids]
    assert not batch.logprobs[-1].any() and set(batch.versions[-1]) == {""}


@pytest.mark.parametrize("earlier_turns", [0, 1])
def test_a_turn_that_the_agent_left_has_no_loss_though_it_never_asked_again(http, fleet, earlier_turns):
    agent = Agent(episode := post(http, "/v1/episodes"))
    for _ in range(earlier_turns):
        agent.say("one")
    fleet.steer("slow")
    with send(http, chat(episode), messages=agent.messages + HELLO, stream=True, **LONG) as connection:
        received = b""
        while received.count(b"data: ") < 2:
            received += connection.recv(4096)
    until(lambda: not fleet.client.read_episode(episode)["running_turns"])
    check_loss(fleet.client.end_episode(episode), agent)


@pytest.mark.parametrize("asks_again", [True, False])
def test_an_aborted_turn_that_the_agent_got_has_a_loss(http, fleet, asks_again):
    agent = Agent(episode := post(http, "/v1/episodes"))
    fleet.steer("slow")
    before = generated(fleet)
    with ThreadPoolExecutor(1) as pool:
        turn = pool.submit(agent.say, "one", max_tokens=300)
        until(lambda: generated(fleet) > before + 5)
        fleet.client.abort(abort_all=True)
        assert turn.result().finish_reason == "abort"
    fleet.reset_faults()
    following = Agent(episode) if asks_again else agent
    cut_short = agent.drawn[0]
    following.say("one")
    assert pad([fleet.client.end_episode(episode)]).loss_mask.sum() == len(cut_short) + len(following.drawn[-1])


def test_a_repeated_request_takes_no_loss_from_the_turns_that_were_delivered(http, fleet):
    """OpenAI's clients send this header after a refusal or an outage too, and any agent can."""
    agent = Agent(episode := post(http, "/v1/episodes"))
    agent.say("one", max_tokens=4)
    agent.say("two", max_tokens=4)
    for count, messages in enumerate([agent.messages[:1], agent.messages[:3]] * 2, 1):
        headers = {"x-stainless-retry-count": str(count)}
        http.post(chat(episode), json=TURN | {"messages": messages}, headers=headers).raise_for_status()
    result = fleet.client.end_episode(episode)
    assert [one["branched"] for one in result["trajectories"]] == [None, *["retry"] * 4]
    assert pad([result]).loss_mask.sum() == 6 * 4


def test_an_agent_that_leaves_at_the_last_choice_of_a_stream_keeps_its_loss(http, fleet):
    episode = post(http, "/v1/episodes")
    for _ in range(10):
        with send(http, chat(episode), stream=True, stream_options={"include_usage": True}, **TURN) as connection:
            received = b""
            while b'"length"' not in received:
                received += connection.recv(16)
    assert pad([fleet.client.end_episode(episode)]).loss_mask.sum() == 10 * 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("moment", ["storing", "sending"])
def test_a_reply_that_was_stored_but_could_not_be_sent_has_no_loss(http, fleet, monkeypatch, stream, moment):
    """The API runs in this process, so that the connection can break at an exact moment."""
    agent = Agent(episode := post(http, "/v1/episodes"))
    body = json.dumps(TURN | {"stream": stream, "seed": 1}).encode()

    async def ask(services):
        loop, broken, stored = asyncio.get_running_loop(), asyncio.Event(), []
        unread, close_turn = [{"type": "http.request", "body": body}], services.client.episode_logs.close_turn

        def close_and_break(*arguments):
            if moment == "storing":
                loop.call_soon_threadsafe(broken.set)
            stored.append(close_turn(*arguments))

        async def receive():
            return unread.pop() if unread else await broken.wait() and {"type": "http.disconnect"}

        async def write(message):
            if stored:
                broken.set()

        monkeypatch.setattr(services.client.episode_logs, "close_turn", close_and_break)
        scope = {"type": "http", "method": "POST", "path": chat(episode), "query_string": b"", "headers": []}
        await create_api(services)(scope, receive, write)
        assert stored

    with Client(fleet.redis_url) as client:
        services = Services(client, ApiSettings(), ConnectionSettings(data_dir=fleet.data_dir))
        with closing(services.cleanup), closing(services.pools):
            asyncio.run(ask(services))
    agent.say(HELLO[0]["content"], max_tokens=4)  # The seed is the same, and so is the reply.
    agent.say("two")
    check_loss(result := fleet.client.end_episode(episode), agent)
    lost = result["trajectories"][-1]["turns"][0]["task_id"]
    assert json.loads(fleet.redis.get(f"regatta:unanswered:{episode['id']}")) == [lost]
