"""Audits of a fleet whose worker has room for three copies of the weights."""

import json
import signal
import sqlite3
import uuid
from collections import deque
from contextlib import closing
from itertools import cycle
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file

from orchestrator.archive.database import archive_path
from orchestrator.client import Client
from orchestrator.client.overview import overview
from orchestrator.coordinator.audit.findings import Skip
from orchestrator.coordinator.audit.pins import stored_version
from orchestrator.coordinator.audit.spans import VersionName
from orchestrator.errors import Conflict, InvalidRequest
from orchestrator.protocol.operations import AUDIT, GENERATE, UPDATE_WEIGHTS, WAKEUP
from orchestrator.store.journal import Journal
from tests.checks import PROMPT, await_progress
from tests.cli import test_commands as commands
from tests.deltas import save_slime_delta, stepped
from tests.stack import Stack, until

COORDINATOR = {"served_model_name": "tiny", "keep_versions": 3, "lease": 120}
"""The long lease keeps a slow machine from fencing a worker or deposing the coordinator in the middle of an audit."""
DIGITS = {"structured_outputs": {"regex": "[0-9]{50}"}}


@pytest.fixture(scope="module")
def _fleet(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("audit"), models[0]) as stack:
        room = int(3.5 * (models[0] / "model.safetensors").stat().st_size)
        yield stack.start(coordinator=COORDINATOR | {"logprobs_mode": "tempered_logprobs"}, weights_memory=room)


@pytest.fixture
def fleet(_fleet, models, request):
    """It serves `models[0]` as `fleet.label`, which has drawn nothing yet. An audit must leave nothing behind."""
    _fleet.reset()
    _fleet.client.update_weights(models[2])
    _fleet.label = _fleet.client.update_weights(models[0], request.node.name)["version"]
    yield _fleet
    _fleet.reset_faults()
    until(lambda: not (state(_fleet).temporary_pin or state(_fleet).staging or _fleet.redis.zcard("regatta:open")))
    for pin in _fleet.client.status()["policies"][0]["pins"]:
        _fleet.client.unpin(**pin)


def state(fleet):
    return fleet.client.fleet.state()


def draw(fleet, **fields):
    handle = fleet.client.rollout(PROMPT, **{"n": 2, "max_tokens": 6, "ignore_eos": True} | fields)
    handle.result()
    until(lambda: not fleet.client.status()["archive"]["backlog"])
    return handle.id


def skips(result):
    return {skipped["reason"]: skipped["tokens"] for skipped in result["skipped"]}


def assert_exact(result, tokens):
    assert (result["passed"], result["checked"]["tokens"], result["largest_difference"]) == (True, tokens, 0.0), result


def held_audit(fleet):
    """An audit that has its version loaded, and whose 12 tokens wait for their grammar until the fault is reset."""
    fleet.steer("hold_compile")
    audit = fleet.client.submit(AUDIT, {"version": fleet.label})
    until(lambda: fleet.redis.scard("regatta:begun") == 2)
    return audit


def frozen_audit(fleet):
    """An audit of 12 tokens whose rollouts are inside the engine, which is paused."""
    draw(fleet, **DIGITS)
    audit = held_audit(fleet)
    fleet.client.pause("keep")
    fleet.reset_faults()
    until(lambda: fleet.total("waiting") == 2)
    return audit


def kill_coordinator(fleet):
    """Its lease is ended too, so that the next coordinator need not wait for that."""
    fleet.coordinator.destroy()
    fleet.redis.delete("regatta:leader")


def edit_archive(fleet, rollout_id, column, edit):
    with closing(sqlite3.connect(archive_path(fleet.data_dir), timeout=30)) as db, db:
        (old,) = db.execute(f"SELECT {column} FROM rollouts WHERE id = ?", (rollout_id,)).fetchone()
        db.execute(f"UPDATE rollouts SET {column} = ? WHERE id = ?", (edit(old), rollout_id))


