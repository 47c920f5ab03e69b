"""Whom the fleet takes orders from: runs on every route, across drops, and the names of the default policy."""

import json
from contextlib import ExitStack

import pytest
from celery import Celery
from click.testing import CliRunner

from orchestrator import Client
from orchestrator.cli.commands import cli
from orchestrator.coordinator.targets import refuse_superseded
from orchestrator.errors import Conflict, NotFound
from orchestrator.ledger.envelope import Envelope
from orchestrator.protocol import operations
from orchestrator.protocol.senders import SENDER
from orchestrator.protocol.state import REMEMBERED_VACANCIES
from tests.checks import PROMPT
from tests.stack import Stack


@pytest.fixture(scope="module")
def own(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("senders"), models[0]) as stack:
        stack.http = stack.start(coordinator={"served_model_name": "tiny"}).start_api()
        yield stack


def post(own, route, run=None, /, **body):
    return own.http.post(route, json=body, headers={} if run is None else {"X-Regatta-Run": str(run)})


def test_a_trainers_own_unload_does_not_lock_it_out(own, adapters):
    assert own.client.find_policy()[1].run == 0
    for name, run in (("stepped", 0), ("taken", own.client.take_over("taken")["run"])):
        adapter = {"lora_name": name, "lora_path": str(adapters[0])}
        for route in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter") * 3:
            assert post(own, route, run, **adapter).status_code == 200
        with Client(own.redis_url, policy=name) as successor:
            successor.update_weights(adapters[1])
            assert post(own, "/v1/load_lora_adapter", run, **adapter).status_code == 409
            successor.drop_policy()


def test_a_policy_that_another_has_made_again_refuses_its_earlier_clients(own, adapters, monkeypatch):
    monkeypatch.setattr("orchestrator.client.runs._DROPPED_NAMES", 2)
    with Client(own.redis_url) as old, Client(own.redis_url) as helper, Client(own.redis_url) as new:
        names = [f"again {number}" for number in range(5)]
        for name in names:
            old.update_weights(adapters[0], policy=name)
            helper.pause(policy=name)
            helper.resume(policy=name)
            old.drop_policy(name)
        assert names[0] not in old.runs.sender().runs | helper.runs.sender().runs
        for name in (names[-1], names[0]):
            assert new.update_weights(adapters[1], policy=name)["run"] == 1
            with pytest.raises(Conflict, match="is in run 1"):
                old.update_weights(adapters[0], policy=name)
            with pytest.raises(Conflict, match="is in run 1"):
                helper.pause(policy=name)
            new.drop_policy(name)
        assert old.update_weights(adapters[0], policy=names[1])["run"] == 1
        old.drop_policy(names[1])


def test_a_take_over_of_the_default_policy_reaches_every_name_but_another_trainers(own, adapters):
    with ExitStack() as stack:
        old, idle, side, new = (stack.enter_context(Client(own.redis_url)) for _ in range(4))
        bound = stack.enter_context(Client(own.redis_url, policy="bound"))
        old.rollback("0")
        old.update_weights(adapters[0], policy="old")
        side.update_weights(adapters[0], policy="side")
        rollout = old.generate(PROMPT, max_tokens=1, policy="side")
        run = new.take_over()["run"]
        for client, name in ((old, "side"), (old, "fresh"), (idle, "side"), (idle, "fresh"), (side, "old")):
            with pytest.raises(Conflict, match=f"'default' is in run {run}"):
                client.update_weights(adapters[1], policy=name)
        for late in (lambda: old.drop_policy("side"), lambda: old.record_scores(rollout, {"reward": 1})):
            with pytest.raises(Conflict):
                late()
        scores = f"/v1/rollouts/{rollout['id']}/scores"
        for given, status in ((run - 1, 409), (run, 200), (True, 400), ([1], 200)):
            assert post(own, scores, reward=[1], sender_run=given).status_code == status
        for given, status in ((run - 1, 409), (run, 200), (run, 200), (run - 1, 409)):
            sent = post(own, "/v1/update_weights", given, policy="fresh", model_path=str(adapters[0]))
            assert sent.status_code == status
        assert post(own, "/v1/resume", policy="side", run=0).status_code == 200
        for client, name in ((side, "side"), (bound, "bound"), (old, "old"), (new, "fresh")) * 2:
            assert client.update_weights(adapters[1], policy=name)["changed"]
            client.drop_policy(name)


