"""A worker of two ranks, of which one dies or freezes."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.checks import await_progress, start
from tests.engines import SteeredEngine
from tests.stack import Stack, until
from workers.backends.ranks import processes


class ImpatientEngine(SteeredEngine):
    def __init__(self, *args):
        processes.SILENT_SECONDS = 3.0
        super().__init__(*args)


@pytest.fixture(scope="module")
def parallel(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("parallel"), models[0]) as stack:
        yield stack.start(tensor_parallel_size=2, engine=f"{__name__}:ImpatientEngine")


def processes_of(stack):
    (worker,) = stack.await_workers(1)
    engine = psutil.Process(worker["pid"])
    assert worker["tensor_parallel_size"] == len(engine.children()) == 2
    return engine, *engine.children()


def have_ended(old):
    try:
        return all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in old)
    except psutil.NoSuchProcess:
        return False


def drawn(handle):
    return [(sample["token_ids"], sample["logprobs"]) for sample in handle.result(120)["samples"]]


def test_the_status_shows_the_ranks(parallel):
    command = parallel.start_role("status")
    assert command.wait(60) == 0 and "float32, 2 ranks" in command.log()


def test_the_ranks_memory_has_no_name_and_only_their_user_may_open_it(parallel):
    for rank in processes_of(parallel)[1:]:
        shared = [region.path for region in rank.memory_maps(grouped=False) if region.perms == "rw-s"]
        assert shared and all(path.startswith("/memfd:regatta-ranks") for path in shared)
        files = [path for path in Path(f"/proc/{rank.pid}/fd").iterdir() if "regatta-ranks" in str(path.readlink())]
        assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
        assert rank.net_connections("inet") == []


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "has been silent")])
def test_a_rank_that_dies_or_freezes_costs_a_restart_and_changes_no_bit(parallel, fleet, number, cause):
    old, asked = processes_of(parallel), {"max_tokens": 90, "n": 2, "seed": 3}
    parallel.steer("slow")
    handle = start(parallel.client, **asked)
    await_progress(parallel.client, handle)
    old[-1].send_signal(number)
    until(lambda: have_ended(old))
    parallel.reset_faults()
    assert drawn(handle) == drawn(start(fleet.client, **asked))
    assert f"rank 1 {cause}" in parallel.workers[0].log()


def test_an_orderly_shutdown_ends_the_ranks_though_every_process_gets_the_signal(parallel):
    old, worker = processes_of(parallel), parallel.workers[0]
    before = len(worker.log())
    os.killpg(worker.pid, signal.SIGTERM)
    assert worker.wait(60) == 0
    until(lambda: have_ended(old))
    assert "ERROR" not in worker.log()[before:]
