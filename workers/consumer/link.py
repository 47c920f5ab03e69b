"""The consumer's end of one engine process."""

import socket
import subprocess
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from orchestrator.errors import StartupError
from workers.replica.messages import Done, FreeSlots, Job, Limits, Ping, Startup

PING_INTERVAL = 0.25
EXIT_TIMEOUT = 3.0
START_TIMEOUT = 300.0


class EngineLink:
    def __init__(self, startup: Startup) -> None:
        self.worker_id = startup.worker_id
        self.limits: Limits | None = None
        self.failure: StartupError | None = None
        self.served = False
        self._step_timeout = startup.worker.step_timeout
        self._slots = FreeSlots()
        self._sent = 0
        self._in_pipe: deque[tuple[int, str, int]] = deque()
        """For recent jobs: `_sent` after each, its subqueue, and its number of sequences."""
        self._waiting: dict[str, Callable[[Exception | None], None]] = {}
        self._closed = threading.Event()
        self._sending = threading.Lock()
        self._waiting_lock = threading.Lock()
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "workers.replica.process", str(theirs.fileno())]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self._pipe: Connection = Connection(self._socket.dup().detach())
        self._send(startup)
        threading.Thread(target=self._ping, daemon=True).start()

    @property
    def room(self) -> int:
        """The engine's free slots, less the sequences that are on their way to it."""
        slots = self._slots
        return slots.free - (self._sent - slots.received)

    def wanted_queues(self) -> tuple[str, ...]:
        return self._slots.queues if self.room > 0 else ()

    def held(self) -> Counter[str]:
        """Count the engine's unfinished sequences by subqueue, with those that are on their way to it."""
        with self._waiting_lock:
            slots = self._slots
            while self._in_pipe and self._in_pipe[0][0] <= slots.received:
                self._in_pipe.popleft()
            return sum((Counter({name: count}) for _, name, count in self._in_pipe), Counter(slots.held))

    def submit(self, job: Job, on_done: Callable[[Exception | None], None]) -> None:
        """`on_done` is called once, with the engine's refusal if there is one, even if the engine dies or has died."""
        with self._waiting_lock:
            if self._closed.is_set():
                on_done(None)
                return
            self._waiting[job.claim_id] = on_done
            self._sent += len(job.unfinished)
            self._in_pipe.append((self._sent, job.subqueue, len(job.unfinished)))
        self._send(job)

    def listen(self, on_free_slots: Callable[[], None]) -> int:
        """Handle the engine's messages until it exits. Returns its exit status.

        An engine that sends nothing for --step-timeout is killed, since it may be deadlocked or frozen.
        """
        with suppress(EOFError, OSError):
            while self._pipe.poll(self._step_timeout if self.limits else max(self._step_timeout, START_TIMEOUT)):
                match self._pipe.recv():
                    case Limits() as limits:
                        self.limits = limits
                    case FreeSlots() as slots:
                        self._slots, self.served = slots, self.served or slots.free > 0
                        on_free_slots()
                    case Done(claim_ids, refusal):
                        for claim_id in claim_ids:
                            self._waiting.pop(claim_id)(refusal)
                    case StartupError() as failure:
                        self.failure = failure
        self._slots = FreeSlots()
        try:
            return self._process.wait(EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()

    def disconnect(self) -> None:
        """Close the connection, which makes the engine exit and `listen` return."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._waiting_lock:
            self._closed.set()
        with self._sending:
            self._pipe.close()
            self._socket.close()
        while self._waiting:
            self._waiting.popitem()[1](None)

    def _send(self, message: object) -> None:
        with self._sending, suppress(OSError):  # `listen` finds out that the engine has gone.
            self._pipe.send(message)

    def _ping(self) -> None:
        while not self._closed.wait(PING_INTERVAL):
            self._send(Ping())
