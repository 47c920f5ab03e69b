"""The archive of a real fleet, through HTTP, the client and the command."""

import json
import sqlite3
import uuid
from contextlib import closing

import httpx
import pytest
from click.testing import CliRunner

from orchestrator import Client
from orchestrator.archive.database import archive_path
from orchestrator.archive.records import EVICTED
from orchestrator.cli.commands import cli
from orchestrator.errors import InvalidRequest, NotFound
from orchestrator.protocol import json_pieces
from tests.api.calls import PROMPT, complete


@pytest.fixture
def mine():
    """Tags that no other test's rollouts have, and that a URL has to escape."""
    return {"test": f"{uuid.uuid4()}: a&b=é/+ %41"}


@pytest.fixture
def client(fleet, http):
    with Client(fleet.redis_url, api_url=str(http.base_url)) as client:
        yield client


def test_a_result_is_listed_as_soon_as_it_has_arrived(client, http, mine):
    handle = client.rollout(PROMPT, n=2, max_tokens=5, temperature=0.5, seed=3, tags=mine)
    result, version = handle.result(), client.status()["version"]
    page = http.get("/v1/rollouts", params={"tag": f"test:{mine['test']}", "policy": "", "after": ""}).json()
    (found,) = page["rollouts"]
    assert page["next"] is None
    assert (result | {"id": handle.id, "tags": mine, "policy": "tiny", "scores": {}}).items() <= found.items()
    wanted = {"temperature": 0.5, "top_p": 1, "seed": 3, "logprobs_mode": "processed_logprobs"}
    assert wanted.items() <= found["settings"].items()
    assert client.read_rollout(handle) == client.read_rollout(result) == found
    assert list(client.list_rollouts(tags=mine, version=version, policy="tiny")) == [found]

    (summary,) = http.get("/v1/rollouts", params={"tag": f"test:{mine['test']}", "view": "summary"}).json()["rollouts"]
    assert [sample["length"] for sample in summary["samples"]] == [len(one["token_ids"]) for one in result["samples"]]
    assert summary["prompt_preview"] == client.decode(PROMPT)


def test_a_list_can_go_on_after_a_rollout_that_has_just_ended(client):
    first, second = (client.rollout_id(client.generate(PROMPT, max_tokens=1)) for _ in range(2))
    assert [found["id"] for found in client.list_rollouts(after=first)] == [second]


def test_a_tag_is_only_ever_text(client, mine):
    texts = ["", " ", "a", "a\0", "a\0b", "%", "_", "a:b", "' OR 1=1 --", '"\\', "é🙂\n", "e\u0301", "é", "1", "01"]
    name = "%'\" é&="
    handles = [client.rollout(PROMPT, max_tokens=1, tags=mine | {name: text}) for text in texts]
    for handle in handles:
        handle.result()
    for handle, text in zip(handles, texts, strict=True):
        (found,) = client.list_rollouts(tags=mine | {name: text})
        assert (found["id"], found["tags"][name]) == (handle.id, text)


def test_text_that_is_not_unicode_is_refused(client):
    with pytest.raises(InvalidRequest, match="tag"):
        client.rollout(PROMPT, tags={"a": "\udcff"})
    for filters in ({"tags": {"a": "\udcff"}}, {"sort": "\udcff"}, {"episode": "\udcff"}):
        with pytest.raises(InvalidRequest):
            client.list_rollouts(**filters)
    with pytest.raises(InvalidRequest):
        client.read_rollout("\udcff")


def test_the_pieces_of_a_text_add_up_to_it(client):
    prompt = client.encode("é, 🙂 <b>")
    result = client.generate(prompt, n=2, max_tokens=40, ignore_eos=True)
    (newest,) = client.list_rollouts(order="newest", limit=1)
    found = client.read_rollout(newest["id"], text=True)
    assert len(found["prompt_pieces"]) == len(prompt)
    assert "".join(found["prompt_pieces"]) == found["prompt"] == client.decode(prompt, skip_special_tokens=False)
    for sample, drawn in zip(found["samples"], result["samples"], strict=True):
        assert len(sample["pieces"]) == 40
        assert "".join(sample["pieces"]) == client.decode(drawn["token_ids"], skip_special_tokens=False, prompt=prompt)
        assert sample["text"] == client.decode(drawn["token_ids"], prompt=prompt)


