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

from orchestrator.errors import StartupError
from orchestrator.supervisor.warden import Warden, signal_group

CAUSE_PREFIX = "regatta: "
FIRST_DELAY = 0.1
LONGEST_DELAY = 15.0
STEADY_AFTER = 20.0
"""Seconds of life after which a death no longer counts as a failure to start."""
MAX_FAILED_STARTS = 3

logger = logging.getLogger(__name__)


class Tier(IntEnum):
    """The highest is stopped first, so that each finds those below it still there."""

    REDIS = 0
    COORDINATOR = 1
    WORKERS = 2
    FRONT = 3


class Child:
    """It has a session of its own, so that Ctrl-C reaches only the supervisor, which then chooses the order."""

    def __init__(
        self, name: str, tier: Tier, command: Sequence[str], environment: Mapping[str, str], folder: Path | None = None
    ) -> None:
        self.name, self.tier = name, tier
        self._command, self._environment, self._folder = command, environment, folder
        self._process: subprocess.Popen[str] | None = None
        self._relay: threading.Thread | None = None
        self._cause: str | None = None
        self._last_line = ""
        self._failures = 0
        self._started_at = self._due_at = 0.0

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def tend(self, warden: Warden, *, proven: bool) -> None:
        """Start it when that is due. Unless it is `proven` to work, a failure to start raises its cause."""
        if self._process is None:
            if time.monotonic() >= self._due_at:
                try:
                    self._start(warden)
                except OSError as error:
                    self._fail(f"could not be run ({error})", proven)
        elif (status := self._process.poll()) is not None:
            self.reap(warden, deadline=0)
            ending = f"exited with status {status} ({self._cause or self._last_line or 'no output'})"
            self._fail(f"was killed by signal {-status}" if status < 0 else ending, proven)

    def ask_to_stop(self) -> None:
        if self._process:
            self._process.terminate()
            self._process.send_signal(signal.SIGCONT)  # A stopped process would not see it.

    def reap(self, warden: Warden, deadline: float) -> None:
        """Wait for it until the deadline, and then kill what is left of it and of its own children."""
        process, self._process = self._process, None
        if process is None:
            return
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            logger.warning("%s did not stop; killing it", self.name)
        self._await_output(0.5)  # Time for an engine whose consumer has died to hand back its rollouts.
        signal_group(process.pid, signal.SIGKILL)
        process.wait()
        self._await_output(2)
        warden.release(process.pid)

    def _fail(self, how: str, proven: bool) -> None:
        self._failures = 1 if time.monotonic() - self._started_at > STEADY_AFTER else self._failures + 1
        if not proven and (self._cause or self._failures >= MAX_FAILED_STARTS):
            raise StartupError(self._cause or f"{self.name} cannot start: it {how}")
        delay = min(FIRST_DELAY * 2 ** min(self._failures - 1, 10), LONGEST_DELAY)
        self._due_at = time.monotonic() + delay
        logger.error("%s %s; restarting it in %.1f s", self.name, how, delay)

    def _start(self, warden: Warden) -> None:
        self._cause, self._last_line, self._started_at = None, "", time.monotonic()
        self._process = subprocess.Popen(
            self._command,
            env=self._environment,
            cwd=self._folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        warden.watch(self._process.pid, self.tier.value)
        self._relay = threading.Thread(target=self._pass_on, args=(self._process.stdout,), daemon=True)
        self._relay.start()

    def _await_output(self, timeout: float) -> None:
        """The output ends when the last process of the group does."""
        if self._relay:
            self._relay.join(timeout)

    def _pass_on(self, output: IO[str]) -> None:
        with output:
            for line in output:
                self._last_line = line.strip() or self._last_line
                if line.startswith(CAUSE_PREFIX):
                    self._cause = line.removeprefix(CAUSE_PREFIX).strip()
                elif self.tier is not Tier.REDIS:  # It advises on kernel tuning. Its clients report its troubles.
                    with suppress(OSError):  # The child must not block because our own reader has gone.
                        sys.stderr.write(line)
