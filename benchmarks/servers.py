"""The servers under measurement."""

import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.stack import ROOT, Process, clean_environment, free_port


class Server:
    """One that runs already has only a URL. One with a command is started here, so it can be timed and weighed."""

    def __init__(self, folder: Path, name: str, command: str | None = None, url: str | None = None) -> None:
        port = free_port()
        self.http = httpx.Client(base_url=(url or f"http://127.0.0.1:{port}").removesuffix("/v1"), timeout=1800)
        self.command = shlex.split(command.replace("{port}", str(port))) if command else None
        self.step_log = folder / f"{name}.steps"
        self._log = folder / f"{name}.log"
        self._process: Process | None = None

    def start(self) -> float:
        """Seconds until the first token."""
        start = time.perf_counter()
        if self.command:
            environment = clean_environment() | {"PYTHONPATH": str(ROOT), "STEP_LOG": str(self.step_log)}
            self._process = Process(self.command, self._log, env=environment)
        while self._process is None or self._process.poll() is None:
            with suppress(httpx.HTTPError if self._process else ()):
                model = self.http.get("/v1/models").raise_for_status().json()["data"][0]["id"]
                # A prompt of one token kills vLLM's engine on a hybrid.
                body = {"model": model, "prompt": [100, 100], "max_tokens": 1}
                self.http.post("/v1/completions", json=body).raise_for_status()
                return time.perf_counter() - start
            time.sleep(0.05)
        raise SystemExit(f"{self.command} did not start:\n{self._process.log()[-2000:]}")

    def stop(self) -> None:
        if self._process:
            self._process.stop()

    def mebibytes(self) -> float:
        """Proportional set size of all its processes, so that shared pages count once."""
        assert self._process
        processes = [psutil.Process(self._process.pid), *self._process.children()]
        return float(sum(process.memory_full_info().pss for process in processes)) / 2**20


def regatta(folder: Path, name: str, model: str, flags: str = "") -> Server:
    """The whole stack, Flower included."""
    command = [sys.executable, "-m", "orchestrator", "up", "--model", model, "--data-dir", str(folder / name)]
    return Server(folder, name, f"{shlex.join(command)} --port {{port}} --flower-port {free_port()} {flags}")
