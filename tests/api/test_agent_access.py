"""What an agent can do with its `base_url`, and which of its turns a trainer learns from."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from orchestrator import pad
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


def test_an_agent_chooses_no_weights_and_changes_none_of_the_trainers_labels(http, fleet, models):
    pinned = fleet.client.status()["version"]
    fleet.client.pin(pinned)
    try:
        served = fleet.client.update_weights(models[1])["version"]
        episode = post(http, "/v1/episodes", tags={"split": "train"})
        chosen = {"weight_version": pinned, "request_id": "other", "rid": "other"}
        for name, value in chosen.items():
            assert post(http, chat(episode), 400, **TURN, **{name: value})["error"]["param"] == name
        fleet.client.update_weights(models[2], "side's", policy="side")
        labels = {"metadata": chosen | {"lora_path": "side"}, "tags": {"split": "test", "role": "planner"}}
        assert post(http, chat(episode), **TURN, **labels)["id"] != "other"
        fleet.client.drop_policy("side")
    finally:
        fleet.client.unpin(pinned)
    (turn,) = until(lambda: http.get("/v1/rollouts", params={"episode": episode["id"]}).json()["rollouts"])
    (trajectory,) = fleet.client.end_episode(episode)["trajectories"]
    assert (turn["tags"], trajectory["weight_versions"][0]["version"]) == (
        {"split": "train", "role": "planner"},
        served,
    )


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
def test_an_aborted_turn_has_a_loss_unless_the_agent_asks_again(http, fleet, asks_again):
    agent = Agent(episode := post(http, "/v1/episodes"))
    fleet.steer("slow")
    before = generated(fleet)
    with ThreadPoolExecutor(1) as pool:
        turn = pool.submit(agent.say, "one", max_tokens=300)
        until(lambda: generated(fleet) > before + 5)
        fleet.client.abort(abort_all=True)
        assert turn.result().finish_reason == "abort"
    fleet.reset_faults()
    if asks_again:
        agent = Agent(episode)
        agent.say("one")
        check_loss(fleet.client.end_episode(episode), agent)
    else:
        agent.say("two")
        assert pad([fleet.client.end_episode(episode)]).loss_mask.sum() == sum(map(len, agent.drawn))


def test_a_reply_that_was_lost_on_its_way_has_no_loss(http, fleet):
    replies = []

    def lose_the_first(reply):
        replies.append(reply.read())
        if len(replies) == 1:
            raise httpx.ReadError("the connection broke")

    agent = Agent(episode := post(http, "/v1/episodes"))
    lossy = httpx.Client(event_hooks={"response": [lose_the_first]}, trust_env=False)
    agent.openai = agent.openai.with_options(max_retries=1, http_client=lossy)
    agent.say("one", seed=None)
    check_loss(fleet.client.end_episode(episode), agent)
