"""The `regatta` command, which kills itself between a pop and its claim, or just before it sends a task's callback."""

import os
import runpy
import signal

from orchestrator.broker.transport import Channel
from orchestrator.ledger.tickets import Tickets


def die(*_args, **_options):
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    setattr(*{"claim": (Tickets, "claim"), "callback": (Channel, "_put")}[os.environ["DIE_AT"]], die)
    runpy.run_module("orchestrator", run_name="__main__")
