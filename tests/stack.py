"""Real processes for tests: a Redis, and any mix of roles on it."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from shutil import which

import httpx
import psutil
import redis

from orchestrator.client import Client
from orchestrator.errors import Unavailable
from orchestrator.store.versions import VersionStore

ROOT = Path(__file__).parent.parent

# Each pytest process has its own, below those that the system hands out. Two runs start at different places.
_PORTS_EACH = 2500
_FIRST_PORT = 10_000 + _PORTS_EACH * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw7").removeprefix("gw")) % 8)
_places = count(os.getpid() * 97)


def free_port():
    """Nothing else takes it before its role binds it, or while that restarts."""
    for place in islice(_places, _PORTS_EACH):
        port = _FIRST_PORT + place % _PORTS_EACH
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no port is free")


def until(condition, timeout=90, interval=0.02):
    """The condition's first true value. A fleet that is unreachable counts as false."""
    deadline = time.monotonic() + timeout
    while True:
        with suppress(Unavailable, httpx.TransportError, redis.ConnectionError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(interval)


def clean_environment():
    """Children may cache bytecode, since each would otherwise spend seconds compiling its imports."""
    unwanted = ("REGATTA_", "CELERY_", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}


def flags(options):
    named = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    return [name if value is True else f"{name}={value}" for name, value in named.items()]


class Process(subprocess.Popen):
    """A child that logs to a file."""

    def __init__(self, command, log, **options):
        self.log_path = log
        with log.open("ab") as output:
            super().__init__(command, stdout=output, stderr=output, start_new_session=True, **options)

    def log(self):
        return self.log_path.read_text()

    def children(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    def stop(self):
        self.terminate()
        return self.wait(60)

    def destroy(self):
        if self.poll() is None:
            children = self.children()
            self.kill()
            self.wait()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()


class Stack:
    """`Stack(folder, model).start(workers=2)` gives a fleet. Keyword arguments are the roles' flags."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.data_dir = folder / "data"
        self.processes, self.workers = [], []
        self.redis_port = free_port()
        self.redis_url = f"redis://127.0.0.1:{self.redis_port}/0"
        self.redis = redis.Redis.from_url(self.redis_url, decode_responses=True)
        self.start_redis()
        self.client = Client(self.redis_url)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        for process in reversed(self.processes):
            process.destroy()

    def logs(self):
        return "\n".join(f"--- {process.log_path.name}\n{process.log()[-4000:]}" for process in self.processes)

    def start(self, workers=1, coordinator=None, **worker_flags):
        store = VersionStore(self.data_dir / "store")
        if not store.initialised and "model" not in (coordinator or {}):
            store.initialise(str(self.model))  # Each coordinator would spend seconds on importing transformers.
        self.start_coordinator(**coordinator or {})
        for _ in range(workers):
            self.start_worker(**worker_flags)
        # Until it says so, a new leader is still resending every message that is missing from its queue.
        until(lambda: "leading on version" in self.coordinator.log())
        self.await_workers(workers)
        return self

    def start_redis(self, *extra):
        server = which("redis-server") or which("valkey-server")
        folder = self.folder / "redis"
        folder.mkdir(parents=True, exist_ok=True)
        options = f"--bind 127.0.0.1 --port {self.redis_port} --loglevel warning".split()
        # Never rewritten, so that the chaos checker can read every write in it.
        options += ["--appendonly", "yes", "--appendfsync", "always", "--auto-aof-rewrite-percentage", "0"]
        # Redis inherits Python's disregard of SIGXFSZ, so a limit on the size of its files acts like a full disk.
        command = [server, *options, "--lazyfree-lazy-expire", "yes", "--save", "", "--dir", str(folder), *extra]
        self.redis_server = self._spawn("redis", command, restore_signals=False)
        until(self.redis.ping)

    def start_role(self, role, env=None, module="orchestrator", **options):
        options = {"data_dir": self.data_dir, "redis_url": self.redis_url} | options
        return self._spawn(role, [sys.executable, "-m", module, role, *flags(options)], env)

    def start_module(self, module, *arguments):
        return self._spawn(module.rpartition(".")[2], [sys.executable, "-m", module, *map(str, arguments)])

    def start_coordinator(self, **options):
        self.coordinator = self.start_role("coordinator", **{"model": self.model} | options)
        return self.coordinator

    def start_worker(self, env=None, **options):
        steering = self.folder / f"steering-{len(self.workers)}"
        steering.mkdir()
        options = {"threads": 1, "num_kv_blocks": 512, "engine": "tests.engines:SteeredEngine"} | options
        worker = self.start_role("worker", {"STEERING": str(steering)} | (env or {}), **options)
        worker.steering = steering
        self.workers.append(worker)
        return worker

    def steer(self, switch, on=True, workers=None):
        """Switch a fault of tests/engines.py: slow (20 ms a step), hold_{step,load,compile}, refuse_load or raise."""
        for worker in workers or self.workers:
            (worker.steering / switch).touch() if on else (worker.steering / switch).unlink(missing_ok=True)

    def reset_faults(self):
        for worker in self.workers:
            for switch in worker.steering.iterdir():
                switch.unlink()

    def reset(self):
        """Leave the fleet idle, awake and running, with no fault switched on."""
        self.reset_faults()
        self.client.abort(abort_all=True)
        self.client.wakeup()
        self.client.resume()

    def start_api(self, port=None, **options):
        """Returns an HTTP client for it, whose `process` is the API's."""
        port = port or free_port()
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
        http.process = self.start_role("api", port=port, **options)
        until(lambda: http.get("/health") is not None)
        return http

    def await_workers(self, count):
        """The status of the loaded workers, once there are that many and a coordinator leads."""

        def loaded():
            status = self.client.status()
            workers = [worker for worker in status["workers"] if worker["state"] != "starting"]
            return len(workers) == count and self.client.fleet.snapshot().has_leader and [workers]

        return until(loaded)[0]

    def total(self, name):
        """A figure of the workers' status, such as `running`, over all of them."""
        return sum(worker[name] for worker in self.client.status()["workers"])

    def consumer_of(self, worker):
        """The process that a worker's status entry belongs to."""
        parent = psutil.Process(worker["pid"]).ppid()
        return next(process for process in self.workers if process.pid == parent)

    def signal_engine(self, worker, number=signal.SIGKILL):
        self.consumer_of(worker)  # Only an engine that this stack started.
        os.kill(worker["pid"], number)

    def kill_engine_and_hold_the_next(self):
        """The next engine waits before its first load. Held in a step instead, it would hold up every update too."""
        self.steer("hold_step")
        self.steer("hold_load")
        self.signal_engine(self.client.status()["workers"][0])

    def redis_writes(self):
        """Every command that has changed Redis's data, from its append-only file."""
        for path in sorted((self.folder / "redis").rglob("*.aof")):
            with path.open("rb") as file:
                while (header := file.readline()).startswith(b"*"):
                    yield [file.read(int(file.readline()[1:] or 0) + 2)[:-2] for _ in range(int(header[1:]))]

    def _spawn(self, name, command, env=None, **options):
        environment = clean_environment() | {"PYTHONPATH": str(ROOT)} | (env or {})
        log = self.folder / f"{len(self.processes)}-{name}.log"
        self.processes.append(Process(command, log, env=environment, cwd=self.folder, **options))
        return self.processes[-1]
