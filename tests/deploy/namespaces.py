"""Hosts on one machine. Their servers are reachable only by the test, and all their processes end with them."""

import ctypes
import os
import shlex
import subprocess

from tests.stack import Process, until

_CLONE_NEWNET = 0x40000000


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{shlex.join(done.args)}\n{done.stdout}{done.stderr}"[-6000:]
    return done.stdout.strip()


def ip(*commands):
    run("ip", "-batch", "-", input="\n".join(commands) + "\n")


def enter_own_network(address):
    """Move this thread and its later children into a new network, which has only a bridge with this address."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), f"this scenario needs root: {os.strerror(ctypes.get_errno())}")
    ip("link set lo up", "link add hosts type bridge", f"address add {address}/24 dev hosts", "link set hosts up")


class Host(Process):
    """Runs a shell script with its own name, mounts and processes, and with an `address` its own network too."""

    def __init__(self, name, script, log, address=None, **options):
        spaces = ["--uts", "--mount", "--pid", "--mount-proc", "--kill-child", *(["--net"] if address else [])]
        steps = ["read _", f"hostname {name}"]
        if address:
            steps += ["ip link set lo up", f"ip address add {address}/24 dev eth0", "ip link set eth0 up"]
        # The shell stays as process 1, so that it collects orphans.
        command = ["unshare", *spaces, "bash", "-ec", "\n".join([*steps, script, "wait"])]
        super().__init__(command, log, stdin=subprocess.PIPE, **options)
        until(self.children)
        if address:
            link = f"to{self.pid}"
            ip(f"link add {link} type veth peer name eth0 netns {self.pid}", f"link set {link} master hosts up")
        self.stdin.write(b"\n")
        self.stdin.close()
