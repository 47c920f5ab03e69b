"""Ends the supervisor's children if the supervisor is killed.

The watchdog is a process of its own, run as a script so that it starts at once. It reads `GROUP TIER` when a process
group starts and `GROUP` when it has ended. The end of its input means that the supervisor has gone.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import IO

GRACE = 2.0


def signal_group(group: int, number: int) -> bool:
    """Signal a process group. Returns False if it has no process left."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):  # macOS raises PermissionError for a group of zombies.
        return False
    return True


class Watchdog:
    def __init__(self, lock: IO[str]) -> None:
        """The watchdog holds `lock` until the last child has gone."""
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )

    def watch(self, group: int, tier: int) -> None:
        self._tell(f"{group} {tier}\n")

    def release(self, group: int) -> None:
        self._tell(f"{group}\n")

    def close(self) -> None:
        self._process.communicate()

    def _tell(self, line: str) -> None:
        if self._process.stdin:
            with suppress(BrokenPipeError):  # A fleet without a watchdog still works.
                self._process.stdin.write(line.encode())


def _end(groups: list[int]) -> None:
    deadline = time.monotonic() + GRACE
    for group in groups:
        signal_group(group, signal.SIGTERM)
    while (groups := [group for group in groups if signal_group(group, 0)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    for group in groups:
        signal_group(group, signal.SIGKILL)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # A service manager sends these to every process.
        signal.signal(number, signal.SIG_IGN)
    tiers: dict[int, int] = {}
    for line in sys.stdin:
        match [int(word) for word in line.split()]:
            case [group, tier]:
                tiers[group] = tier
            case [group]:
                del tiers[group]
    for tier in sorted(set(tiers.values()), reverse=True):
        _end([group for group in tiers if tiers[group] == tier])


if __name__ == "__main__":
    main()