def test_every_kind_of_sample_is_checked_or_skipped_for_a_reason(fleet, models, adapters):
    client, settings = fleet.client, {"temperature": 0.7, "top_p": 0.8, "frequency_penalty": 0.5, "min_tokens": 3}
    draw(fleet)
    client.update_weights(models[1])
    draw(fleet, **settings, **DIGITS, logprobs_mode="processed_logprobs")

    fleet.steer("slow")
    handle = client.rollout(PROMPT, max_tokens=400, ignore_eos=True, **settings)
    for model, kv_cache in ((models[2], "recompute"), (models[0], "keep"), (None, None)):
        await_progress(client, handle)
        client.update_weights(model, kv_cache=kv_cache) if model else handle.cancel()
    fleet.reset_faults()
    _, _, stale = handle.result()["samples"][0]["weight_versions"]
    client.continue_rollout(handle.result())
    client.update_weights(adapters[0], "1", policy="side")
    draw(fleet, policy="side", **settings)
    client.pause(policy="side")

    result = client.audit(last=5)
    assert skips(result) == {"not_kept": 12, "stale_kv": stale["end"] - stale["start"]}
    assert_exact(result, 12 + 12 + 400 - skips(result)["stale_kv"])
    assert (result["checked"]["rollouts"], result["tolerance"], result["worst"]) == (3, 0, None)
    assert [found["reloaded"] for found in result["versions"]] == [True] * 4
    assert_exact(client.audit(policy="default", last=1), 400 - skips(result)["stale_kv"])
    assert_exact(client.audit(last=1), 12)  # The audits' own rollouts were not archived.
    assert client.status()["policies"][1]["paused"]
    client.drop_policy("side")
    client.update_weights(adapters[1], "1", policy="side")
    assert skips(client.audit(policy="side")) == {"not_kept": 12}
    client.drop_policy("side")


def test_turns_deltas_and_two_runs_with_one_label_over_http(fleet, models, tmp_path):
    client, http, served = fleet.client, fleet.start_api(), load_file(models[0] / "model.safetensors")
    delta = save_slime_delta(served, stepped(served, 1), tmp_path, 1, base=fleet.label)
    client.update_weights(delta, "twice")
    draw(fleet, logit_bias={7: 3}, allowed_token_ids=list(range(50)), min_p=0.1)
    run = client.take_over()["run"]
    client.update_weights(models[1], "twice")
    # The turns' prompts are long enough to share a block in the archive.
    chat = {"messages": [{"role": "user", "content": "Hi " * 90}], "max_tokens": 5, "ignore_eos": True, "top_k": 9}
    url = http.post("/v1/episodes").json()["base_url"]
    for _ in range(2):
        reply = http.post(f"{url}/chat/completions", json=chat).json()
        chat["messages"] += [reply["choices"][0]["message"], {"role": "user", "content": "More"}]

    result = http.post("/v1/audit", json={"version": "twice"}).json()["result"]
    assert_exact(result, 12 + 10)
    assert [found["run"] for found in result["versions"]] == [run, run - 1]
    assert_exact(http.post(f"/v1/audit?version=twice&run={run - 1}&policy=default&last=1").json()["result"], 12)
    for bad in ("last=0", "last=many", "version=", "tolerance=-1", "patience=nan", "lats=3"):
        reply = http.post(f"/v1/audit?{bad}")
        assert reply.status_code == 400 and bad.partition("=")[0] in reply.json()["error_message"]
    http.process.stop()


def test_wrong_weights_under_the_label_that_is_still_served_are_found(fleet, models):
    (fleet.workers[0].steering / "wrong_weights").symlink_to(models[2])
    label = fleet.client.update_weights(models[1], "wrong")["version"]
    fleet.reset_faults()
    draw(fleet)
    result = fleet.client.audit(label)
    assert (result["passed"], result["different"]["tokens"], result["worst"]["version"]) == (False, 12, label)
    assert result["largest_difference"] == abs(result["worst"]["archived"] - result["worst"]["rescored"]) > 0.1
    draw(fleet, top_k=1, logprobs_mode="processed_logprobs")
    status, output, _ = commands.run(fleet, "audit", "--version", label, "--tolerance", 100)
    assert status == 1 and "could not have been drawn" in output and "difference is infinite" in output


