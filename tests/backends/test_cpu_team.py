"""How the cpu back end's threads share a job's tasks."""

import numpy as np
import pytest

from orchestrator.checkpoints.weight_specs import Matmul, Module
from workers.backends.cpu import dense, program, target
from workers.backends.cpu.packing import CpuStaging
from workers.backends.memory import BFLOAT16


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
@pytest.mark.parametrize("panels", [1, 2, 5, 23])
def test_each_task_is_performed_once_whichever_thread_takes_it(threads, panels):
    """With more threads than cores, shares are taken from both ends. A task done twice would add its result twice."""
    spec = Matmul((Module("dense", panels * target.PANEL),), 64, bias=False, writes="out")
    matrix = CpuStaging(paired=False).matrix(spec, np.ones((spec.outputs, 64), BFLOAT16), None)
    source, out = np.ones((3, 64), np.float32), np.zeros((3, matrix.outputs), np.float32)
    tasks, *division = dense.plan_tasks(3, matrix.turns, matrix.num_panels, threads)
    arrays, jobs = (out.ctypes.data, matrix.outputs, source.ctypes.data, 64, 3), program.Program()
    for _ in range(2000):
        jobs.add(program.MATMUL, tasks, *arrays, *division, *matrix.layout, matrix.num_panels, 0, dense.ADD)
    scratch = np.zeros((threads, dense.SCRATCH_FLOATS), np.float32)
    program.ThreadTeam(threads).start(jobs, scratch.ctypes.data, scratch.strides[0])()
    assert (out == 2000 * 64).all()
