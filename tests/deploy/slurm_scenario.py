"""Runs deploy/slurm/regatta.sbatch under a real Slurm.

Pytest does not collect this file by itself, because it takes minutes and needs root: run `make test-slurm`.
"""

import sys
from contextlib import suppress

import httpx
import psutil
import pytest

from orchestrator.client import Client
from tests.checks import PROMPT, await_progress, labels, start, without_id
from tests.deploy.slurm_cluster import NODES, Cluster, Job
from tests.stack import ROOT, until

pytestmark = pytest.mark.timeout(1200)

TRAINER = [sys.executable, "-m", "tests.deploy.slurm_trainer"]
RUNS = "the trainer runs"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def submit(cluster, tmp_path, models):
    settings = {"MODEL": models[0], "THREADS": 1, "NUM_KV_BLOCKS": 512, "ENGINE": "tests.engines:SteeredEngine"}
    environment = {f"REGATTA_{name}": str(value) for name, value in settings.items()}
    environment |= {"PYTHONPATH": str(ROOT), "STEERING": str(tmp_path)}
    jobs = []

    def submit(options, arguments=("--no-flower", "--", *TRAINER), **variables):
        jobs.append(Job(cluster, tmp_path, options.split(), arguments, environment | variables))
        return jobs[-1]

    yield submit
    for job in jobs:
        print(job.log())
    cluster.restore()


def client_of(job):
    url, api_url, key = (job.connection()[f"REGATTA_{name}"] for name in ("REDIS_URL", "API_URL", "API_KEY"))
    return Client(url, api_url=api_url, api_key=key)


def hosts_of(client, busy=False):
    workers = client.status()["workers"]
    return sorted(worker["id"].rpartition("-")[0] for worker in workers if worker["running"] or not busy)


def processes(cluster):
    """The node, the command line and the environment of everything that runs."""
    for name in NODES:
        for process in cluster.hosts[name].children():
            with suppress(psutil.Error):
                yield name, " ".join(process.cmdline()), process.environ()


def finish(job, status):
    (job.folder / f"exit-{job.id}").write_text(str(status))
    assert job.await_end() == status


def begin_rollouts(client, steering):
    """Rollouts that every worker has drawn a part of, and the results that they must come to."""
    wanted = [without_id(start(client, 500, seed=seed).result(120)) for seed in range(6)]
    (steering / "slow").touch()
    drawn = client.status()["generated_tokens"]
    handles = [start(client, 500, seed=seed) for seed in range(6)]
    await_progress(client, *handles)
    (steering / "hold_step").touch()
    assert hosts_of(client, busy=True) == hosts_of(client)
    return [handle.id for handle in handles], wanted, drawn


def assert_complete(client, ids, wanted, drawn, more=0):
    assert [without_id(client.handle(one).result(200)) for one in ids] == wanted
    assert client.status()["generated_tokens"] - drawn == 6 * 500 + more  # No saved token was drawn again.


def release(steering):
    for switch in ("slow", "hold_step"):
        (steering / switch).unlink()


