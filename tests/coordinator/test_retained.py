"""Versions that stay in the store without being loaded."""

import pytest

from orchestrator.errors import Conflict, InvalidRequest, NotFound, UpdateRefused
from orchestrator.protocol.policies import DEFAULT, MAX_RETAINED
from tests.checks import PROMPT, largest_gap
from tests.stack import until


def sample(client, **fields):
    return client.generate(PROMPT, n=2, max_tokens=6, ignore_eos=True, **fields)


def stored(client, policy):
    return {version.label: version for version in client.find_policy(policy)[1].stored}


@pytest.fixture
def policy(fleet, models, request):
    fleet.client.publish(models[0], "first", policy=request.node.name, delta=False)  # It shares no folder.
    yield request.node.name
    fleet.client.drop_policy(request.node.name)


def test_weights_that_are_only_stored_reach_no_worker_until_a_pin_or_a_rollback(fleet, policy, models):
    client = fleet.client
    fleet.steer("refuse_load")
    result = client.publish(models[1], "best", policy=policy, serve=False)
    fleet.steer("refuse_load", on=False)
    assert (result["version"], result["retained"], result["changed"], result["workers"]) == ("best", True, True, [])
    assert result["checksum"] == stored(client, policy)["best"].checksum != ""
    folders = {(label, result["run"]): model for label, model in zip(("first", "best"), models, strict=False)}
    folders |= {label: model for (label, _), model in folders.items()}
    assert client.find_policy(policy)[1].version.label == "first"
    with pytest.raises(InvalidRequest, match="best"):
        sample(client, policy=policy, weight_version="best")
    with pytest.raises(Conflict, match="has been used"):
        client.publish(models[2], "best", policy=policy)

    client.pin("best", policy=policy)
    assert largest_gap(sample(client, policy=policy, weight_version="best"), folders) < 1e-4
    client.unpin("best", policy=policy)
    assert client.rollback("best", policy=policy)["previous_version"] == "first"
    result = sample(client, policy=policy)
    assert result["samples"][0]["weight_versions"][0]["version"] == "best"
    assert largest_gap(result, folders) < 1e-4


def test_a_retained_adapter_and_its_base_outlast_pruning_until_the_release(fleet, policy, models, adapters):
    client = fleet.client
    client.publish(adapters[0], "lora", policy=policy)
    assert client.retain("lora", policy=policy) == client.retain("lora", policy=policy)
    for number in range(4):
        client.publish(models[1 + number % 2], f"later-{number}", policy=policy)
    kept = stored(client, policy)
    assert set(kept) == {"first", "lora", "later-1", "later-2", "later-3"}
    folders = [fleet.data_dir / "store/versions" / folder for folder in kept["lora"].folders]
    assert [folder.exists() for folder in folders] == [True, True]

    with pytest.raises(NotFound, match="not retained; the policy retains: lora"):
        client.release("later-3", policy=policy)
    with pytest.raises(NotFound, match="does not keep version 'later-0'"):
        client.retain("later-0", policy=policy)
    assert client.release("lora", policy=policy)["retained"] is False
    until(lambda: not any(folder.exists() for folder in folders))


def test_storing_the_served_weights_again_retains_their_version(fleet, policy, models):
    result = fleet.client.publish(models[0], policy=policy, serve=False)
    assert (result["version"], result["changed"]) == ("first", False)
    assert [version.label for version in fleet.client.find_policy(policy)[1].retained] == ["first"]


def test_what_cannot_be_only_stored_is_refused(fleet, policy, models):
    client = fleet.client
    with pytest.raises(NotFound, match="nobody"):
        client.publish(models[1], policy="nobody", serve=False)
    with pytest.raises(InvalidRequest, match="kv_cache"):
        client.publish(models[1], policy=policy, serve=False, kv_cache="keep")
    client.take_over(policy)
    with pytest.raises(Conflict, match="an earlier run's version 'first' is in use"):
        client.publish(models[1], "first", policy=policy, serve=False)

    state = client.fleet.state()
    for number in range(MAX_RETAINED):
        state = state.retaining(DEFAULT, state.version.replace(label=f"v{number}"))
    with pytest.raises(UpdateRefused, match="release one"):
        state.retaining(policy, state.policies[policy].version)


def test_retained_versions_survive_a_take_over_a_restart_and_an_empty_redis(stack, models):
    client = stack.start(workers=0, coordinator={"keep_versions": 1}).client
    client.retain("0")
    best = client.publish(models[1], "best", serve=False)
    client.publish(models[2], "gone", serve=False)
    client.release("gone")
    client.take_over()
    client.publish(models[2], "next")
    stack.coordinator.stop()
    stack.redis.flushall()
    stack.start(workers=0, coordinator={"keep_versions": 1})

    assert set(stored(client, None)) == {"0", "best", "next"}
    assert client.rollback("best")["checksum"] == best["checksum"]  # This verifies the stored bytes.
    assert client.rollback("0")["version"] == "0"
    with pytest.raises(NotFound, match="does not keep version 'gone' of run 0"):  # Its label is remembered.
        client.rollback("gone")