def test_every_route_refuses_an_earlier_run(own, models, adapters):
    client, path = own.client, str(models[1])
    client.take_over()
    client.update_weights(adapters[0], "adapter")
    client.pin("0", run=0)
    run, before = client.take_over()["run"], client.status()
    adapter = {"lora_name": "new", "lora_path": str(adapters[0])}
    calls = {
        **dict.fromkeys(("/v1/pause", "/v1/resume", "/v1/sleep", "/v1/wakeup", "/v1/take_over", "/v1/audit"), ()),
        **dict.fromkeys(("/pause", "/resume", "/sleep", "/wake_up", "/abort_requests", "/pause_generation"), ()),
        **dict.fromkeys(("/continue_generation", "/release_memory_occupation", "/resume_memory_occupation"), ()),
        **dict.fromkeys(("/v1/rollback", "/v1/pin", "/v1/unpin"), (("version", "0"), ("run", 0))),
        "/release_kv_cache_memory": {},
        "/v1/abort_requests": {"abort_all": True},
        "/abort_request": {"abort_all": True},
        "/v1/update_weights": {"model_path": path},
        "/update_weights": {"weight_dir": path},
        "/update_weights_from_disk": {"model_path": path, "abort_all_requests": True},
        "/update_weight_version": {"new_version": "x"},
        "/collective_rpc": {"method": "reload_weights"},
        "/pull_weights": {"local_checkpoint_dir": "a", "source_dir": "b", "target_version": 1},
        "/v1/load_lora_adapter": adapter,
        "/unload_lora_adapter": {"lora_name": "tiny"},
    }
    for route, body in calls.items():
        assert post(own, route, run - 1, **dict(body)).status_code == 409, route
        assert post(own, route, sender_run=run - 1, **dict(body)).status_code == 409, route
    for route in ("/clear_load_weight", "/update_model_weight"):
        assert own.http.get(route, params={"sender_run": run - 1}).status_code == 409
    assert own.http.post("/resume", json={"run": run - 1}).status_code == 409
    for bad in ("one", -1, ""):
        assert post(own, "/pause", bad).status_code == 400
    assert post(own, "/v1/pause", run, sender_run=run - 1).status_code == 400

    with Celery(broker=client.celery_url, backend=client.celery_url, set_as_current=False) as app:
        sent = app.send_task(operations.UNPIN, kwargs={"version": "0", "sender_run": run - 1}, queue="control")
        with pytest.raises(Conflict):
            sent.get(30)
    words = ["rollback", "0", "--sender-run", str(run - 1), "--redis-url", own.redis_url]
    assert f"is in run {run}" in str(CliRunner().invoke(cli, words).exception)
    after = client.status()
    assert [after[name] for name in ("policies", "paused", "asleep")] == [before["policies"], False, []]

    for _ in range(2):  # A trainer that knows no policies sends one run with all its adapters.
        assert post(own, "/v1/load_lora_adapter", run, **adapter).status_code == 200
        assert post(own, "/v1/unload_lora_adapter", run - 1, lora_name="new").status_code == 409
        assert post(own, "/v1/unload_lora_adapter", run, lora_name="new").status_code == 200
    assert client.rollback("0", run=0, sender_run=run)["changed"]
    client.unpin("0")


