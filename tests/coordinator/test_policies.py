"""Named policies, adapters as versions, and pins, on a fleet of two workers."""

import signal

import pytest
from celery import Celery

from orchestrator import Client
from orchestrator.coordinator.updates import MAX_ON_DEMAND
from orchestrator.errors import Conflict, InvalidRequest, NotFound, UpdateRefused
from orchestrator.protocol import operations
from tests import checks
from tests.checks import PROMPT, await_progress, labels, oracle, start, without_id
from tests.logs import log_of
from tests.stack import Stack, until


@pytest.fixture(scope="module")
def _pair(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("policies"), models[0]) as stack:
        yield stack.start(workers=2, coordinator={"served_model_name": "tiny", "keep_versions": 2}, max_num_seqs=2)


@pytest.fixture
def fleet(_pair, models):
    """The default policy serves `models[0]` as `fleet.label`, and there is no other."""
    client = _pair.client
    _pair.reset()
    client.resume(policy="tiny")
    default, *others = client.status()["policies"]
    for policy in others:
        client.drop_policy(policy["policy"])
    for pin in default["pins"]:
        client.unpin(**pin)
    _pair.label = client.update_weights(models[0])["version"]
    return _pair


def sample(client, **fields):
    return client.generate(PROMPT, n=2, max_tokens=6, ignore_eos=True, **fields)


def largest_gap(result, folders):
    """The tests share their policies' names, so a label may belong to any run."""
    runs = {span.get("run", 0) for sample in result["samples"] for span in sample["weight_versions"]}
    return checks.largest_gap(result, folders | {(label, run): folders[label] for label in folders for run in runs})


def stored_folders(fleet):
    return {path.name for path in (fleet.data_dir / "store/versions").iterdir()}


def test_each_policy_has_its_own_weights_and_labels(fleet, models, adapters):
    client = fleet.client
    made = client.update_weights(adapters[0], "1", policy="a")
    assert (made["policy"], made["created"], made["base"], made["previous_version"]) == ("a", True, fleet.label, None)
    assert [worker["outcome"] for worker in made["workers"]] == ["swapped"] * 2
    assert client.update_weights(models[1], "1", policy="b")["created"]
    assert not client.update_weights(adapters[1], "2", policy="b")["created"]
    served = {None: {fleet.label: models[0]}, "tiny": {fleet.label: models[0]}}
    served |= {"a": {"1": (models[0], adapters[0])}, "b": {"2": (models[1], adapters[1])}}
    for policy, folders in served.items():
        assert largest_gap(sample(client, policy=policy), folders) < 1e-3
    assert [(one["policy"], one["version"], one["base"]) for one in client.status()["policies"]] == [
        ("tiny", fleet.label, None),
        ("a", "1", fleet.label),
        ("b", "2", "1"),
    ]
    with pytest.raises(Conflict, match="has been used"):
        client.update_weights(adapters[2], "1", policy="b")


def test_an_adapter_is_a_version_like_any_other(fleet, models, adapters):
    client, base = fleet.client, fleet.label
    for number, adapter in enumerate(adapters):
        assert client.update_weights(adapter, f"lora-{number}")["base"] == base
    assert largest_gap(sample(client), {"lora-2": (models[0], adapters[2])}) < 1e-3
    assert not client.update_weights(adapters[2])["changed"]
    assert [(kept["version"], kept["base"]) for kept in client.versions()["versions"]] == [
        ("lora-1", base),
        ("lora-2", base),
    ]

    fleet.steer("refuse_load", workers=fleet.workers[1:])
    with pytest.raises(UpdateRefused, match="told to refuse"):
        client.update_weights(adapters[0], "refused")
    assert [worker["version"] for worker in client.status()["workers"]] == ["lora-2"] * 2
    fleet.reset_faults()

    assert client.rollback()["version"] == "lora-1"
    assert largest_gap(sample(client), {"lora-1": (models[0], adapters[1])}) < 1e-3
    client.rollback(base)  # It has left the kept versions, but an adapter keeps its base.
    assert largest_gap(sample(client), {base: models[0]}) < 1e-3


