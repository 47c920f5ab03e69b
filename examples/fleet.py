"""Starts a private fleet for an example, in a temporary data folder."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator import Client
from orchestrator.discovery import private_url_file
from orchestrator.errors import StartupError, Unavailable


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def temporary_fleet(model: str, *flags: str, port: int | None = None) -> Iterator[Client]:
    # These would point the example at a fleet that somebody else is using, and replace its weights.
    for name in ("REGATTA_REDIS_URL", "REGATTA_API_URL", "REGATTA_WEIGHTS_DIR"):
        os.environ.pop(name, None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM then stops the fleet, as Ctrl-C does.
    port = port or free_port()
    with tempfile.TemporaryDirectory(prefix="regatta-example-") as folder:
        os.environ["REGATTA_DATA_DIR"] = folder  # A trainer in a child process then finds this fleet by itself.
        command = [sys.executable, "-m", "orchestrator", "up", "--no-flower", "--port", str(port), *flags]
        log = Path(folder, "up.log")
        with log.open("wb") as output:
            up = subprocess.Popen([*command, "--model", model], stdout=output, stderr=output)
        try:
            with _connect(up, Path(folder), log) as client:
                yield client
        finally:
            up.terminate()
            up.wait()


def _connect(up: subprocess.Popen[bytes], data_dir: Path, log: Path) -> Client:
    while up.poll() is None:
        with suppress(FileNotFoundError, StartupError, Unavailable):
            url = private_url_file(data_dir).read_text().strip()
            with Client(url) as probe:
                if probe.status()["problem"] is None:
                    return Client(url)
        time.sleep(0.2)
    raise SystemExit(f"the fleet did not start:\n{log.read_text()}")
