"""The Redis that `regatta up` starts when it is given none."""

import os
import secrets
import shutil
import socket
from contextlib import suppress
from itertools import product
from pathlib import Path
from urllib.parse import urlsplit

from orchestrator.cgroups import control_groups
from orchestrator.discovery import private_url, private_url_file, write_private
from orchestrator.errors import StartupError
from orchestrator.net.listening import http_url
from orchestrator.supervisor.child import Child, Tier

# These lie below the ephemeral ports, so no outgoing connection can take the port while Redis restarts.
_PORTS = range(20_000, 32_000)
_MEMORY_SHARE = 0.25
"""Redis may need twice its data while it rewrites its file, and the engines and the trainer need the rest."""
_CONFIGURATION = """\
bind {host}
port {port}
requirepass {password}
appendonly yes
# Redis syncs before it answers, so a power cut loses nothing that was acknowledged.
appendfsync always
save ""
maxmemory {memory}
maxmemory-policy noeviction
# A long log is freed on another thread when it expires.
lazyfree-lazy-expire yes
loglevel warning
"""


def _find_server() -> str:
    if server := shutil.which("redis-server") or shutil.which("valkey-server"):
        return str(Path(server).absolute())
    raise StartupError(
        "there is no redis-server or valkey-server on PATH: install one (apt-get install redis-server, "
        "brew install redis, or conda install -c conda-forge redis-server), or pass --redis-url"
    )


def _memory_limit() -> int:
    """The machine's memory, or the lowest limit of this process's control groups."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group, name in product(control_groups("memory"), ("memory.max", "memory.limit_in_bytes")):
        with suppress(OSError, ValueError):  # The group is of the other cgroup version, or has no limit.
            limits.append(int((group / name).read_text()))
    return min(limits)


def prepare(data_dir: Path, memory: int | None = None, address: tuple[str, int] | None = None) -> tuple[str, Child]:
    """Write the private Redis's configuration. Returns its URL and the process to start.

    Without an `address`, it listens on loopback.
    """
    command = [_find_server(), "./redis.conf"]
    try:
        url = _configure(data_dir, memory or int(_MEMORY_SHARE * _memory_limit()), address)
    except OSError as error:
        raise StartupError(f"cannot use --data-dir {data_dir}: {error}") from None
    environment = os.environ | {"LC_ALL": "C"}  # Redis refuses to start under a locale that is not installed.
    return url, Child("Redis", Tier.REDIS, command, environment, private_url_file(data_dir).parent)


def _configure(data_dir: Path, memory: int, address: tuple[str, int] | None) -> str:
    """Keep the last run's port and password if possible, so that a trainer can reconnect after a restart."""
    url_file = private_url_file(data_dir)
    folder = url_file.parent
    folder.mkdir(mode=0o700, exist_ok=True)
    folder.chmod(0o700)
    port = password = None
    with suppress(ValueError):
        last = urlsplit(private_url(data_dir) or "")
        port, password = last.port, last.password
    password = password or secrets.token_hex(24)
    host, port = address or ("127.0.0.1", _free_port(port))
    url = f"redis://:{password}@{urlsplit(http_url(host, port)).netloc}/0"
    write_private(folder / "redis.conf", _CONFIGURATION.format(host=host, port=port, password=password, memory=memory))
    write_private(url_file, url + "\n")
    return url


def _free_port(port: int | None) -> int:
    while port is None or not _is_free(port):
        port = secrets.choice(_PORTS)
    return port


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True