def test_a_name_goes_on_with_its_runs_after_a_drop(own, adapters):
    with Client(own.redis_url, policy="a") as old, Client(own.redis_url, policy="a") as new:
        assert old.update_weights(adapters[0])["run"] == 0
        assert new.drop_policy()["run"] == 1
        with pytest.raises(Conflict, match="was dropped"):
            old.update_weights(adapters[0])
        assert new.update_weights(adapters[1])["run"] == 1
        for late in (old.pause, old.drop_policy, lambda: old.update_weights(adapters[0])):
            with pytest.raises(Conflict, match="is in run 1"):
                late()
        assert post(own, "/v1/resume", 0, policy="a").status_code == 409

        assert post(own, "/v1/drop_policy", policy="a").status_code == 200  # This sender is no trainer.
        assert new.update_weights(adapters[1])["run"] == 2
        new.drop_policy()
        with Client(own.redis_url, policy="a") as later:
            assert later.update_weights(adapters[0])["run"] == 3
            assert later.drop_policy()["run"] == 4


def test_a_take_over_claims_a_new_name_for_good(stack, adapters):
    client = stack.start(workers=0).client
    with Client(stack.redis_url, policy="a") as old, Client(stack.redis_url, policy="a") as new:
        taken = new.take_over()
        assert (taken["run"], taken["version"]) == (1, None)
        with pytest.raises(NotFound):
            new.generate(PROMPT)
        for number in range(REMEMBERED_VACANCIES + 2):
            client.take_over(f"other {number}")
        assert "a" not in client.fleet.state().dropped
        stack.coordinator.stop()
        stack.redis.flushall()
        stack.start(workers=0)
        with pytest.raises(Conflict, match="run 1"):
            old.update_weights(adapters[0])
        made = new.update_weights(adapters[1])
        assert (made["created"], made["run"]) == (True, 1)
        with pytest.raises(Conflict, match="run 1"):
            old.pause()


def test_a_policys_client_does_not_sleep_or_wake_the_others(own, adapters):
    with Client(own.redis_url, policy="b") as bound, Client(own.redis_url, policy="default") as default:
        assert default.sleep()["asleep"] and not default.wakeup()["asleep"]
        bound.update_weights(adapters[0])
        for call in (bound.sleep, bound.wakeup, default.sleep):
            with pytest.raises(Conflict, match="other policies"):
                call()
        assert not bound.status()["asleep"]
        bound.drop_policy()


def test_scores_answer_to_the_run_in_which_they_were_accepted(own, adapters):
    def check(client, order):
        headers = {"task": operations.RECORD_SCORES, SENDER: client.runs.sender().model_dump()}
        envelope = Envelope({"headers": headers})
        vars(envelope)["_body"] = [], {"id": "x", "scores": {"reward": [1]}}, {}
        refuse_superseded(own.client.fleet.state(), envelope, order, "c", "an id")

    with Client(own.redis_url, policy="c") as old, Client(own.redis_url, policy="c") as new:
        old.update_weights(adapters[0])
        new.take_over()
        taken_at = new.find_policy()[1].run_order
        check(old, taken_at - 1)
        with pytest.raises(Conflict):
            check(old, taken_at + 1)
        new.drop_policy()
        check(new, taken_at + 9)
        with pytest.raises(Conflict):
            check(old, taken_at + 9)


def test_default_names_the_default_policy(own, models):
    with Client(own.redis_url, policy="default") as client:
        assert client.take_over()["policy"] == "tiny"
        updated = client.publish(models[2], "named")
        assert (updated["policy"], updated["created"]) == ("tiny", False)
        assert client.versions()["version"] == own.http.get("/weight_info?policy=default").json()["weight_version"]
        client.pause("keep")
        held = client.rollout(PROMPT, max_tokens=2)
        words = ["resume", "--policy", "default", "--redis-url", own.redis_url]
        assert not json.loads(CliRunner().invoke(cli, words).stdout)["paused"]
        assert held.result(30)["samples"][0]["weight_versions"][0]["version"] == "named"
        assert [policy["policy"] for policy in client.status()["policies"]] == ["tiny"]
