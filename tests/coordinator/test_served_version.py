"""Rollouts and episodes that name the served version without a pin, on a worker with room for two copies."""

import httpx
import pytest

from orchestrator import pad
from orchestrator.errors import InvalidRequest
from tests.checks import PROMPT, await_progress, labels, largest_gap, start
from tests.stack import Stack, until


@pytest.fixture(scope="module")
def _tight(tmp_path_factory, models):
    room = int(2.5 * (models[0] / "model.safetensors").stat().st_size)
    with Stack(tmp_path_factory.mktemp("served"), models[0]) as stack:
        yield stack.start(coordinator={"keep_versions": 2}, max_num_seqs=2, weights_memory=room)


@pytest.fixture
def fleet(_tight, models):
    _tight.reset()
    _tight.label = _tight.client.update_weights(models[0])["version"]
    until(lambda: not held(_tight))
    return _tight


def held(fleet):
    return [pin.version.label for pin in fleet.client.fleet.state().held]


def assert_drawn_by(handle, label, folder):
    result = handle.result(60)
    assert [labels(sample) for sample in result["samples"]] == [[label]]
    assert result["samples"][0]["finish_reason"] == "length"
    assert largest_gap(result, {label: folder}) < 1e-3


def test_running_and_queued_rollouts_keep_their_version_across_an_update(fleet, models):
    client, label = fleet.client, fleet.label
    fleet.steer("slow")
    named, following = start(client, weight_version=label), start(client)
    queued = start(client, 5, weight_version=label)
    await_progress(client, named, following)
    new = client.update_weights(models[1])["version"]
    assert held(fleet) == [label] and client.status()["policies"][0]["pins"] == []
    late = start(client, 5, weight_version=label)
    fleet.steer("slow", on=False)
    for handle in (named, queued, late):
        assert_drawn_by(handle, label, models[0])
    assert labels(following.result()["samples"][0]) == [label, new]
    with pytest.raises(InvalidRequest, match="not pinned or served"):
        start(client, weight_version=label)
    until(lambda: not held(fleet))


def test_an_update_holds_nothing_that_is_not_in_use(fleet, models):
    assert_drawn_by(start(fleet.client, 3, weight_version=fleet.label), fleet.label, models[0])
    fleet.client.update_weights(models[1])
    assert not held(fleet)


def test_a_held_version_gives_its_room_to_the_next_update_and_its_rollouts_are_refused(fleet, models):
    client = fleet.client
    fleet.steer("slow")
    handles = [start(client, weight_version=fleet.label) for _ in range(3)]
    await_progress(client, handles[0])
    client.update_weights(models[1])
    update = client.update_weights(models[2])
    assert [worker["outcome"] for worker in update["workers"]] == ["swapped"]
    for handle in handles:
        with pytest.raises(InvalidRequest, match="needed its room"):
            handle.result(60)
    assert_drawn_by(start(client, 3, weight_version=update["version"]), update["version"], models[2])


def test_it_outlasts_a_sleep_the_stores_limit_and_a_restart_of_each_role(fleet, models):
    client = fleet.client
    client.sleep()
    handle = start(client, 5, weight_version=fleet.label)
    for folder in (models[1], models[2], models[1]):
        client.update_weights(folder)
    assert fleet.label not in [kept["version"] for kept in client.versions()["versions"]]
    fleet.signal_engine(client.status()["workers"][0])
    fleet.coordinator.stop()
    fleet.start_coordinator(keep_versions=2)
    fleet.await_workers(1)
    client.wakeup()
    assert_drawn_by(handle, fleet.label, models[0])


def test_a_rollback_serves_a_held_version_again(fleet, models):
    client = fleet.client
    with client.paused():
        handle = start(client, 5, weight_version=fleet.label)
        client.update_weights(models[1])
        client.rollback()
        assert not held(fleet)
    assert_drawn_by(handle, fleet.label, models[0])
    assert_drawn_by(start(client, 3, weight_version=fleet.label), fleet.label, models[0])


def test_an_episode_holds_its_version_between_its_turns(fleet, models):
    client, http = fleet.client, fleet.start_api()
    episode = client.episode(weight_version=fleet.label)
    client.update_weights(models[1])
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
    httpx.post(f"{episode['base_url']}/chat/completions", json=body, timeout=60, trust_env=False).raise_for_status()
    batch = pad([client.end_episode(episode)])
    assert set(batch.versions[batch.loss_mask]) == {fleet.label}
    with pytest.raises(InvalidRequest, match="not pinned or served"):
        client.episode(weight_version=fleet.label)
    until(lambda: not held(fleet))
    http.process.stop()


def test_a_rollout_that_races_an_update_is_refused_at_once_or_drawn_whole(fleet, models):
    client = fleet.client
    update, accepted = client.submit("regatta.update_weights", {"model_path": str(models[1])}), 0
    with pytest.raises(InvalidRequest, match="not pinned or served"):
        while True:
            handle = client.rollout(PROMPT, max_tokens=1, ignore_eos=True, weight_version=fleet.label)
            try:
                assert_drawn_by(handle, fleet.label, models[0])
            except InvalidRequest as error:
                pytest.fail(f"it was refused after it had been accepted: {error}")
            accepted += 1
    assert accepted and update.result()["changed"]