def test_an_adapter_keeps_the_base_that_it_was_given(fleet, models, adapters):
    client, first = fleet.client, fleet.label
    client.update_weights(adapters[0], policy="a")
    latest = [client.update_weights(model)["version"] for model in (models[1], models[2])][-1]
    assert client.update_weights(adapters[1], policy="a")["base"] == first
    assert largest_gap(sample(client, policy="a"), {"2": (models[0], adapters[1])}) < 1e-3
    assert client.update_weights(adapters[1], policy="a", base=latest)["changed"]
    assert largest_gap(sample(client, policy="a"), {"3": (models[2], adapters[1])}) < 1e-3
    assert client.update_weights(adapters[1], policy="a", base=first)["base"] == first

    with pytest.raises(NotFound, match="does not keep version 'never'"):
        client.update_weights(adapters[0], policy="a", base="never")
    with pytest.raises(InvalidRequest, match="only an adapter"):
        client.update_weights(models[1], policy="a", base=latest)


def test_a_sample_that_spans_two_adapters_names_both(fleet, models, adapters):
    client = fleet.client
    client.update_weights(adapters[0], "1", policy="a")
    fleet.steer("slow")
    ours, theirs = start(client, 150, policy="a"), start(client, 150)
    await_progress(client, ours, theirs)
    client.update_weights(adapters[1], "2", policy="a")
    fleet.reset_faults()
    assert [labels(handle.result()["samples"][0]) for handle in (ours, theirs)] == [["1", "2"], [fleet.label]]
    assert largest_gap(ours.result(), {"1": (models[0], adapters[0]), "2": (models[0], adapters[1])}) < 1e-3


def test_a_paused_policy_holds_no_slot_and_goes_on_as_it_would_have(fleet, adapters):
    client = fleet.client
    client.update_weights(adapters[0], policy="a")
    unbroken = [start(client, 120, policy="a", n=2, seed=seed).result() for seed in range(3)]
    fleet.steer("slow")
    handles = [start(client, 120, policy="a", n=2, seed=seed) for seed in range(3)]  # Two of them take every slot.
    await_progress(client, handles[0])
    with client.paused(policy="a"):
        fleet.reset_faults()
        saved = [log_of(client, handle.id) for handle in handles]
        assert sample(client)["samples"][0]["finish_reason"] == "length"
        assert not client.status()["paused"] and client.status()["queued"] == 3
        assert client.pause("wait")["paused"] and not client.resume()["paused"]
        assert [log_of(client, handle.id) for handle in handles] == saved
    assert [without_id(handle.result()) for handle in handles] == list(map(without_id, unbroken))
    until(lambda: not fleet.redis.keys("regatta:parked") + fleet.redis.keys("regatta:open_by_line"))


def test_an_abort_or_a_pause_of_one_policy_spares_the_others(fleet, adapters):
    client = fleet.client
    client.update_weights(adapters[0], policy="a")
    fleet.steer("slow")
    theirs, ours = start(client, alias="shared"), start(client, policy="a", alias="shared")
    assert client.abort(["shared", theirs.id], policy="a")["req_ids"] == [ours.id]
    ours = start(client, 30, policy="a")
    await_progress(client, ours)
    assert client.pause("wait", policy="a")["pause_mode"] == "wait"
    assert ours.result(10)["samples"][0]["finish_reason"] == "length"
    parked = start(client, policy="a")
    with Client(fleet.redis_url, policy="a") as bound:
        assert bound.pause()["aborted"] == 1
    assert parked.result()["samples"][0]["finish_reason"] == "abort"
    await_progress(client, theirs)
    assert client.abort(policy="tiny")["req_ids"] == [theirs.id]


def test_a_dropped_policy_finishes_its_rollouts_while_its_name_is_used_afresh(fleet, models, adapters):
    client = fleet.client
    client.update_weights(adapters[0], "1", policy="a")
    folder = client.find_policy("a")[1].version.folder
    client.pause("keep")
    old = start(client, 8, policy="a")
    assert client.drop_policy("a")["unfinished"] == 1
    with pytest.raises(NotFound, match="no policy is called 'a'"):
        start(client, policy="a")
    assert client.update_weights(adapters[1], "1", policy="a")["created"]
    client.resume()
    assert largest_gap(old.result(), {"1": (models[0], adapters[0])}) < 1e-3
    assert largest_gap(sample(client, policy="a"), {"1": (models[0], adapters[1])}) < 1e-3
    until(lambda: folder not in stored_folders(fleet))

    fleet.steer("slow")
    running = start(client, 30, policy="a")
    assert client.drop_policy("a")["unfinished"] == 0
    assert running.result(10)["samples"][0]["finish_reason"] == "length"
    until(lambda: not list((fleet.data_dir / "store/runs").iterdir()))


