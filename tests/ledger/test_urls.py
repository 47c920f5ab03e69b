"""Every URL that redis-py takes reaches the same database through the client, through Celery and through Flower."""

import asyncio
import subprocess
from contextlib import closing
from tempfile import TemporaryDirectory
from urllib.parse import quote

import pytest
import redis
from celery import Celery

from orchestrator.client import Client
from orchestrator.errors import StartupError
from orchestrator.flower.main import Dashboard
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.urls import celery_url, connection_options, public_url
from tests.stack import free_port, until

PASSWORD = "p@ss;/ w%2Bord"
URLS = [
    "redis://:{password}@127.0.0.1:{port}?db=2",
    "redis://default:{password}@127.0.0.1:{port}/2?health_check_interval=5&socket_keepalive=true&client_name=me",
    "redis://127.0.0.1:{port}/1?db=2&username=default&password={password}&protocol=3&socket_timeout=9",
    "unix://{socket}?password={password}&db=2&retry_on_timeout=true",
    "unix://:{password}@{socket}?db=2&health_check_interval=5",
    "redis+socket://:{password}@{socket}?virtual_host=2",
]


@pytest.fixture(scope="module")
def server():
    with TemporaryDirectory() as folder:  # pytest's own folders may be too deep for a socket's path.
        port, socket = free_port(), f"{folder}/redis.sock"
        options = ["--bind", "127.0.0.1", "--port", str(port), "--unixsocket", socket, "--requirepass", PASSWORD]
        with subprocess.Popen(["redis-server", *options, "--save", ""], cwd=folder, stdout=subprocess.DEVNULL) as child:
            try:
                with redis.Redis(unix_socket_path=socket, password=PASSWORD, db=2) as database:
                    until(lambda: _answers(database))
                    yield database, {"port": port, "socket": socket, "password": quote(PASSWORD, safe="")}
            finally:
                child.terminate()


def _answers(database):
    try:
        return database.ping()
    except redis.ConnectionError:
        return False


@pytest.mark.parametrize("pattern", URLS)
def test_every_part_reaches_the_database_that_the_url_names(server, pattern):
    database, parts = server
    database.flushall()
    url = pattern.format(**parts)
    with closing(Connection(url)) as connection:
        connection.run(
            lambda client: client.set("celery-task-meta-old", '{"task_id": "old", "status": "SUCCESS", "result": 7}')
        )
    with (
        Client(url) as client,
        Celery(broker=client.celery_url, backend=client.celery_url, set_as_current=False) as plain,
    ):
        for app in (client.celery, plain):
            app.send_task("reward", queue="rewards", ignore_result=True)
            assert app.AsyncResult("old").get(timeout=10) == 7
    assert database.llen("rewards") == 2

    async def in_flower():
        dashboard = Dashboard(url, None, 10, owner_only=True)
        with dashboard.capp.connection() as broker:
            return await dashboard.queues(["rewards"]), broker.default_channel.client.llen("rewards")

    assert asyncio.run(in_flower()) == ([{"name": "rewards", "messages": 2}], 2)
    assert parts["password"] not in public_url(url)


def test_tls_checks_the_certificate_and_keeps_its_options():
    url = "rediss://[::1]?ssl_min_version=772&db=3"
    assert celery_url(url) == "rediss://[::1]:6379/3?ssl_cert_reqs=required"
    assert connection_options(url) == {"ssl_min_version": 772}


@pytest.mark.parametrize(
    ("url", "cause"),
    [("redis://:hush@127.0.0.1?colour=red", "colour"), ("redis://:hush/x@127.0.0.1", "must look like")],
)
def test_a_bad_url_is_refused_without_its_password(url, cause):
    with pytest.raises(StartupError, match=cause) as refusal:
        Client(url)
    assert "hush" not in str(refusal.value)
