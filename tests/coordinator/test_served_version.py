"""Rollouts and episodes that name the served version without a pin, on a worker with room for two copies."""

from types import SimpleNamespace

import httpx
import pytest

from orchestrator import pad
from orchestrator.client.holds import Hold
from orchestrator.coordinator.held import HeldTurns
from orchestrator.errors import InvalidRequest, RolloutFailed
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


def test_held_versions_give_their_room_to_updates_and_their_rollouts_go_on_afterwards(fleet, models):
    client, label, named = fleet.client, fleet.label, []
    expected = start(client, seed=1).result(60)["samples"]
    fleet.steer("slow")
    running = start(client, weight_version=label, seed=1)
    await_progress(client, running)
    for folder, following in zip(models, (*models[1:], models[0]), strict=True):
        named += [(start(client, 150, weight_version=label), label, folder) for _ in range(2)]
        update = client.update_weights(following)
        assert [worker["outcome"] for worker in update["workers"]] == ["swapped"]
        label = update["version"]
    assert len(held(fleet)) == 3
    fleet.reset_faults()
    assert running.result(60)["samples"] == expected
    for one in named:
        assert_drawn_by(*one)
    until(lambda: not held(fleet) and not fleet.redis.keys("regatta:unloaded*"))


def test_a_held_version_without_rollouts_makes_way_for_one_with_some_and_comes_back(fleet, models):
    client = fleet.client
    with Hold(client, None, None, None):
        with client.paused("keep"):
            label = client.update_weights(models[1])["version"]
            handle = start(client, 5, weight_version=label)
            client.update_weights(models[2])
        assert_drawn_by(handle, label, models[1])
        assert_drawn_by(start(client, 5, weight_version=fleet.label), fleet.label, models[0])


def test_a_held_version_that_stays_busy_gives_up_its_room_when_its_turn_is_over(fleet, models, monkeypatch):
    client, orders = fleet.client, []
    client.pause("keep")
    for folder in models[1:]:
        start(client, weight_version=client.status()["version"])
        client.update_weights(folder)
    until(lambda: client.fleet.snapshot().workers[0].unloaded == [client.fleet.state().held[1].id])
    state = client.fleet.state()
    turns = HeldTurns(SimpleNamespace(fleet=client.fleet, tickets=client.tickets, change=orders.append))
    turns.sweep(state)
    assert not orders
    monkeypatch.setattr("orchestrator.coordinator.held.TURN_SECONDS", -1)
    turns.sweep(state)
    assert [edit(state).held for edit in orders] == [state.held[::-1]]


def test_a_held_version_that_cannot_be_read_again_fails_only_its_own_rollouts(fleet, models):
    client, (worker,) = fleet.client, fleet.client.status()["workers"]
    with client.paused("keep"):
        handle, other = start(client, 5, weight_version=fleet.label), start(client, 5)
        client.update_weights(models[1])
        (pin,) = client.fleet.state().held
        for path in (fleet.data_dir / "store").rglob(f"{pin.version.folder}/*.safetensors"):
            path.unlink()
        label = client.update_weights(models[2])["version"]
    with pytest.raises(RolloutFailed, match=f"cannot load version {fleet.label}"):
        handle.result(60)
    assert_drawn_by(other, label, models[2])
    assert [one["id"] for one in client.status()["workers"]] == [worker["id"]]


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
