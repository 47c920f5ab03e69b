"""The nodes and GPUs that Slurm has given the job, and which of them the workers get."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.errors import StartupError

_DESCRIBE = 'echo "regatta-node $SLURM_NODEID $SLURMD_NODENAME $SLURM_LAUNCH_NODE_IPADDR $CUDA_VISIBLE_DEVICES"'
_NARROWING = ("SLURM_GPUS", "SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NTASKS", "SLURM_NPROCS")
"""srun would take these of the job's variables for a step's own request, and a step here needs its whole node."""


class Node(NamedTuple):
    name: str
    gpus: list[str]


class Share(NamedTuple):
    """What the fleet runs on one node."""

    node: str
    gpus: list[str]
    workers: int


def srun(nodes: int) -> list[str]:
    """The start of a command that runs one task on each node, beside the trainer's own steps."""
    counts = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    return ["srun", *counts, "--overlap", "--export=ALL", "--cpu-bind=none", "--mpi=none", "--job-name=regatta"]


def for_srun(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not name.startswith(_NARROWING)}


def survey() -> tuple[list[Node], str]:
    """Return the job's nodes, with this one first, and the address at which the others reach this one.

    The others are asked, because a machine's own name often resolves to loopback.
    """
    command = [*srun(int(os.environ["SLURM_JOB_NUM_NODES"])), "--input=none", "sh", "-c", _DESCRIBE]
    done = subprocess.run(command, env=for_srun(os.environ), capture_output=True, text=True)
    if done.returncode:
        raise StartupError(f"srun cannot run on the job's nodes: {done.stderr}")
    here = os.environ.get("SLURMD_NODENAME")
    # A site's prolog may print lines of its own.
    rows = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("regatta-node ")]
    rows.sort(key=lambda row: (row[1] != here, int(row[0])))
    nodes = [Node(name, gpus[0].split(",") if gpus else []) for _, name, _, *gpus in rows]
    return nodes, "127.0.0.1" if nodes[-1].name == here else rows[-1][2]


def default_trainer_gpus(nodes: Sequence[Node]) -> int:
    return len(nodes[0].gpus) if len(nodes) > 1 else len(nodes[0].gpus) // 2


def divide(nodes: Sequence[Node], trainer_gpus: int, ranks: int, workers: int | None) -> list[Share]:
    """The trainer has the job's first GPUs, and each worker `ranks` of the rest. Without GPUs, all nodes are shared."""
    if not any(node.gpus for node in nodes):
        return [Share(node.name, [], workers or 1) for node in nodes]
    shares, to_skip = [], trainer_gpus
    for node in nodes:
        free, to_skip = node.gpus[to_skip:], max(to_skip - len(node.gpus), 0)
        if fitting := len(free) // ranks:
            shares.append(Share(node.name, free[: fitting * ranks], workers or fitting))
    if not shares:
        raise StartupError(
            f"a worker needs {ranks} of one node's GPUs, and the trainer's {trainer_gpus} leave no node that many; "
            "ask Slurm for more, or lower --trainer-gpus"
        )
    return shares
