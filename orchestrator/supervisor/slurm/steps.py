"""The workers of a Slurm job: a step of `regatta join` on each node, so that the loss of one node ends no other's."""

import logging
import subprocess
from collections.abc import Sequence

from orchestrator.errors import StartupError
from orchestrator.ledger.fleet import Snapshot
from orchestrator.supervisor.child import MAX_FAILED_STARTS, Child, Tier
from orchestrator.supervisor.join import JOINED
from orchestrator.supervisor.roles import REGATTA
from orchestrator.supervisor.slurm.allocation import Share, for_srun, srun
from orchestrator.supervisor.watchdog import Watchdog

logger = logging.getLogger(__name__)


class Step(Child):
    _stdin = subprocess.PIPE

    def __init__(self, share: Share, environment: dict[str, str]) -> None:
        # Slurm sets this variable anew for a step, so the step itself has to narrow it.
        gpus = ["env", f"CUDA_VISIBLE_DEVICES={','.join(share.gpus)}"] if share.gpus else []
        where = [f"--nodelist={share.node}", "--immediate=60"]
        command = [*srun(1), *where, *gpus, *REGATTA, "join", f"--workers={share.workers}", "--until-eof"]
        super().__init__(f"the step on {share.node}", Tier.WORKERS, command, for_srun(environment))
        self._node = share.node
        self._failed_starts = 0
        self.has_joined = False

    @property
    def is_lost(self) -> bool:
        return self._failed_starts >= MAX_FAILED_STARTS

    def keep_running(self, watchdog: Watchdog, *, was_ready: bool) -> None:
        if not self.is_lost:
            super().keep_running(watchdog, was_ready=was_ready)

    def ask_to_stop(self) -> None:
        """srun would answer SIGTERM by killing the workers, which could then hand nothing back."""
        if self._process and self._process.stdin:
            self._process.stdin.close()

    def _fail(self, how: str, was_ready: bool) -> None:
        self._failed_starts += not self.has_joined
        self.has_joined = False
        if not was_ready and (self._cause or self.is_lost):
            raise StartupError(f"on {self._node}, {self._cause or f'the workers cannot start: srun {how}'}")
        if self.is_lost:
            logger.error("%s %s; the job goes on without that node", self.name, how)
        else:
            super()._fail(how, was_ready)

    def _relay_line(self, line: str) -> None:
        if line.strip().endswith(JOINED):
            self.has_joined, self._failed_starts = True, 0
            logger.info("the workers on %s have joined", self._node)
        else:
            super()._relay_line(line)


class Steps:
    def __init__(self, shares: Sequence[Share]) -> None:
        self._shares = shares
        self._steps: list[Step] = []

    def prepare(self, environment: dict[str, str], weight_bytes: int) -> list[Child]:
        self._steps = [Step(share, environment) for share in self._shares]
        return [*self._steps]

    def are_loaded(self, fleet: Snapshot) -> bool:
        return all(step.has_joined for step in self._steps)

    @property
    def are_lost(self) -> bool:
        return all(step.is_lost for step in self._steps)
