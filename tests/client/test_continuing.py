"""An aborted sample that is continued ends as it would have."""

import asyncio
import copy
import json
import signal
import threading

import pytest

from orchestrator import Client, pad
from orchestrator.errors import InvalidRequest
from orchestrator.ledger import records
from orchestrator.ledger.results import is_packed
from tests.checks import PROMPT, await_progress, labels, largest_gap, open_rollouts, start, without_id
from tests.logs import log_of
from tests.stack import until

EVERYTHING = {
    "n": 3,
    "temperature": 0.9,
    "top_p": 0.95,
    "logprobs": 2,
    "prompt_logprobs": 1,
    "return_sampling_mask": True,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.3,
    "repetition_penalty": 1.2,
}


def never_begun(client, **sampling):
    with client.paused():
        handle = client.rollout(PROMPT, **sampling)
        handle.cancel()
        return handle.result(60)


def aborted_midway(fleet, handle):
    await_progress(fleet.client, handle)
    handle.cancel()
    return handle.result(60)


def cut(sample, length):
    """The sample as an abort after `length` tokens leaves it."""
    lists = {name: sample[name][:length] for name in ("token_ids", "logprobs", "top_logprobs", "sampling_mask")}
    spans = [sample["weight_versions"][0] | {"end": length}] if length else []
    return lists | {"weight_versions": spans, "finish_reason": "abort", "stop_reason": None}


def test_a_rollout_without_a_seed_goes_on_twice_from_json_alone(fleet):
    client = fleet.client
    fleet.steer("slow")
    handle = start(client, max_tokens=200, **EVERYTHING)
    first = aborted_midway(fleet, handle)
    fleet.redis.delete(records.key(handle.id))
    kept = copy.deepcopy(first)
    with Client(fleet.redis_url) as other:
        going = other.rollout(continues=first)
        await_progress(client, going)
        client.fleet.evict(client.status()["workers"][0]["id"], crashed=False)  # It also moves to a new claim.
        await_progress(client, going)
        assert client.abort([handle.id])["aborted"] == 1
        second = going.result(60)
    assert first == kept
    assert handle.id == first["id"] == going.id == second["id"]
    for before, after in zip(first["samples"], second["samples"], strict=True):
        assert 0 < len(before["token_ids"]) < len(after["token_ids"]) < 200
    fleet.steer("slow", on=False)
    whole = start(client, max_tokens=200, seed=first["continuation"]["seed"], **EVERYTHING).result(60)
    assert "continuation" not in whole
    assert client.continue_rollout(json.loads(json.dumps(second))) == whole | {"id": handle.id}
    assert client.continue_rollout(whole) == whole == client.rollout(continues=whole).result()


def test_the_archive_has_one_whole_row_that_takes_the_scores(fleet, http, models):
    client, tags = fleet.client, {"test": "one whole row"}
    fleet.steer("slow")
    stub = aborted_midway(fleet, start(client, n=2, max_tokens=120, tags=tags))
    fleet.steer("slow", on=False)
    client.update_weights(models[1])
    whole = client.continue_rollout(stub)
    with Client(fleet.redis_url) as other:
        assert other.record_scores(json.loads(json.dumps(whole)), {"reward": [1, 0]})["recorded"]
    (row,) = client.list_rollouts(tags=tags)
    assert row == client.read_rollout(whole)
    assert (row["id"], row["samples"], row["scores"]) == (stub["id"], whole["samples"], {"reward": [1, 0]})
    assert (row["request_id"], row["settings"]["seed"]) == (None, stub["continuation"]["seed"])
    assert not list(client.list_rollouts(tags=tags, finish_reason="abort"))
    audit = client.audit(last=1)
    assert (audit["passed"], audit["checked"]["tokens"]) == (True, 240)


def test_a_result_that_an_earlier_release_gave_goes_on_as_a_new_rollout(fleet):
    asked = EVERYTHING | {"seed": 2, "max_tokens": 8, "ignore_eos": True, "max_version_lag": 0}
    whole = without_id(fleet.client.generate(PROMPT, **asked))
    saved = whole | {"samples": [cut(sample, 3) for sample in whole["samples"]], "continuation": asked}
    handle = fleet.client.rollout(continues=saved)
    assert handle.result(60) == whole | {"id": handle.id}


def test_every_cut_gives_the_same_samples_with_stop_strings_and_min_tokens(fleet):
    client = fleet.client
    asked = EVERYTHING | {"n": 5, "seed": 4, "max_tokens": 12, "repetition_includes_prompt": False}
    asked |= {"min_tokens": 5, "stop_token_ids": list(range(3, 300, 25))}
    texts = (
        (index, client.decode(ids[4:8]), len(client.decode(ids[4:8])) > len(client.decode(ids[7:8])))
        for index, ids in enumerate(sample["token_ids"] for sample in client.generate(PROMPT, **asked)["samples"])
        if len(ids) > 8
    )
    index, stop = next((index, text) for index, text, spans_tokens in texts if spans_tokens)
    whole, empty = client.generate(PROMPT, stop=stop, **asked), never_begun(client, stop=stop, **asked)
    whole["id"] = empty["id"]
    assert whole["samples"][index]["stop_reason"] == stop
    assert empty["prompt_logprobs"] is None and empty["samples"][0]["sampling_mask"] == []
    assert client.continue_rollout(empty) == whole
    for length in range(1, 12):
        samples = [cut(one, length) if length < len(one["token_ids"]) else one for one in whole["samples"]]
        assert client.continue_rollout(empty | whole | {"samples": samples}) == whole
    zero, one, two, three, four = whole["samples"]
    mixed = empty | {"samples": [cut(zero, 0), one, cut(two, 0), cut(three, 0), cut(four, 3)]}
    assert asyncio.run(client.aio.continue_rollout(mixed)) == whole


