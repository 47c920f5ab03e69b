"""A fleet without a key, on a host that has other users."""

import os
import socket
import stat
import struct
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest

from orchestrator.data_folder import close_data_folder
from orchestrator.discovery import announcing_start
from orchestrator.errors import StartupError
from orchestrator.net.peers import peer_uid
from orchestrator.protocol.progress import Meter
from tests.stack import free_port, until
from tests.strangers import NOBODY, as_stranger, needs_root


@pytest.fixture
def open_place():
    """Unlike pytest's own folders, other users can enter it."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@needs_root
def test_the_api_refuses_another_user_whatever_the_headers_say(http, fleet, models):
    url, epoch = str(http.base_url).rstrip("/"), fleet.client.status()["epoch"]
    with socket.create_connection((http.base_url.host, http.base_url.port)) as owners:
        forwarded = {"X-Forwarded-For": "{}:{}".format(*owners.getsockname()), "Authorization": "Bearer any"}
        reads = ("/v1/status", "/v1/rollouts", "/metrics", "/openapi.json", "/v1/weights/initial")
        answers = as_stranger(
            *(("ask", "GET", url + path) for path in reads),
            ("ask", "POST", f"{url}/v1/update_weights", {"model_path": models[1]}),
            ("ask", "POST", f"{url}/v1/pause", None, forwarded),
        )
    assert all(status == 403 and "REGATTA_API_KEY" in text for status, text in answers)
    assert fleet.client.status()["epoch"] == epoch
    page, health = as_stranger(("ask", "GET", f"{url}/"), ("ask", "GET", f"{url}/health"))
    assert (page[0], health) == (200, [200, '{"status":"ok"}'])
    assert http.get("/v1/status", headers={"X-Forwarded-For": "192.0.2.7"}).status_code == 200


@needs_root
def test_flower_refuses_another_user(stack):
    url = f"http://127.0.0.1:{(port := free_port())}"
    stack.start_role("flower", flower_port=port)
    until(lambda: httpx.get(f"{url}/api/tasks", trust_env=False).status_code == 200)
    answers = as_stranger(*(("ask", "GET", url + path) for path in ("/", "/api/tasks", "/metrics", "/healthcheck")))
    assert [status for status, _ in answers] == [403, 403, 403, 200] and "REGATTA_API_KEY" in answers[0][1]


@needs_root
def test_an_open_api_serves_another_user_but_reads_no_path_for_them(fleet, models):
    http = fleet.start_api(allow_open=True)
    status, update = as_stranger(
        ("ask", "GET", http.base_url.join("/v1/status")),
        ("ask", "POST", http.base_url.join("/v1/update_weights"), {"model_path": models[1]}),
    )
    http.process.stop()
    assert (status[0], update[0]) == (200, 400) and "--weights-dir" in update[1]


@pytest.mark.parametrize(
    ("server_host", "client_host"),
    [("127.0.0.1", "127.0.0.1"), ("127.0.0.2", "127.0.0.2"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")],
)
@pytest.mark.parametrize("ending", ["close", "reset"])
def test_a_peer_has_an_owner_only_while_its_socket_is_open(server_host, client_host, ending):
    def family(host):
        return socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server, client = (
            socket.create_server((server_host, 0), family=family(server_host)),
            socket.socket(family(client_host)),
        )
    except OSError:
        pytest.skip("this host has no IPv6")
    with server, client:
        client.connect((client_host, server.getsockname()[1]))
        with server.accept()[0] as accepted:
            assert peer_uid(accepted) == os.geteuid()
            if os.geteuid() == 0:
                os.fchown(client.fileno(), NOBODY, -1)
                assert peer_uid(accepted) == NOBODY
            client.shutdown(socket.SHUT_WR)
            assert peer_uid(accepted) is not None
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", ending == "reset", 0))
            client.close()
            assert peer_uid(accepted) is None


@needs_root
@pytest.mark.parametrize("role", ["coordinator", "api", "worker"])
def test_each_role_closes_a_data_folder_that_was_open(stack, open_place, role):
    prompts = open_place / "downloads/prompts"
    prompts.parent.mkdir()
    prompts.write_text("private")
    assert as_stranger(("can_read", prompts)) == [True]
    options = {"coordinator": {"model": stack.model}, "api": {"port": free_port()}, "worker": {}}[role]
    stack.start_role(role, data_dir=open_place, **options)
    until(lambda: as_stranger(("can_read", prompts), ("can_read", open_place)) == [False, False])
    stack.processes[-1].destroy()


def test_a_shared_folder_stays_as_it_is_and_a_linked_store_is_closed(open_place):
    shared, elsewhere = open_place / "shared", open_place / "big disk"
    for folder, mode in ((shared, 0o1777), (elsewhere, 0o755)):
        folder.mkdir()
        folder.chmod(mode)
    (shared / "store").symlink_to(elsewhere)
    close_data_folder(shared, create=True)
    close_data_folder(open_place / "new/data", create=True)
    parts = [shared, elsewhere, shared / "archive", shared / "downloads", open_place / "new/data"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in parts] == [0o1777, *[0o700] * 4]


@needs_root
@pytest.mark.parametrize("part", ["archive", "store", "redis", "up.lock", "api-url", "a link", "its target", "."])
def test_a_part_that_another_user_has_made_is_refused_and_left_alone(open_place, part):
    shared, elsewhere = open_place / "shared", open_place / "elsewhere"
    shared.mkdir()
    shared.chmod(0o1777)
    elsewhere.mkdir()
    (shared / "downloads").symlink_to(elsewhere)
    theirs = {"a link": shared / "downloads", "its target": elsewhere}.get(part, shared / part)
    theirs.touch() if part in ("up.lock", "api-url") else theirs.mkdir(exist_ok=True)
    os.lchown(theirs, NOBODY, NOBODY)
    before = theirs.stat().st_mode
    with pytest.raises(StartupError, match=f"belongs to user {NOBODY}.*another --data-dir"):
        close_data_folder(shared, create=True)
    assert theirs.stat().st_mode == before


@pytest.mark.parametrize(("mode", "owner"), [(0o755, -1), (0o2775, -1), pytest.param(0o2775, NOBODY, marks=needs_root)])
def test_a_folder_with_other_uses_stays_open_and_all_our_parts_are_closed(open_place, mode, owner):
    (open_place / "colleague").mkdir()
    (open_place / "colleague").chmod(0o775)
    (open_place / "up.lock").touch()
    os.chown(open_place, owner, owner)
    open_place.chmod(mode)
    close_data_folder(open_place, create=True)
    with announcing_start(open_place, Meter("start", "checking")):
        others = {entry.name: entry.stat().st_mode & 0o077 for entry in open_place.iterdir()}
    assert (stat.S_IMODE(open_place.stat().st_mode), others.pop("colleague")) == (mode, 0o075)
    assert {"archive", "children.lock", "api-url", "starting.json"} <= others.keys() and not any(others.values())


def test_a_secret_given_as_a_flag_leaves_the_command_line(stack):
    stack.redis.execute_command("ACL", "SETUSER", "api", "on", ">hunter2", "~*", "&*", "+@all")
    http = stack.start_api(api_key="open sesame", redis_url=stack.redis_url.replace("//", "//api:hunter2@"))
    shown = " ".join(psutil.Process(http.process.pid).cmdline())
    assert "--port" in shown and "sesame" not in shown and "hunter2" not in shown
    assert http.get("/v1/operations").status_code == 401
    assert http.get("/v1/operations", headers={"Authorization": "Bearer open sesame"}).status_code == 200