def test_the_command_finds_one_changed_bit(fleet):
    rollout_id = draw(fleet)
    assert commands.run(fleet, "audit", "--last", 1)[0] == 0
    edit_archive(fleet, rollout_id, "columns", lambda old: old[:-8] + bytes([old[-8] ^ 1]) + old[-7:])
    status, output, _ = commands.run(fleet, "audit", "--version", fleet.label)
    assert status == 1 and f"rollout {rollout_id}, sample 1" in output and "position 5" in output
    assert "FAILED: 1 of 12 tokens" in output
    assert overview(fleet.client)["operations"][0]["details"].endswith("FAILED: 1 of 12 tokens differ")
    assert fleet.client.audit(fleet.label, tolerance=1e-12)["passed"]


def test_an_audit_that_checks_nothing_fails(fleet):
    status, output, _ = commands.run(fleet, "audit", "--version", "nope")
    assert (status, output) == (1, "FAILED: nothing was checked, since the archive has no tokens of version 'nope'.\n")
    assert overview(fleet.client)["operations"][0]["details"] == "version nope, FAILED: nothing was checked"
    edit_archive(fleet, draw(fleet), "heading", lambda old: old.replace('"float32"', '"bfloat16"'))
    result = fleet.client.audit(fleet.label)
    assert (result["passed"], result["largest_difference"], skips(result)) == (False, None, {"arithmetic": 12})
    rescore = {"prompt_length": 1, "last_token_id": 5, "arithmetic": "bfloat16"}
    question = {"prompt_token_ids": [4], "max_tokens": 1, "prompt_logprobs": 0, "rescore": rescore}
    with pytest.raises(InvalidRequest, match="no worker computes in bfloat16"):
        fleet.client.submit(GENERATE, question).result()


def test_a_version_that_does_not_fit_is_skipped_and_one_in_memory_is_used(fleet, models):
    client = fleet.client
    draw(fleet)
    pinned = client.update_weights(models[1])["version"]
    client.pin(pinned)
    draw(fleet)
    result = client.audit(last=2)
    assert_exact(result, 12)
    assert skips(result) == {"no_room": 12} and "--weights-memory" in result["skipped"][0]["detail"]
    assert [(found["version"], found["reloaded"]) for found in result["versions"]] == [(pinned, False)]
    assert [pin["version"] for pin in client.status()["policies"][0]["pins"]] == [pinned]


def test_a_temporary_pin_outlasts_updates_that_fit_and_gives_way_to_a_pin_that_does_not(fleet, models):
    draw(fleet, **DIGITS)
    audit = held_audit(fleet)
    pin = state(fleet).temporary_pin
    served = fleet.client.update_weights(models[1])["version"]
    assert state(fleet).temporary_pin == pin
    assert Journal(fleet.data_dir / "store").load().temporary_pin is None
    fleet.client.pin(served)
    assert [one["version"] for one in fleet.client.status()["policies"][0]["pins"]] == [served]
    fleet.reset_faults()
    assert skips(audit.result()) == {"no_room": 12}


def test_a_load_that_takes_long_gives_way_to_an_update(fleet, models):
    draw(fleet)
    fleet.steer("hold_load")
    audit = fleet.client.submit(AUDIT, {"last": 1})
    until(lambda: state(fleet).staging)
    update = fleet.client.submit(UPDATE_WEIGHTS, {"model_path": str(models[1])})
    until(lambda: (staging := state(fleet).staging) and staging.operation == update.id)
    fleet.reset_faults()
    assert update.result()["changed"]
    assert_exact(audit.result(), 12)


def relabel(fleet, label):
    """Update during an audit's load. This kind of update reads nothing, so `hold_load` does not hold it."""
    until(lambda: (staging := state(fleet).staging) and staging.kind == "audit")
    fleet.client.submit(UPDATE_WEIGHTS, {"relabel": True, "version": label}).result()