def test_two_jobs_share_nodes_but_no_port_or_secret(cluster, submit):
    first = submit("--nodelist=n1,n2 --nodes=2", [*TRAINER, "--api-key", "its own", "--port=1"])
    first.await_line(RUNS)
    assert "with ['--api-key', 'its own', '--port=1']" in first.log()
    # Slurm copies the submitter's variables, here those of a user who has been looking at the first job.
    inherited = {name: value for name, value in first.connection().items() if name.endswith("_URL")}
    second = submit("--nodelist=n1,n2 --nodes=2 --signal=B:USR1", **inherited)
    second.await_line(RUNS)
    ours, theirs = first.connection(), second.connection()
    hidden = [one["REGATTA_API_KEY"] for one in (ours, theirs)]
    hidden += [httpx.URL(one["REGATTA_REDIS_URL"]).password for one in (ours, theirs)]
    assert len(set(hidden)) == 4 and ours["REGATTA_API_URL"] != theirs["REGATTA_API_URL"]
    for key in (theirs["REGATTA_API_KEY"], "none"):
        answer = httpx.get(ours["REGATTA_API_URL"] + "/v1/status", headers={"x-api-key": key}, trust_env=False)
        assert answer.status_code == 401

    shown = first.log() + second.log() + cluster("scontrol", "show", "job") + cluster("scontrol", "show", "step")
    shown += "".join(command for _, command, _ in processes(cluster))
    assert [secret for secret in hidden if secret in shown] == []
    for job in (first, second):
        assert {path.stat().st_mode & 0o77 for path in (job.data_dir, job.data_dir / "connection.env")} == {0}

    with client_of(first) as one, client_of(second) as other:
        one.pause("keep")
        cluster("scancel", "--full", "--signal=USR1", second.id)
        second.await_line("the trainer was warned")
        assert hosts_of(one) == hosts_of(other) == ["n1", "n2"]
        finish(first, 7)
        assert labels(other.generate(PROMPT, max_tokens=2)["samples"][0]) == ["0"]
    finish(second, 0)
    assert [command for _, command, _ in processes(cluster) if "orchestrator" in command or "redis" in command] == []
    assert [word for word in ("Traceback", "ERROR", "error") if word in first.log() + second.log()] == []


def test_the_trainer_and_the_workers_have_gpus_of_their_own(cluster, submit):
    job = submit("--nodelist=n1,n2 --nodes=2 --gpus-per-node=3", REGATTA_TRAINER_GPUS="2")
    job.await_line(f"{RUNS} with [] on GPUs 0,1.")
    joins = (one for one in processes(cluster) if one[1].startswith(sys.executable) and " join " in one[1])
    assert {node: found["CUDA_VISIBLE_DEVICES"] for node, _, found in joins} == {"n1": "2", "n2": "0,1,2"}
    with client_of(job) as client:
        assert hosts_of(client) == ["n1", "n2", "n2", "n2"]


def test_a_preempted_job_goes_on_with_other_nodes(cluster, submit, tmp_path, models):
    job = submit("--nodes=2")
    job.await_line(RUNS)
    with client_of(job) as client:
        assert hosts_of(client) == ["n1", "n2"]
        client.publish(models[1], "trained")
        rollouts = begin_rollouts(client, tmp_path)
    cluster("sbatch", "--partition=urgent", "--nodelist=n1", "--exclusive", "--output=/dev/null", "--wrap=sleep 3600")
    until(lambda: job.field("JobState") == "PENDING", interval=0.5)
    release(tmp_path)
    job.await_line(RUNS, times=2)
    with client_of(job) as client:
        assert hosts_of(client) == ["n2", "n3"] and client.status()["version"] == "trained"
        assert_complete(client, *rollouts, more=6)  # The trainer has drawn these.
    finish(job, 0)


def test_a_node_that_goes_away_costs_no_token(cluster, submit, tmp_path):
    job = submit("--nodes=2")
    job.await_line(RUNS)
    with client_of(job) as client:
        rollouts = begin_rollouts(client, tmp_path)
        cluster.hosts["n2"].destroy()
        release(tmp_path)
        assert_complete(client, *rollouts)
        job.await_line("the job goes on without that node")
        assert hosts_of(client) == ["n1"] and job.field("Restarts") == "0"
    finish(job, 0)


def test_a_job_whose_last_workers_go_away_is_requeued(cluster, submit, tmp_path):
    job = submit("--nodes=2 --gpus-per-node=1")
    job.await_line(RUNS)
    with client_of(job) as client:
        assert hosts_of(client) == ["n2"]
        rollouts = begin_rollouts(client, tmp_path)
    cluster.hosts["n2"].destroy()
    release(tmp_path)
    job.await_line(RUNS, times=2)
    with client_of(job) as client:
        assert hosts_of(client) == ["n3"]
        assert_complete(client, *rollouts, more=6)
    finish(job, 3)


def test_a_worker_that_cannot_start_fails_the_job(submit):
    job = submit("--nodes=2", REGATTA_DEVICE="gpu")
    assert job.await_end() == 1
    assert job.log().splitlines()[-1].startswith("regatta: on n") and RUNS not in job.log()