def test_a_pinned_reference_scores_while_the_policy_outruns_the_store(fleet, models):
    client, reference = fleet.client, fleet.label
    assert [worker["outcome"] for worker in client.pin(reference)["workers"]] == ["loaded"] * 2
    assert not client.pin(reference)["changed"]
    for step in range(4):
        label = client.update_weights(models[1 + step % 2])["version"]
        drawn = sample(client)
        assert largest_gap(drawn, {label: models[1 + step % 2]}) < 1e-3
        ids = PROMPT + drawn["samples"][0]["token_ids"]
        scores = client.generate(ids, max_tokens=1, prompt_logprobs=0, weight_version=reference)["prompt_logprobs"]
        wanted = oracle(models[0]).logprobs(ids)[range(len(ids) - 1), ids[1:]]
        assert scores["version"] == reference and scores["logprobs"][1:] == pytest.approx(wanted, abs=1e-3)
    assert [kept.get("pinned", False) for kept in client.versions()["versions"]] == [True, False, False]

    earlier = client.versions()["versions"][1]["version"]
    with pytest.raises(InvalidRequest, match=f"'{earlier}' is not pinned"):
        sample(client, weight_version=earlier)
    fleet.steer("slow")
    running = start(client, 30, weight_version=reference)
    client.unpin(reference)
    assert largest_gap(running.result(10), {reference: models[0]}) < 1e-3
    with pytest.raises(InvalidRequest, match="is not pinned"):
        sample(client, weight_version=reference)
    until(lambda: len(stored_folders(fleet)) == 2)


def test_a_pin_is_all_or_nothing(fleet, models):
    client = fleet.client
    client.update_weights(models[1])
    fleet.steer("refuse_load", workers=fleet.workers[:1])
    with pytest.raises(UpdateRefused):
        client.pin(fleet.label)
    assert client.status()["policies"][0]["pins"] == []


def test_policies_and_pins_sleep_and_wake_with_the_fleet(fleet, models, adapters):
    client = fleet.client
    client.update_weights(adapters[0], "1", policy="a")
    client.pin("1", policy="a")
    client.update_weights(adapters[0], policy="gone")
    client.sleep()
    assert [worker["outcome"] for worker in client.update_weights(adapters[1], "2", policy="a")["workers"]] == [
        "asleep"
    ] * 2
    client.drop_policy("gone")
    waiting = start(client, 5, policy="a", weight_version="1")
    client.wakeup()
    assert largest_gap(waiting.result(), {"1": (models[0], adapters[0])}) < 1e-3
    assert largest_gap(sample(client, policy="a"), {"2": (models[0], adapters[1])}) < 1e-3


def test_only_the_newest_policies_that_were_loaded_on_demand_stay(fleet, adapters):
    client = fleet.client
    client.update_weights(adapters[0], policy="wanted")
    names = [f"step-{number}" for number in range(MAX_ON_DEMAND + 1)]
    for name in names:
        arguments = {"model_path": str(adapters[0]), "policy": name, "on_demand": True}
        client.submit(operations.UPDATE_WEIGHTS, arguments).result()
    assert [policy["policy"] for policy in client.status()["policies"]] == ["tiny", "wanted", *names[1:]]


@pytest.mark.parametrize(
    ("fields", "error"), [({"policy": "nobody"}, NotFound), ({"weight_version": 7}, InvalidRequest)]
)
def test_a_stock_celery_rollout_for_weights_that_are_not_served_fails(fleet, fields, error):
    with Celery(broker=fleet.redis_url, backend=fleet.redis_url, set_as_current=False) as app:
        sent = app.send_task(operations.GENERATE, kwargs={"prompt_token_ids": PROMPT, **fields}, queue="rollouts")
        until(lambda: fleet.client.tickets.record(sent.id))
        with pytest.raises(error):
            fleet.client.handle(sent.id).result(30)