def test_updates_that_leave_no_time_for_a_load_are_named_and_loaded_weights_are_still_checked(fleet, models):
    client = fleet.client
    draw(fleet)
    client.update_weights(models[1])
    fleet.steer("hold_load")
    audit = client.submit(AUDIT, {"last": 1, "patience": 0})
    relabel(fleet, "first")
    relabel(fleet, "second")
    assert skips(audit.result()) == {"busy": 12}

    draw(fleet)
    audit = client.submit(AUDIT, {"last": 1})
    relabel(fleet, "third")
    assert_exact(audit.result(), 12)
    assert not audit.result()["versions"][0]["reloaded"]


def test_pins_and_kept_adapters_are_checked_while_an_update_always_waits(fleet, models, adapters):
    client = fleet.client
    client.pin(fleet.label)
    draw(fleet)
    client.update_weights(adapters[0], policy="busy")
    draw(fleet, policy="busy")
    client.update_weights(adapters[1], policy="busy")
    updates = deque(client.submit(UPDATE_WEIGHTS, {"model_path": str(model)}) for model in models[1:3])
    audit, sources = client.submit(AUDIT, {"last": 2, "patience": 600}), cycle(models[1:3])
    while client.operation(audit.id)["state"] in ("PENDING", "STARTED"):
        updates.append(client.submit(UPDATE_WEIGHTS, {"model_path": str(next(sources))}))
        assert updates.popleft().result()["changed"]
    assert all(update.result()["changed"] for update in updates)
    assert_exact(audit.result(), 24)
    client.drop_policy("busy")


def test_a_version_that_updates_push_out_of_the_store_is_skipped_because_of_them(fleet, models):
    draw(fleet)
    fleet.client.update_weights(models[1])
    fleet.steer("hold_load")
    audit = fleet.client.submit(AUDIT, {"last": 1, "patience": 600})
    relabel(fleet, "fourth")
    relabel(fleet, "fifth")
    assert skips(audit.result()) == {"busy": 12}


def test_a_wake_up_does_not_wait_for_an_audits_load(fleet):
    draw(fleet)
    fleet.steer("hold_load")
    audit = fleet.client.submit(AUDIT, {"last": 1})
    until(lambda: any(worker.loading for worker in fleet.client.fleet.snapshot().workers))
    wake = fleet.client.submit(WAKEUP, {"timeout": 600})
    assert not wake.result(timeout=30)["asleep"]
    fleet.reset_faults()
    assert_exact(audit.result(), 12)


def test_an_engine_that_gives_no_scores_is_not_asked_for_ever(fleet):
    draw(fleet)
    fleet.steer("no_scores")
    assert skips(fleet.client.audit(last=1, timeout=60)) == {"refused": 12}


def test_a_long_audit_shows_its_progress(fleet):
    draw(fleet, **DIGITS)
    draw(fleet)
    fleet.steer("hold_compile")

    def release(progress):
        if str(progress) == "audit: 12 of 24 tokens checked or skipped":
            fleet.reset_faults()

    with Client(fleet.redis_url, on_progress=release) as client:
        assert_exact(client.audit(last=2, timeout=60), 24)


@pytest.mark.parametrize("has_room", [True, False])
def test_a_damaged_version_fails_an_audit_whose_other_tokens_match(fleet, models, has_room):
    client = fleet.client
    draw(fleet)
    (stored,) = (fleet.data_dir / "store").rglob(f"{state(fleet).version.folder}/*.safetensors")
    later = client.update_weights(models[1])["version"]
    if not has_room:
        client.pin(later)
    draw(fleet)
    whole = stored.read_bytes()
    stored.write_bytes(whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:])
    result = client.audit(last=2)
    status, output, _ = commands.run(fleet, "audit", "--last", 2)
    stored.write_bytes(whole)
    assert (result["passed"], result["checked"]["tokens"], skips(result)) == (False, 12, {"load_failed": 12})
    assert status == 1 and f"FAILED: version {fleet.label}" in output


def test_a_version_that_was_never_published_is_a_fault(fleet):
    store = fleet.data_dir / "store"
    leader = SimpleNamespace(journal=Journal(store), fleet=fleet.client.fleet)
    for _ in range(COORDINATOR["keep_versions"]):
        fleet.client.submit(UPDATE_WEIGHTS, {"relabel": True, "version": uuid.uuid4().hex}).result()
    run = state(fleet).version.run
    for label, reason in ((fleet.label, "not_kept"), ("made up", "never_published")):
        with pytest.raises(Skip) as skip:
            stored_version(leader, state(fleet), VersionName("tiny", label, run, "", state(fleet).store_id))
        assert skip.value.reason == reason


