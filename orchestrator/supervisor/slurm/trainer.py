"""The user's own command, which runs once beside the fleet."""

import subprocess
from collections.abc import Mapping, Sequence

from orchestrator.errors import StartupError
from orchestrator.supervisor.child import Child, Tier
from orchestrator.supervisor.watchdog import Watchdog


class Trainer(Child):
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        super().__init__("the trainer", Tier.TRAINER, command, environment)
        self.status: int | None = None
        """Its exit status as a shell would give it, once it has ended."""

    def keep_running(self, watchdog: Watchdog, *, was_ready: bool) -> None:
        if self._process is None and self.status is None:
            try:
                self._process = subprocess.Popen(
                    self._command, env=self._environment, start_new_session=True, text=True
                )
            except OSError as error:
                raise StartupError(f"cannot run the trainer {self._command[0]}: {error.strerror}") from None
            watchdog.watch(self._process.pid, self.tier.value)
        elif self._process and self._process.poll() is not None:
            self.reap(watchdog, deadline=0)

    def send_signal(self, number: int, *_: object) -> None:
        if self._process:
            self._process.send_signal(number)

    def reap(self, watchdog: Watchdog, deadline: float) -> None:
        """It may be saving a checkpoint, so only Slurm sets it a deadline."""
        if self._process:
            status = self._process.wait()
            self.status = status if status >= 0 else 128 - status
        super().reap(watchdog, deadline)
