"""Episodes, their groups and sessions in the archive of a real fleet."""

import json
import uuid
from contextlib import closing

import pyarrow.parquet
import pytest
from click.testing import CliRunner

from orchestrator.archive.database import archive_path
from orchestrator.archive.episodes import EndedEpisode, EpisodeLog
from orchestrator.archive.query import EpisodeQuery
from orchestrator.archive.reader import Reader
from orchestrator.archive.writer import Writer
from orchestrator.cli.commands import cli
from orchestrator.errors import InvalidRequest, NotFound
from tests.archive.making import ended, listed, score
from tests.stack import until


def talk(http, episode, *replies):
    messages = []
    for reply in replies:
        messages.append({"role": "user", "content": f"Say {reply}\u2028" * 12})
        body = {"messages": messages, "max_tokens": 8, "structured_outputs": {"choice": [reply]}}
        answer = http.post(f"{episode['base_url']}/chat/completions", json=body).raise_for_status().json()
        messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})


def archived(http, **query):
    page = http.get("/v1/episodes", params=query).raise_for_status().json()
    return page["groups" if query.get("view") == "groups" else "episodes"]


def begin(http, **fields):
    return http.post("/v1/episodes", json=fields).raise_for_status().json()


def export(fleet, *words):
    unset = {"REGATTA_API_URL": None, "REGATTA_REDIS_URL": None}
    result = CliRunner().invoke(cli, ["episodes", "--data-dir", str(fleet.data_dir), *words], env=unset)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_an_episode_is_listed_and_exported_as_it_ended(fleet, http, tmp_path):
    tag = uuid.uuid4().hex
    episode, empty = (begin(http, tags={"test": tag}, sampling={"top_k": 3}) for _ in range(2))
    talk(http, episode, "a", "b")
    talk(http, episode, "c")
    result = http.delete(f"/v1/episodes/{episode['id']}").json()
    http.delete(f"/v1/episodes/{empty['id']}")
    assert fleet.client.record_scores(empty, {"reward": 0})["recorded"]
    found, other = archived(http, tag=f"test:{tag}")
    assert len(result["trajectories"]) == 2 and (result | {"policy": "tiny"}).items() <= found.items()
    assert (found["expired"], found["turn_count"], other["scores"]) == (False, 3, {"reward": [0]})
    assert archived(http, tag=f"test:{tag}", after=episode["id"]) == [other]
    assert http.get(f"/v1/rollouts/{episode['id']}").status_code == 404
    assert all(0 < fleet.redis.ttl(key) <= 60 for key in fleet.redis.keys(f"regatta:episode*:{episode['id']}"))

    assert [json.loads(line) for line in export(fleet, "--tag", f"test:{tag}").splitlines()] == [found, other]
    export(fleet, "--tag", f"test:{tag}", "-o", str(tmp_path / "episodes.parquet"))
    row, _ = pyarrow.parquet.read_table(tmp_path / "episodes.parquet").to_pylist()
    assert found.keys() - row.keys() == {"running_turns"} and json.loads(row["messages"]) == found["messages"]
    for stored, trajectory in zip(row["trajectories"], found["trajectories"], strict=True):
        assert trajectory.keys() <= stored.keys()
        for name in ("token_ids", "logprobs", "loss_mask", "sampling_mask"):
            assert stored[name] == trajectory.get(name)
        assert json.loads(stored["turns"][0]["sampling"]) == trajectory["turns"][0]["sampling"]