def test_a_fleet_that_cannot_score_is_left_as_it_is(fleet):
    client = fleet.client
    draw(fleet)
    (stored,) = (fleet.data_dir / "store").rglob(f"{state(fleet).version.folder}/*.safetensors")
    whole = stored.read_bytes()
    stored.write_bytes(whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:])
    result = client.audit(last=1)
    stored.write_bytes(whole)
    assert skips(result) == {"load_failed": 12} and "checksum" in result["skipped"][0]["detail"]
    client.pause()
    status, output, errors = commands.run(fleet, "audit", "--last", 1, "--patience", 0, "--json")
    assert (status, skips(json.loads(output))) == (1, {"paused": 12}) and "resume" in errors
    client.sleep()
    assert skips(client.audit(last=1, patience=0)) == {"asleep": 12}
    assert state(fleet).pause and state(fleet).asleep


@pytest.mark.parametrize("interruption", ["abort", "sleep"])
def test_an_audit_goes_on_after_an_abort_or_a_sleep_and_the_engine_lives(fleet, interruption):
    client, audit, (worker,) = fleet.client, frozen_audit(fleet), fleet.await_workers(1)
    client.sleep() if interruption == "sleep" else client.abort(abort_all=True)
    client.wakeup()
    client.resume()
    assert_exact(audit.result(), 12)
    assert fleet.await_workers(1)[0]["pid"] == worker["pid"]


def test_an_audit_that_runs_out_of_time_says_so_and_one_that_is_interrupted_stops(fleet):
    draw(fleet, **DIGITS)
    fleet.steer("hold_compile")
    assert skips(fleet.client.audit(last=1, timeout=2)) == {"timeout": 12}
    until(lambda: not state(fleet).temporary_pin)
    command = commands.start(fleet, "audit", "--last", 1)
    pin = until(lambda: state(fleet).temporary_pin)
    command.send_signal(signal.SIGINT)
    command.communicate()
    until(lambda: not state(fleet).temporary_pin)
    assert fleet.client.operation(pin.operation)["state"] == "REVOKED"


@pytest.mark.parametrize("is_killed", [True, False])
def test_the_next_coordinator_finishes_an_audit(fleet, is_killed):
    draw(fleet, **DIGITS)
    audit = held_audit(fleet)
    if is_killed:
        kill_coordinator(fleet)
    else:
        fleet.coordinator.terminate()
        assert fleet.coordinator.wait(90) == 0
    fleet.start_coordinator(**COORDINATOR)
    fleet.reset_faults()
    assert_exact(audit.result(), 12)


def test_an_audit_that_ends_without_its_coordinator_leaves_no_rollout_open(fleet):
    audit = frozen_audit(fleet)
    kill_coordinator(fleet)
    fleet.client.celery.backend.mark_as_revoked(audit.id)
    fleet.start_coordinator(**COORDINATOR)
    until(lambda: not (state(fleet).temporary_pin or fleet.redis.zcard("regatta:open")))


def test_a_worker_that_joins_loads_no_temporary_pin_and_a_back_end_that_rounds_gets_a_tolerance(fleet, models):
    """This replaces the fleet's worker, so it comes last."""
    draw(fleet, **DIGITS)
    audit = held_audit(fleet)
    fleet.start_worker(kernels="portable", weights_memory=int(2.5 * (models[0] / "model.safetensors").stat().st_size))
    fleet.await_workers(2)
    fleet.workers[0].stop()
    result = audit.result()
    assert (result["passed"], result["checked"]["tokens"], result["tolerance"]) == (True, 12, 1e-3)
    assert not result["versions"][0]["reloaded"]


def test_an_archive_that_is_off_cannot_be_audited(stack):
    stack.start(workers=0, coordinator={"archive_bytes": 0})
    with pytest.raises(Conflict, match="--archive-bytes"):
        stack.client.audit()
