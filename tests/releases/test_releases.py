"""What an earlier release stored opens whole. record.py made each folder here."""

import base64
import json
import re
import shutil
from pathlib import Path

import pytest

from orchestrator import pad
from orchestrator.archive.database import archive_path
from orchestrator.archive.reader import Reader
from orchestrator.client import Handle
from orchestrator.errors import Conflict, Unavailable
from orchestrator.store.versions import FORMAT
from tests.chaos.trajectories import as_result, turns_of
from tests.checks import PROMPT, labels, largest_gap
from tests.experts import chosen, expected_rows
from tests.logs import log_of, samples_in
from tests.releases.record import REGEX, TOKENS, take_turn, write_adapters, write_versions
from tests.releases.record_experts import MIXTURE
from tests.stack import until

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("format-*/seen.json"))
WRITERS = {
    "string": lambda redis, key, value: redis.set(key, value),
    "hash": lambda redis, key, value: redis.hset(key, mapping=value),
    "list": lambda redis, key, value: redis.rpush(key, *value),
    "set": lambda redis, key, value: redis.sadd(key, *value),
    "zset": lambda redis, key, value: redis.zadd(key, value),
}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, stack):
    shutil.copytree(request.param / "store", stack.data_dir / "store")
    stack.model = "/models/0"
    return request.param


def read(release, name):
    def unpack(fields):
        return base64.b64decode(fields["base64"]) if "base64" in fields else fields

    return json.loads((release / name).read_text(), object_hook=unpack)


def restore_redis(stack, release):
    for key, (kind, value) in read(release, "redis.json").items():
        WRITERS[kind](stack.redis, key, value)


def has_all(read_now, seen):
    """Later releases add fields."""
    if isinstance(seen, dict):
        return all(has_all(read_now[name], value) for name, value in seen.items())
    if isinstance(seen, list):
        return len(read_now) == len(seen) and all(map(has_all, read_now, seen))
    return read_now == seen


def test_a_run_goes_on_from_its_redis_and_its_store(stack, release, tmp_path):
    client, seen = stack.client, read(release, "seen.json")
    restore_redis(stack, release)
    if release.name < "format-5":
        with pytest.raises(Unavailable):  # Redis still has the tokenizer files as the model came with them.
            client.text()
    saved = samples_in(log_of(client, seen["begun"]), 2)
    expiring = stack.redis.keys("regatta:episode:*") + stack.redis.keys("regatta:episode_log:*")
    for key in expiring if release.name < "format-6" else ():
        stack.redis.expire(key, 900)
    stack.start()
    assert all(stack.redis.ttl(key) == -1 for key in expiring)
    assert "episode" not in seen or has_all(client.read_episode(seen["episode"]), seen["episode"])

    assert client.status()["pause_mode"] == "keep"
    assert (client.versions(), client.operations()) == (seen["versions"], seen["operations"])
    client.resume()
    finished, begun, queued = (Handle(client, seen[name], 60).result() for name in ("finished", "begun", "queued"))
    assert finished == seen["result"] | {"id": seen["finished"]}
    samples = begun["samples"] + queued["samples"]
    assert [labels(sample) for sample in samples] == [["0", "step-1"], ["0", "step-1"], ["step-1"]]
    assert [len(sample["token_ids"]) for sample in samples] == [TOKENS] * 3
    for before, after in zip(saved, begun["samples"], strict=True):
        assert 0 < len(before["token_ids"]) < TOKENS
        assert after["token_ids"][: len(before["token_ids"])] == before["token_ids"]
    versions = write_versions(tmp_path)
    assert max(largest_gap(begun, versions), largest_gap(queued, versions)) < 1e-3

    check_archived(stack, seen["begun"], begun)
    check_archived(stack, seen["queued"], queued)
    if unarchived := seen.get("unarchived"):
        check_archived(stack, unarchived["id"], unarchived["result"], {"task": "8"})
        whole = client.continue_rollout(unarchived["result"])
        assert len(whole["samples"][0]["token_ids"]) == TOKENS and largest_gap(whole, versions) < 1e-3
    if "continued" in seen:
        whole = Handle(client, seen["continued"], 60).result()
        assert labels(whole["samples"][0]) == ["0", "step-1"] and largest_gap(whole, versions) < 1e-3
        check_archived(stack, whole["id"], whole)
        assert Handle(client, seen["stock"], 60).result()["samples"][0]["token_ids"]

    assert client.status()["policies"][1:] == seen.get("policies", [])
    if "policies" in seen:
        client.resume(policy="lora")
        parked, pinned = (Handle(client, seen[name], 60).result() for name in ("parked", "pinned"))
        spans = [result["samples"][0]["weight_versions"] for result in (parked, pinned)]
        whole = {"version": "1", "start": 0, "end": TOKENS}
        assert spans == [[whole | {"run": 1}], [whole]]
        assert [len(mask) for mask in parked["samples"][0]["sampling_mask"]] == [3] * TOKENS
        adapters = write_adapters(tmp_path, versions["0"])
        assert max(largest_gap(parked, adapters), largest_gap(pinned, adapters)) < 1e-3
    if "episode" in seen:
        (sample,) = Handle(client, seen["constrained"], 60).result()["samples"]
        assert labels(sample) == ["0", "step-1"] and re.fullmatch(REGEX, client.decode(sample["token_ids"]))
        check_that_the_episode_goes_on(stack, seen, versions)


