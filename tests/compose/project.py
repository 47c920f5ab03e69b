"""The real compose.yaml, under a name and on ports that disturb no other fleet."""

import json
import subprocess
from shutil import which

from tests.stack import ROOT, clean_environment

STAND_IN = "regatta-stand-in:bookworm"


def find_compose():
    """The command, or `None`."""
    if which("docker") and subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0:
        return ["docker", "compose"]
    return ["docker-compose"] if which("docker-compose") else None


def docker(*arguments):
    return subprocess.check_output(["docker", *arguments], text=True).strip()


def inspect(name):
    return json.loads(docker("inspect", name))[0]


def base_images():
    """Nothing to override if the Dockerfile's own can be pulled, and otherwise a stand-in for both."""
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    official = dict(line[4:].split("=") for line in lines if line.startswith("ARG ") and "_IMAGE=" in line)
    chosen = [clean_environment().get(name, image) for name, image in official.items()]
    if all(_succeeds("image", "inspect", image) or _succeeds("pull", image) for image in chosen):
        return {}
    subprocess.run([ROOT / "scripts/build-stand-in", STAND_IN], check=True)
    return dict.fromkeys(official, STAND_IN)


def _succeeds(*arguments):
    return subprocess.run(["docker", *arguments], capture_output=True).returncode == 0


class Project:
    name = "regatta-test"

    def __init__(self, variables):
        self._environment = clean_environment() | {name: str(value) for name, value in variables.items()}
        self._command = [*find_compose(), "--project-name", self.name, "-f", "compose.yaml"]

    def __call__(self, *arguments):
        command = [*self._command, *arguments]
        done = subprocess.run(command, cwd=ROOT, env=self._environment, capture_output=True, text=True)
        assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
        return done.stdout

    def containers(self, *services):
        """Their short ids, which are also their host names."""
        return [container[:12] for container in self("ps", "--all", "-q", *services).split()]

    def healthy(self):
        states = [inspect(container)["State"] for container in self.containers()]
        return states and all(state["Running"] and state["Health"]["Status"] == "healthy" for state in states)