def test_a_packed_result_goes_on_and_its_lag_counts_from_its_first_token(fleet, models):
    client, old = fleet.client, fleet.client.status()["version"]
    fleet.steer("slow")
    handle = start(client, stream=True, n=8, logprobs=128, max_tokens=150, max_version_lag=1)
    until(lambda: sum(map(len, log_of(client, handle.id))) > 250_000)
    handle.cancel()
    fleet.steer("slow", on=False)
    stub = handle.result(60)
    record = client.tickets.record(handle.id)
    assert is_packed(record)
    with pytest.raises(InvalidRequest, match="still packed"):
        client.continue_rollout(record["result"])

    new = client.update_weights(models[1])["version"]
    whole = client.continue_rollout(stub)
    assert [(labels(one), len(one["top_logprobs"])) for one in whole["samples"]] == [([old, new], 150)] * 8
    assert largest_gap(whole, {old: models[0], new: models[1]}) < 1e-3

    with client.paused():
        second = client.rollout(continues=stub)
        second.cancel()
    client.update_weights(models[2])
    stale = client.continue_rollout(second.result(60))
    assert stale["samples"] == [sample | {"stop_reason": "stale"} for sample in stub["samples"]]
    assert "continuation" not in stale and client.continue_rollout(stale) == stale


def test_ctrl_c_and_cancelling_end_the_rollout(fleet):
    client = fleet.client
    fleet.steer("slow")
    result = aborted_midway(fleet, start(client, n=2))
    client.pause("keep")

    def await_sending():
        until(lambda: open_rollouts(client))

    def interrupt():
        await_sending()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    async def cancel():
        going = asyncio.create_task(client.aio.continue_rollout(result))
        await asyncio.to_thread(await_sending)
        going.cancel()
        await going

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        client.continue_rollout(result)
    assert not open_rollouts(client)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel())
    until(lambda: not open_rollouts(client))


def test_what_cannot_be_continued_is_refused_and_leaves_nothing(fleet):
    asked = EVERYTHING | {"n": 2, "max_tokens": 4, "ignore_eos": True}
    whole = fleet.client.generate(PROMPT, **asked)
    sample = cut(whole["samples"][0], 2)
    result = never_begun(fleet.client, **asked) | whole | {"samples": [sample, sample]}

    def edited(**fields):
        return result | {"samples": [sample | fields, sample]}

    logs = set(fleet.redis.keys("regatta:log:*"))
    for wrong, cause in [
        ([result], "not a list"),
        (sample, "whole result"),
        (result | {"continuation": None}, "no `continuation`"),
        (result | {"prompt_token_ids": None}, "put the prompt's ids back"),
        (result | {"prompt_logprobs": None}, "lacks its prompt_logprobs"),
        (result | {"samples": [sample]}, "keep them all"),
        (result | {"id": 7}, "id"),
        (edited(logprobs=None), "logprobs: must have one entry for each token"),
        (edited(logprobs=[None, -1.0]), "finite"),
        (edited(token_ids=[1, 2, 3]), "token_ids: must have one entry for each token"),
        (edited(token_ids=[1, 10**6]), "outside the vocabulary"),
        (edited(token_ids=[1, -1]), "outside the vocabulary"),
        (edited(top_logprobs=[]), "top_logprobs: must have one entry"),
        (edited(sampling_mask=[[2, 1], [1]]), "ascending"),
        (edited(weight_versions=[{"version": "0", "start": 1, "end": 2}]), "cover each token once"),
        (result | {"continuation": result["continuation"] | {"weight_version": "never"}}, "not pinned"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            fleet.client.continue_rollout(wrong)
    assert set(fleet.redis.keys("regatta:log:*")) <= logs
    with pytest.raises(InvalidRequest, match="keeps its prompt and settings"):
        fleet.client.rollout(continues=result, temperature=0)


def test_a_result_goes_on_with_its_own_policy_and_its_own_runs_pin(fleet, models):
    asked = {"max_tokens": 6, "seed": 1, "ignore_eos": True, "top_k": 4, "return_sampling_mask": True}
    with Client(fleet.redis_url, policy="continued") as bound:
        bound.update_weights(models[1], "step")
        try:
            bound.pin("step")
            pinned, newest = (never_begun(bound, weight_version=label, **asked) for label in ("step", None))
            whole = bound.continue_rollout(pinned)
            bound.take_over()
            bound.update_weights(models[2], "step")
            half = {"samples": [cut(whole["samples"][0], 3)]}
            assert fleet.client.continue_rollout(pinned | half) == whole
            mixed = fleet.client.continue_rollout(newest | half)
            default = bound.continue_rollout(never_begun(fleet.client, **asked))
            assert default["samples"] == fleet.client.generate(PROMPT, **asked)["samples"]
        finally:
            bound.drop_policy("continued")
    spans = [{"version": "step", "start": 0, "end": 3}, {"version": "step", "start": 3, "end": 6, "run": 1}]
    assert mixed["samples"][0]["weight_versions"] == spans
    assert pad([mixed]).runs[0, len(PROMPT) :].tolist() == [0, 0, 0, 1, 1, 1]
