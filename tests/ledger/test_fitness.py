"""A Redis that evicts, forbids, stalls or is not a single primary."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from celery import chord

from orchestrator.errors import RecordLost, StartupError, Unavailable
from orchestrator.ledger.fitness import durability_gap, repair, require_fit
from orchestrator.ledger.script import IN_SCRIPT, OUTSIDE_SCRIPT
from tests.checks import PROMPT, await_progress, start
from tests.scale.recipes import COLUMNS
from tests.stack import Stack, free_port, until

LEASE = 2
# The last three are for the tests themselves.
RIGHTS = [
    "-@all",
    *(f"+{words[0]}" for words in IN_SCRIPT + OUTSIDE_SCRIPT),
    "+evalsha",
    "+psubscribe",
    "+acl",
    "+move",
    "+config",
]


def set_rights(stack, *rules):
    stack.redis.execute_command("ACL", "SETUSER", "default", *rules)


@pytest.fixture(scope="module")
def _strict(tmp_path_factory, models):
    """A fleet that may run only the commands which Regatta says that it needs."""
    with Stack(tmp_path_factory.mktemp("strict"), models[0]) as stack:
        set_rights(stack, *RIGHTS)
        stack.start(engine=COLUMNS, coordinator={"lease": LEASE})
        stack.standby = stack.start_role("coordinator", model=models[0], lease=LEASE)
        stack.http = stack.start_api()
        yield stack


@pytest.fixture
def strict(_strict):
    _strict.reset()
    return _strict


@contextmanager
def evicting(stack):
    stack.redis.config_set("maxmemory-policy", "allkeys-lru")
    try:
        yield
    finally:
        stack.redis.config_set("maxmemory", 0, "maxmemory-policy", "noeviction")


def complete(stack):
    return stack.http.post("/v1/completions", json={"prompt": PROMPT, "max_tokens": 2})


def test_a_fleet_uses_no_command_that_it_does_not_ask_for(strict):
    client, tasks = strict.client, strict.client.celery.tasks
    rollouts = [tasks["regatta.generate"].s(prompt_token_ids=PROMPT, max_tokens=2) for _ in range(2)]
    assert not chord(rollouts)(tasks["regatta.resume"].s()).get(30)["paused"]
    assert complete(strict).status_code == 200
    assert client.abort(abort_all=True)["aborted"] == 0 and client.operations() and client.celery.control.ping(limit=1)
    refused = {entry["object"].partition("|")[0] for entry in strict.redis.acl_log()}
    assert refused <= {"client"}  # redis-py tells Redis its version, and goes on if it may not.


@pytest.mark.parametrize(
    ("rules", "named"),
    [
        (["-hincrbyfloat"], "HINCRBYFLOAT"),
        (["-brpop"], "BRPOP"),
        (["-evalsha"], "evalsha"),
        (["-info"], "info"),
        (["resetkeys", "~regatta:*"], "key"),
        (["resetkeys", "%R~*"], "key"),
        (["resetchannels"], "channel"),
        (["resetchannels", "&regatta:*", "&celery-*"], "pidbox"),
    ],
)
def test_a_redis_that_forbids_something_is_refused_by_name(stack, rules, named):
    set_rights(stack, "-config", "-keys", "-flushall", "-debug")
    require_fit(stack.redis_url)
    set_rights(stack, *rules)
    with pytest.raises(StartupError, match=f"forbids.*{named}.*ACL"):
        require_fit(stack.redis_url)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--rename-command", "LPOS", ""], "forbids LPOS"),
        (["--cluster-enabled", "yes", "--cluster-port", free_port()], "cluster"),
        (["--replicaof", "127.0.0.1", free_port()], "replica"),
    ],
)
def test_other_kinds_of_server_are_refused(stack, options, named):
    stack.redis_server.destroy()
    stack.start_redis(*map(str, options))
    with pytest.raises(StartupError, match=named):
        require_fit(stack.redis_url)


def test_no_role_starts_on_a_redis_that_evicts(stack):
    with evicting(stack):
        ports = {"api": {"port": free_port()}, "flower": {"flower_port": free_port()}}
        roles = [stack.start_role(name, **ports.get(name, {})) for name in ("coordinator", "worker", "api", "flower")]
        for role in [*roles, stack.start_role("up", port=free_port(), no_flower=True, model=stack.model)]:
            assert role.wait(60) == 1
            assert "allkeys-lru" in (last := role.log().splitlines()[-1]) and "noeviction" in last


def test_a_redis_that_does_not_sync_is_named(stack):
    connection = stack.client._connection
    assert durability_gap(connection) is None
    stack.redis.config_set("appendfsync", "everysec")
    assert "appendfsync everysec" in durability_gap(connection)
    stack.redis.config_set("appendonly", "no")
    assert "no append-only file" in durability_gap(connection)


def test_a_stall_of_redis_costs_no_lease_and_fails_no_call(strict):
    client, handle = strict.client, start(strict.client, 100)
    await_progress(client, handle)
    before = strict.redis.get("regatta:term"), strict.redis.hget(f"regatta:ticket:{handle.id}", "parts")
    strict.redis_server.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(client.status), pool.submit(client.pause, "keep")]
        assert "has not answered" in strict.http.get("/health").json()["cause"]  # This takes longer than the lease.
        strict.redis_server.send_signal(signal.SIGCONT)
    assert calls[0].result()["problem"] is None and calls[1].result()["paused"]
    assert (strict.redis.get("regatta:term"), strict.redis.hget(f"regatta:ticket:{handle.id}", "parts")) == before
    client.resume()
    assert len(handle.result(30)["samples"][0]["token_ids"]) == 100
    assert "silent" not in strict.logs()


@pytest.mark.parametrize("command", ["sadd", "brpop"])
def test_a_right_that_is_taken_later_is_named_and_costs_nothing(strict, command):
    handle = start(strict.client, 50)
    set_rights(strict, f"-{command}")
    try:
        until(lambda: f"forbids {command.upper()}" in strict.coordinator.log())
        until(lambda: strict.http.get("/health").status_code == 503)
        for answer in (strict.http.get("/health"), complete(strict)):
            assert (answer.status_code, command.upper() in answer.text) == (503, True)
    finally:
        set_rights(strict, f"+{command}")
    assert len(handle.result(30)["samples"][0]["token_ids"]) == 50
    assert complete(strict).status_code == 200
    assert sum(process.log().count("Traceback") for process in strict.processes) < 10


def test_evictions_are_never_answered_as_if_nothing_were_missing(strict):
    client, http = strict.client, strict.http

    def episode():
        made = http.post("/v1/episodes", json={}).json()
        turn = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        assert http.post(made["base_url"] + "/chat/completions", json=turn).status_code == 200
        return made["id"]

    whole, torn, done = episode(), episode(), start(client, 2)
    kept = http.get(f"/v1/episodes/{whole}").raise_for_status().json()
    done.result(30)
    client.pause("keep")
    unfinished = start(client)
    with evicting(strict):
        for answer in (http.get("/health"), http.get(f"/v1/episodes/{torn}"), http.post("/v1/resume")):
            assert (answer.status_code, "allkeys-lru" in answer.text) == (503, True)
        with pytest.raises(Unavailable, match="noeviction"):
            client.resume()
        # Redis samples each database, and this key expires soon. Then the test removes those that it wants gone.
        strict.redis.set("ballast", "x" * 2**23, ex=20)
        strict.redis.move("ballast", 1)
        limit = strict.redis.info("memory")["used_memory"] - 2**22
        strict.redis.config_set("maxmemory-policy", "volatile-ttl", "maxmemory", limit)
        until(lambda: strict.redis.info("stats")["evicted_keys"])
        strict.redis.delete(f"regatta:episode_log:{torn}", "regatta:deadlines", "regatta:workers")
    with pytest.raises(RecordLost, match="evicted"):
        unfinished.result(30)
    until(lambda: http.get("/health").status_code == 200)
    assert http.get(f"/v1/episodes/{torn}").status_code == 404
    assert http.get(f"/v1/episodes/{whole}").json() == kept
    assert client.handle(done.id).result(30) == done.result()
    client.resume()
    assert complete(strict).status_code == 200


def test_redis_restarts_with_more_data_than_its_bound(stack):
    stack.start(workers=0)
    handles = [start(stack.client) for _ in range(20)]
    stack.redis_server.destroy()
    stack.start_redis("--maxmemory", "1")
    assert "out of memory" in until(stack.client.status)["problem"]
    stack.client.abort(abort_all=True)
    assert {handle.result(30)["samples"][0]["finish_reason"] for handle in handles} == {"abort"}


@pytest.mark.parametrize(("stored", "is_damaged"), [(None, False), (4, False), (5, True)])
def test_evictions_before_the_first_count_damage_only_a_format_that_counts(stack, stored, is_damaged):
    stack.redis.set("ballast", "x" * 2**23, ex=20)
    stack.redis.config_set("maxmemory-policy", "volatile-ttl", "maxmemory", 2**22)
    until(lambda: stack.redis.info("stats")["evicted_keys"])
    stack.redis.config_set("maxmemory", 0, "maxmemory-policy", "noeviction")
    if stored:
        stack.redis.hset("regatta:config", "format", stored)
    require_fit(stack.redis_url)
    stack.redis.hset("regatta:config", "format", 5)
    assert repair(stack.client._connection) == is_damaged


def test_a_full_redis_takes_scores_and_names_the_backlog(stack):
    stack.start(workers=0)
    handle = start(stack.client)
    stack.redis.config_set("maxmemory", 1)
    stack.client.abort(abort_all=True)
    assert stack.client.record_scores(handle, {"reward": 1})["recorded"]
    stack.coordinator.stop()
    with pytest.raises(Unavailable, match=r"backlog.*coordinator"):
        start(stack.client)


def test_scores_wait_in_the_client_while_redis_takes_none(strict):
    client, handle = strict.client, start(strict.client, 2)
    handle.result(30)
    with evicting(strict):
        assert "sends them when it can" in client.record_scores(handle, {"reward": 1})["reason"]
    until(lambda: strict.http.get(f"/v1/rollouts/{handle.id}").json().get("scores") == {"reward": [1]}, 20)
