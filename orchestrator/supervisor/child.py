"""One supervised process."""

import logging
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import IO

from tenacity import RetryCallState, Retrying, wait_exponential

from orchestrator.errors import StartupError
from orchestrator.supervisor.watchdog import Watchdog, signal_group

CAUSE_PREFIX = "regatta: "
RESTART_DELAY = wait_exponential(multiplier=0.1, max=15)
STEADY_AFTER = 20.0
"""A child that dies after running for this many seconds does not count as having failed to start."""
MAX_FAILED_STARTS = 3

logger = logging.getLogger(__name__)


class Tier(IntEnum):
    """The order of shutdown. The highest tier stops first, so each process outlives those that depend on it."""

    REDIS = 0
    COORDINATOR = 1
    WORKERS = 2
    FRONT = 3
    TRAINER = 4


class Child:
    """Each child has its own session, so Ctrl-C reaches only the supervisor, which stops the children in order."""

    _stdin = subprocess.DEVNULL

    def __init__(
        self, name: str, tier: Tier, command: Sequence[str], environment: Mapping[str, str], folder: Path | None = None
    ) -> None:
        self.name, self.tier = name, tier
        self._command, self._environment, self._folder = command, environment, folder
        self._process: subprocess.Popen[str] | None = None
        self._relay: threading.Thread | None = None
        self._cause: str | None = None
        self._last_line = ""
        # The supervisor's loop cannot sleep for one child, so this only counts attempts for `RESTART_DELAY`.
        self._starts = RetryCallState(Retrying(), None, (), {})
        self._started_at = self._due_at = 0.0

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def keep_running(self, watchdog: Watchdog, *, was_ready: bool) -> None:
        """Start or restart the process when that is due. Until the fleet has been ready, a failed start raises."""
        if self._process is None:
            if time.monotonic() >= self._due_at:
                try:
                    self._start(watchdog)
                except OSError as error:
                    self._fail(f"could not be run ({error})", was_ready)
        elif (status := self._process.poll()) is not None:
            self.reap(watchdog, deadline=0)
            ending = f"exited with status {status} ({self._cause or self._last_line or 'no output'})"
            self._fail(f"was killed by signal {-status}" if status < 0 else ending, was_ready)

    def ask_to_stop(self) -> None:
        if self._process:
            self._process.terminate()
            self._process.send_signal(signal.SIGCONT)  # A suspended process would not act on SIGTERM.

    def reap(self, watchdog: Watchdog, deadline: float) -> None:
        """Wait for the process until the deadline, then kill whatever is left of its process group."""
        process, self._process = self._process, None
        if process is None:
            return
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            logger.warning("%s did not stop; killing it", self.name)
        self._await_output(0.5)  # This lets an engine whose consumer has died hand back its rollouts.
        signal_group(process.pid, signal.SIGKILL)
        process.wait()
        self._await_output(2)
        watchdog.release(process.pid)

    def _fail(self, how: str, was_ready: bool) -> None:
        if time.monotonic() - self._started_at > STEADY_AFTER:
            self._starts.attempt_number = 1
        if not was_ready and (self._cause or self._starts.attempt_number >= MAX_FAILED_STARTS):
            raise StartupError(self._cause or f"{self.name} cannot start: it {how}")
        delay = RESTART_DELAY(self._starts)
        self._starts.prepare_for_next_attempt()
        self._due_at = time.monotonic() + delay
        logger.error("%s %s; restarting it in %.1f s", self.name, how, delay)

    def _start(self, watchdog: Watchdog) -> None:
        self._cause, self._last_line, self._started_at = None, "", time.monotonic()
        self._process = subprocess.Popen(
            self._command,
            env=self._environment,
            cwd=self._folder,
            stdin=self._stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        watchdog.watch(self._process.pid, self.tier.value)
        self._relay = threading.Thread(target=self._relay_output, args=(self._process.stdout,), daemon=True)
        self._relay.start()

    def _await_output(self, timeout: float) -> None:
        """Wait for the output pipe to close, which happens when the last process of the group exits."""
        if self._relay:
            self._relay.join(timeout)

    def _relay_output(self, output: IO[str]) -> None:
        with output:
            for line in output:
                self._relay_line(line)

    def _relay_line(self, line: str) -> None:
        self._last_line = line.strip() or self._last_line
        if line.startswith(CAUSE_PREFIX):
            self._cause = line.removeprefix(CAUSE_PREFIX).strip()
        elif self.tier is Tier.REDIS:  # Redis prints mostly advice, and the roles log its outages.
            if "AOF fsync policy" in line:
                self._cause = f"Redis cannot write to its disk: make room in {self._folder}"
        else:
            with suppress(OSError):  # The pipe is drained even if stderr is closed, or the child would block.
                sys.stderr.write(line)