def test_a_reply_larger_than_a_piece_is_whole(client, mine):
    n = json_pieces.PIECE_ITEMS // 256 + 1
    results = [
        client.generate(PROMPT, n=n, max_tokens=128, ignore_eos=True, tags=mine),
        client.generate([5], tags=mine),
    ]
    assert [found["samples"] for found in client.list_rollouts(tags=mine)] == [one["samples"] for one in results]


@pytest.mark.parametrize("name", ["a/b c?#%", ".."])
def test_a_replys_id_finds_its_rollout(client, http, name):
    (choice,) = complete(http, request_id=name, max_tokens=2)["choices"]
    assert client.read_rollout(name)["id"] == choice["task_id"]


def test_bad_requests_name_their_fault(client, http):
    for query in ("limit=x", "view=all", "version=1&version=2", "tag=step", "step=1", "after=%00"):
        reply = http.get(f"/v1/rollouts?{query}")
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, query.partition("=")[0])
    with pytest.raises(NotFound, match="no rollout 'nothing'"):
        client.read_rollout("nothing")
    with pytest.raises(InvalidRequest, match="tags"):
        client.list_rollouts(tags=["step:1"])


def test_reads_and_the_audit_say_that_tokens_have_been_evicted(fleet, client):
    result = client.generate(PROMPT, max_tokens=3, ignore_eos=True)
    assert not client.read_rollout(result)["tokens_evicted"]
    with closing(sqlite3.connect(archive_path(fleet.data_dir))) as db, db:
        db.execute("UPDATE rollouts SET settings = ?, columns = ? WHERE id = ?", (*EVICTED, result["id"]))
    found = client.read_rollout(result, text=True)
    assert (found["tokens_evicted"], found["prompt_length"], found["samples"][0]["length"]) == (True, len(PROMPT), 3)
    audit = client.audit(last=1)
    assert not audit["passed"] and [(one["reason"], one["tokens"]) for one in audit["skipped"]] == [("evicted", 3)]


def test_the_key_guards_it(fleet, keyed):
    for path in ("/v1/rollouts", "/v1/rollouts/any"):
        assert httpx.get(keyed.url + path, trust_env=False).status_code == 401
    fleet.client.generate(PROMPT, max_tokens=1)
    with Client(fleet.redis_url, api_url=keyed.url, api_key=keyed.key) as client:
        assert len(list(client.list_rollouts(limit=1))) == 1


def test_the_command_writes_the_same_from_the_api_and_from_the_disk(fleet, client, http, mine, monkeypatch):
    monkeypatch.setattr("orchestrator.archive.query.MAX_LIMIT", 2)
    for reward in (2, 0, 3, 1):
        handle = client.rollout("one", max_tokens=3, tags=mine)
        handle.result()
        assert client.record_scores(handle, {"reward": [reward]})["recorded"]
    wanted = list(client.list_rollouts(tags=mine, sort="-reward", limit=3, text=True))
    assert [found["scores"]["reward"] for found in wanted] == [[3], [2], [1]]
    assert wanted[0]["prompt"].endswith("one")

    for source in (f"--api-url={http.base_url}", f"--data-dir={fleet.data_dir}"):
        flags = [source, "--tag", f"test:{mine['test']}", "--sort", "-reward", "--limit", "3"]
        ran = CliRunner().invoke(cli, ["rollouts", *flags], catch_exceptions=False)
        rows = map(json.loads, ran.stdout.splitlines())
        assert [row | {"settings": json.loads(row["settings"])} for row in rows] == wanted