def test_a_group_counts_and_sorts_as_a_rollouts_samples_do(fleet, http, models):
    client, version = fleet.client, uuid.uuid4().hex
    client.update_weights(models[1], version)
    tied, mixed = begin(http, n=2), begin(http, n=3)
    for episode, reply in zip(tied["episodes"] + mixed["episodes"], "aaabc", strict=True):
        talk(http, episode, "x", reply)

    def health():
        (row,) = (row for row in http.get("/v1/policy_health").json()["versions"] if row["version"] == version)
        return row["alike_share"], row["scores"]["reward"]

    assert client.record_scores(tied, {"reward": [0.5, 0.5]}) == {"id": tied["group"], "recorded": True, "reason": None}
    assert health() == (None, {"mean": 0.5, "samples": 2, "tied_share": 1})
    for episode in tied["episodes"] + mixed["episodes"][:0:-1]:
        client.end_episode(episode)
    client.record_scores(mixed["episodes"][2], {"style": 7})
    (row,) = archived(http, group=mixed["group"], view="groups")
    assert (row["episodes"], row["scores"]) == ([one["id"] for one in mixed["episodes"][1:]], {"style": [None, 7]})
    with pytest.raises(InvalidRequest, match="2 of this group's 3"):
        client.record_scores(mixed["group"], {"reward": [0, 0, 0]})
    client.end_episode(mixed["episodes"][0])
    for group in (mixed, mixed["group"]):
        with pytest.raises(InvalidRequest, match="2 numbers for 3"):
            client.record_scores(group, {"reward": [0, 0]})
    assert client.record_scores(mixed["group"], {"reward": [0, 1, 2]})["recorded"]
    assert health() == (0.5, {"mean": 0.8, "samples": 5, "tied_share": 0.5})
    (row,) = archived(http, group=mixed["group"], view="groups")
    assert row["episodes"] == [one["id"] for one in mixed["episodes"]]
    assert row["scores"] == {"reward": [0, 1, 2], "style": [None, None, 7]}
    assert [one["id"] for one in archived(http, version=version, view="groups", sort="reward")] == [
        tied["group"],
        mixed["group"],
    ]
    for episode in mixed["episodes"][1:]:
        client.record_scores(episode, {"reward": 0})
    assert health() == (0.5, {"mean": 0.2, "samples": 5, "tied_share": 1})
    worst, best = archived(http, version=version, view="groups", sort="reward")
    assert (worst["id"], len(worst["samples"]), best["scores"]) == (mixed["group"], 3, {"reward": [0.5, 0.5]})
    members = archived(http, group=tied["group"], view="messages")
    assert [(one["index"], one["scores"], len(one["messages"])) for one in members] == [
        (index, {"reward": [0.5]}, 4) for index in range(2)
    ]


def test_an_episode_that_nobody_ends_is_kept(fleet, http):
    episode = begin(http)
    talk(http, episode, "a")
    before = http.get(f"/v1/episodes/{episode['id']}").json()
    fleet.redis.zadd("regatta:episodes", {episode["id"]: 0})
    (found,) = until(lambda: archived(http, episode=episode["id"]))
    assert found["expired"] and (found["messages"], found["trajectories"]) == (
        before["messages"],
        before["trajectories"],
    )


def test_an_agent_reads_nothing_of_the_archive(fleet, http):
    other, own = begin(http), begin(http)
    talk(http, other, "secret")
    http.delete(f"/v1/episodes/{other['id']}")
    assert archived(http, episode=other["id"])
    base = own["base_url"]
    paths = ["episodes", "rollouts", f"episodes/{other['id']}", f"episodes/{other['id']}/log", "%2E%2E/log", "log", ""]
    for url in (*(f"{base}/{path}" for path in paths), base.removesuffix("/v1"), f"{base.removesuffix('v1')}log"):
        assert http.get(url).status_code in (403, 404), url


def test_the_turns_of_a_session_are_listed_together(http):
    session, body = f"{uuid.uuid4()} &a=#", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    replies = [
        http.post("/v1/chat/completions", json=body, headers={"X-Session-ID": session}).json(),
        http.post("/v1/chat/completions", json=body | {"session_id": session}).json(),
    ]
    http.post("/v1/chat/completions", json=body | {"session_id": "another"})
    turns = http.get("/v1/rollouts", params={"session_id": session}).json()["rollouts"]
    assert [(turn["request_id"], turn["session_id"]) for turn in turns] == [(reply["id"], session) for reply in replies]


def test_an_episode_is_stored_once_and_evicted_as_a_rollout_is(fleet, http, path):
    episode = begin(http, n=1)["episodes"][0]
    talk(http, episode, "a")
    http.delete(f"/v1/episodes/{episode['id']}")
    assert archived(http, episode=episode["id"])
    kept = Reader(archive_path(fleet.data_dir)).episode(episode["id"])
    log, reader = EpisodeLog(kept.id, kept.settings.model_dump_json(), kept.entries), Reader(path)
    with closing(Writer(path, 2**18)) as writer:
        for batch in ([], [ended(kept.id)]):
            writer.add([EndedEpisode(task="t", log=log, ended_at=1.0, expired=False, default_policy="tiny")])
            writer.add(batch)
        writer.add([EndedEpisode(task="t", log=log, ended_at=2.0, expired=True, default_policy="tiny")])
        score(writer, kept.settings.group, {"reward": [1]})  # An episode that ends again is still one of its group.
        assert reader.episode(kept.id).entries == kept.entries
        assert listed(reader) == [kept.id] and writer.usage().rollouts == 1
        writer.add([ended(number, length=1000) for number in range(10)])
        with pytest.raises(NotFound, match="evicted the tokens"):
            reader.episode(kept.id)
        assert [one.heading.turns for one in reader.episodes(EpisodeQuery()).rollouts] == [1]
        writer.add([ended(f"large {number}", tags={"a": "b" * 20_000}) for number in range(20)])
        assert not reader.episodes(EpisodeQuery()).rollouts and writer.usage().rollouts == len(listed(reader))