@pytest.mark.parametrize(
    ("task", "arguments", "error"),
    [
        (operations.PAUSE, {"policy": "nobody"}, NotFound),
        (operations.ROLLBACK, {"policy": "nobody"}, NotFound),
        (operations.DROP_POLICY, {"policy": "tiny"}, InvalidRequest),
        (operations.DROP_POLICY, {}, InvalidRequest),
        (operations.PIN, {"version": "never"}, NotFound),
        (operations.UNPIN, {"version": "0"}, NotFound),
        (operations.DROP_POLICY, {"policy": "default"}, InvalidRequest),
        (operations.UPDATE_WEIGHTS, {"policy": "two\nlines", "model_path": "."}, InvalidRequest),
    ],
)
def test_bad_names_are_refused(_pair, task, arguments, error):
    with pytest.raises(error):
        _pair.client.submit(task, arguments).result()


def test_a_policys_wait_pause_outlasts_a_pause_of_the_fleet(fleet, adapters):
    client = fleet.client
    client.update_weights(adapters[0], policy="a")
    fleet.steer("slow")
    running = start(client, policy="a")
    await_progress(client, running)
    pause = client.submit(operations.PAUSE, {"mode": "wait", "policy": "a"})
    until(lambda: client.find_policy("a")[1].pause)
    with client.paused():
        pass
    await_progress(client, running)
    assert client.operation(pause.id)["state"] == "STARTED"
    fleet.reset_faults()
    assert pause.result()["paused"] and running.result(10)["samples"][0]["finish_reason"] == "length"


def test_a_policys_resume_draws_nothing_inside_a_pause_of_the_fleet(fleet, adapters):
    client = fleet.client
    client.update_weights(adapters[0], policy="a")
    fleet.steer("slow")
    running = start(client, 100, policy="a")
    await_progress(client, running)
    client.pause("keep", policy="a")
    fleet.reset_faults()
    client.pause("wait")
    client.resume(policy="a")
    assert fleet.redis.zcard(f"regatta:queued:parked:{client.find_policy('a')[1].id}") == 1
    client.resume()
    assert running.result(30)["samples"][0]["finish_reason"] == "length"


def test_a_base_that_is_gone_is_not_replaced_by_the_default_policys_of_that_label(fleet, models, adapters):
    client, label = fleet.client, fleet.label
    for policy, first in (("lora", adapters[0]), ("full", models[1])):
        client.update_weights(first, label, policy=policy)
        for model in models[1:]:
            client.update_weights(model, model.name, policy=policy)
    assert client.update_weights(adapters[1], policy="lora", base=label)["base"] == label
    with pytest.raises(NotFound, match=f"does not keep version '{label}'"):
        client.update_weights(adapters[1], policy="full", base=label)


def test_what_a_pause_says_of_the_kv_is_for_the_default_policy(fleet, models, adapters):
    client = fleet.client
    client.submit(operations.PAUSE, {"mode": "keep", "clear_cache": False}).result()
    assert client.update_weights(adapters[0], policy="a")["kv_cache"] == "recompute"
    assert client.update_weights(models[1])["kv_cache"] == "keep"


def test_nothing_from_before_a_drop_reaches_the_next_policy_of_that_name(fleet, models, adapters):
    client = fleet.client
    client.update_weights(adapters[0], policy="a")
    fleet.steer("slow")
    running = start(client, policy="a")
    await_progress(client, running)
    running.cancel()
    fleet.steer("hold_load")
    ahead = client.submit(operations.UPDATE_WEIGHTS, {"model_path": str(models[1])})
    late = client.submit(operations.UPDATE_WEIGHTS, {"model_path": str(adapters[1]), "policy": "a"})
    client.drop_policy("a")
    fleet.reset_faults()
    assert ahead.result()["changed"]
    with pytest.raises(Conflict, match="was dropped"):
        late.result()
    assert client.update_weights(adapters[1], policy="a")["version"] == "1"
    with pytest.raises(Conflict, match="another one has that name now"):
        client.continue_rollout(running.result())


def test_rollouts_that_are_aborted_together_before_their_first_token_name_their_policys_id(fleet, adapters):
    client = fleet.client
    client.update_weights(adapters[0], policy="a")
    client.pause("keep")
    ids = [start(client, policy="a").id for _ in range(2)]
    fleet.coordinator.send_signal(signal.SIGSTOP)
    try:
        client.tickets.abort(ids)
        client.results.settle_tokenless(ids)
        noted = {client.tickets.record(one)["result"]["continuation"].get("policy_id") for one in ids}
    finally:
        fleet.coordinator.send_signal(signal.SIGCONT)
    assert noted == {client.find_policy("a")[1].id}