@pytest.mark.parametrize("release", [Path(__file__).parent / "format-4"], indirect=True)
def test_an_abort_by_tag_finds_the_rollouts_that_an_earlier_release_queued(stack, release):
    restore_redis(stack, release)
    stack.start(workers=0)
    assert stack.client.abort(tags={"task": "6"})["aborted"] == 0
    (turn,) = stack.client.abort(tags={"task": "7"})["req_ids"]
    assert Handle(stack.client, turn, 60).result()["samples"][0]["finish_reason"] == "abort"


def check_archived(stack, task_id, result, tags=None):
    assert stack.client.record_scores(task_id, {"reward": [1] * len(result["samples"])})["recorded"]
    rollout = Reader(archive_path(stack.data_dir)).get(task_id).rollout
    assert [one.tokens.logprobs.tolist() for one in rollout.samples] == [one["logprobs"] for one in result["samples"]]
    assert rollout.tags == (tags or {})


def check_that_the_episode_goes_on(stack, seen, versions):
    """Its agent repeats the turn whose API died."""
    episode = seen["episode"]
    until(lambda: not stack.client.read_episode(episode)["running_turns"])
    repeated = take_turn(
        stack.start_api(), seen.get("episode_path", f"/v1/episodes/{episode['id']}/v1"), seen["messages"], 4
    )
    ended = stack.client.end_episode(episode)
    (before,), (main, unanswered) = episode["trajectories"], ended["trajectories"]
    assert main["token_ids"][: len(before["token_ids"])] == before["token_ids"]
    assert [turn["task_id"] for turn in main["turns"]] == [before["turns"][0]["task_id"], repeated["task_id"]]
    assert ended["messages"] == [*seen["messages"], ended["messages"][-1]] == main["messages"]
    assert (unanswered["branched"], sum(unanswered["loss_mask"])) == ("unanswered", 0)
    assert [turn["end"] - turn["start"] for turn in unanswered["turns"]] == [TOKENS]
    assert labels(unanswered) == ["0", "step-1"]
    assert max(largest_gap(as_result(*turn), versions) for turn in turns_of(ended)) < 1e-3
    assert pad([ended]).temperatures[0, main["turns"][-1]["start"]] == main["turns"][-1]["sampling"]["temperature"]

    until(lambda: not stack.redis.exists("regatta:backlog"))
    stack.redis.delete(*stack.redis.keys(f"regatta:*:{episode['id']}"))
    assert stack.client.read_episode(episode) == ended


@pytest.mark.parametrize(
    "release", sorted(Path(__file__).parent.glob("experts-*")), ids=lambda folder: folder.name, indirect=True
)
def test_routed_experts_go_on(stack, release, tmp_path):
    client, seen, versions = stack.client, read(release, "seen.json"), write_versions(tmp_path, **MIXTURE)
    restore_redis(stack, release)
    stack.start(kernels="portable")
    assert has_all(client.read_episode(seen["episode"]), seen["episode"])
    client.resume()
    for sample in Handle(client, seen["begun"], 60).result()["samples"]:
        assert labels(sample) == ["0", "step-1"]
        assert sample["routed_experts"] == expected_rows(versions, PROMPT, sample, 2)
    take_turn(stack.start_api(), seen["episode_path"], seen["messages"], 4)
    trajectory = client.end_episode(seen["episode"])["trajectories"][1]
    saved, end = (turn["end"] - 1 for turn in trajectory["turns"])
    old, new = (chosen(folder, trajectory["token_ids"]).tolist() for folder in versions.values())
    assert trajectory["routed_experts"][: end - 2] == old[2:saved] + new[saved:end]


# Redis format 4 came with no new format of the store.
@pytest.mark.parametrize("release", RELEASES[:3], ids=lambda folder: folder.name, indirect=True)
def test_a_store_alone_brings_back_its_versions_and_its_pause(stack, release, tmp_path):
    client, versions = stack.start().client, write_versions(tmp_path)
    assert client.status()["pause_mode"] == "keep"
    assert client.versions() == read(release, "seen.json")["versions"]
    assert json.loads((stack.data_dir / "store/store.json").read_text())["format"] == FORMAT
    default = client.status()["policies"][0]
    assert (default["policy"], default["version"], default["run"]) == (stack.model, "step-1", 0)
    with pytest.raises(Conflict):
        client.update_weights(versions["0"], "step-1")

    client.resume()
    latest = client.generate(PROMPT, max_tokens=4)
    client.rollback()
    first = client.generate(PROMPT, max_tokens=4)
    assert [labels(result["samples"][0]) for result in (latest, first)] == [["step-1"], ["0"]]
    assert max(largest_gap(latest, versions), largest_gap(first, versions)) < 1e-3
