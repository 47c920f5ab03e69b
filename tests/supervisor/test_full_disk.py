"""The disk of `regatta up`'s own Redis fills up, and later has room again."""

import os
import shlex
from contextlib import suppress
from shutil import which

import psutil
import pytest

from orchestrator.errors import Unavailable
from tests.checks import PROMPT, start
from tests.scale.recipes import COLUMNS
from tests.stack import ROOT, until
from tests.up import Up


def test_a_full_disk_is_named_and_loses_nothing_that_was_acknowledged(tmp_path, models):
    # Each Redis that is started has the limit on its files that `blocks` holds, and gets an error beyond it.
    blocks, wrapper = tmp_path / "blocks", tmp_path / "bin" / "redis-server"
    blocks.write_text("unlimited")
    wrapper.parent.mkdir()
    server, limit = shlex.quote(which("redis-server") or which("valkey-server")), shlex.quote(str(blocks))
    wrapper.write_text(f'#!/bin/sh\ntrap "" XFSZ\nulimit -f "$(cat {limit})"\nexec {server} "$@"\n')
    wrapper.chmod(0o700)
    environment = {"PATH": f"{wrapper.parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    with (
        Up(tmp_path, models[0], environment, no_flower=True, engine=COLUMNS) as up,
        up.await_ready().client() as client,
    ):
        client.pause("keep")
        size = max(path.stat().st_size for path in up.data_dir.rglob("*.incr.aof")) + 2**17
        blocks.write_text(str(size // 512))
        (redis,) = up.processes("redis-server") or up.processes("valkey-server")
        redis.rlimit(psutil.RLIMIT_FSIZE, (size, size))
        handles = []
        with pytest.raises(Unavailable):
            for _ in range(1000):
                handles.append(start(client, 3))
        until(lambda: up.log().count("restarting it") >= 3)

        blocks.write_text("unlimited")
        for redis in up.processes("redis-server") or up.processes("valkey-server"):
            with suppress(psutil.NoSuchProcess):
                redis.kill()  # A limit cannot be raised again, so this one's successor has the room.
        until(client.resume)
        assert {len(handle.result(60)["samples"][0]["token_ids"]) for handle in handles} == {3}
        assert client.generate(PROMPT, max_tokens=2) and until(up.healthy)
        until(lambda: client.status()["archive"]["rollouts"] > len(handles))
        assert "Redis cannot write to its disk" in up.log() and "Traceback" not in up.log()
