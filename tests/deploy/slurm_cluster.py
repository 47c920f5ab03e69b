"""A real Slurm of three nodes, each with four pretended GPUs, that keeps all its state in one folder."""

import os
import re
import secrets
import stat
import sys
from pathlib import Path

from tests.deploy.namespaces import Host, enter_own_network, run
from tests.stack import ROOT, clean_environment, until
from tests.up import read_exports

NODES = {"n1": "10.77.0.11", "n2": "10.77.0.12", "n3": "10.77.0.13"}
_CONTROLLER = "10.77.0.1"
_CONFIGURATION = """\
ClusterName=regatta
SlurmctldHost=login({controller})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
PropagateResourceLimits=NONE
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
SlurmdTimeout=20
ReturnToService=2
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Cluster:
    def __init__(self, folder):
        self.folder, self.hosts = folder, {}
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
        self.environment = clean_environment() | {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": path}

    def __enter__(self):
        folder = self.folder
        nodes = "\n".join(f"NodeName={name} NodeAddr={address} CPUs=4 Gres=gpu:4" for name, address in NODES.items())
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder, controller=_CONTROLLER, nodes=nodes))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3] Flags=nvidia_gpu_env\n")
        for number in range(4):
            os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o600, Path(os.devnull).stat().st_rdev)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        enter_own_network(_CONTROLLER)
        files = " ".join(f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        self._start("munge", f"munged --foreground --force --socket={folder}/munge.socket {files}")
        until((folder / "munge.socket").exists)
        self._start("login", "slurmctld -D")
        self.restore()
        return self

    def __exit__(self, *_):
        for name, host in self.hosts.items():
            host.destroy()
            print(f"--- {name}\n{host.log()[-1000:]}")

    def __call__(self, *command, **options):
        return run(*command, **{"env": self.environment} | options)

    def restore(self):
        """End every job, and bring every node back."""
        for name, address in NODES.items():
            if name not in self.hosts or self.hosts[name].poll() is not None:
                self._start(name, f"slurmd -D -c -N {name}", address)
        self("scancel", "--user=root")
        until(lambda: self("sinfo", "--noheader", "--Node", "--format=%t").split() == ["idle"] * 6, interval=0.5)

    def _start(self, name, command, address=None):
        self.hosts[name] = Host(name, f"{command} &", self.folder / f"{name}.log", address, env=self.environment)


class Job:
    """The real script, submitted from `folder`."""

    def __init__(self, cluster, folder, options, arguments, environment):
        self._cluster, self.folder = cluster, folder
        command = ["sbatch", "--parsable", *options, ROOT / "deploy/slurm/regatta.sbatch", *arguments]
        self.id = cluster(*command, cwd=folder, env=cluster.environment | environment)
        self.data_dir = folder / f"regatta-{self.id}"

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self._cluster("scontrol", "show", "job", self.id))[1]

    def log(self):
        path = self.folder / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def await_line(self, text, times=1):
        def is_there():
            has_ended = self.field("JobState") in ("FAILED", "COMPLETED", "CANCELLED")
            assert self.log().count(text) >= times or not has_ended, self.log()
            return self.log().count(text) >= times

        until(is_there, timeout=400, interval=0.5)

    def await_end(self):
        """Its exit status."""
        until(lambda: self.field("JobState") in ("FAILED", "COMPLETED", "CANCELLED"), timeout=200, interval=0.5)
        return int(self.field("ExitCode").partition(":")[0])

    def connection(self):
        return read_exports((self.data_dir / "connection.env").read_text())
