"""`regatta up` as a user runs it."""

import shlex
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil

from orchestrator.client import Client
from tests.stack import Process, clean_environment, flags, free_port, until

READY = "Ctrl-C stops everything."


def alive(processes):
    """A zombie has ended, however long init takes to collect it."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


class Up(Process):
    """Keyword arguments are its flags."""

    def __init__(self, folder, model, env=None, program=(sys.executable, "-m", "orchestrator"), **options):
        self.program, self.data_dir = program, folder / "data dir"
        self.environment = clean_environment() | {"REGATTA_DATA_DIR": str(self.data_dir)} | (env or {})
        options = {"model": model, "port": free_port(), "flower_port": free_port(), "num_kv_blocks": 256} | options
        self.url, self.flower_url = (f"http://127.0.0.1:{options[name]}" for name in ("port", "flower_port"))
        log = folder / f"up-{len(list(folder.glob('up-*.log')))}.log"
        super().__init__([*program, "up", *flags(options)], log, env=self.environment, cwd=folder)

    def __exit__(self, *_):
        self.destroy()
        print(self.log())

    def await_ready(self):
        until(lambda: READY in self.log() or self.poll() is not None, timeout=200)
        assert self.poll() is None, self.log()
        return self

    def cause(self):
        """The line with which it refuses to start."""
        assert self.wait(200) == 1
        assert "Traceback" not in self.log()
        causes = [line for line in self.log().splitlines() if line.startswith("regatta: ")]
        assert causes == self.log().splitlines()[-1:]
        return causes[0]

    def connection(self):
        return read_exports(subprocess.check_output([*self.program, "connection"], env=self.environment, text=True))

    def client(self):
        return Client(self.connection()["REGATTA_REDIS_URL"])

    def processes(self, word):
        """The descendants with this word in their command line."""
        found = []
        for child in alive(self.children()):
            with suppress(psutil.NoSuchProcess):
                if word in child.cmdline() or word in child.name():
                    found.append(child)
        return found

    def healthy(self):
        return httpx.get(f"{self.url}/health", trust_env=False).status_code == 200


def read_exports(text):
    return dict(word.split("=", 1) for word in shlex.split(text) if word != "export")
