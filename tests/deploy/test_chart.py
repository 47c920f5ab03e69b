"""What can be checked of the Helm chart without a cluster. kubernetes_scenario.py has the rest."""

import json
import os
import subprocess
import sys
import tomllib
from base64 import b64decode
from shutil import which

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from orchestrator.settings import variable
from tests.checks import await_progress, start
from tests.deploy.settings import DEPLOYED, ROLES, settings_of
from tests.stack import ROOT, clean_environment, free_port

pytestmark = pytest.mark.skipif(which("helm") is None and "CI" not in os.environ, reason="needs Helm: `make helm`")

CHART = ROOT / "deploy/helm"
EVERYTHING = {"autoscaling": {"enabled": True}, "worker": {"gpu": True}, "server": {"weightsClaim": "checkpoints"}}


def helm(*arguments, **values):
    command = ["helm", *arguments, CHART, "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(release="regatta", **values):
    done = helm("template", release, **values)
    assert done.returncode == 0, done.stderr
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(done.stdout) if one}


def pods(objects):
    return [one["spec"]["template"]["spec"] for one in objects.values() if "template" in one.get("spec", {})]


def containers(objects):
    return {container["name"]: container for pod in pods(objects) for container in pod["containers"]}


def variables(container):
    found = {one["name"]: one.get("value") for one in container["env"]}
    assert len(found) == len(container["env"])
    return found


@pytest.mark.parametrize("values", [{}, EVERYTHING])
def test_it_lints(values):
    done = helm("lint", "--strict", **values)
    assert done.returncode == 0, done.stdout


def test_it_names_this_releases_images():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    images = {one["image"] for one in containers(render(image={"registry": "registry.example/us"})).values()}
    assert images == {f"registry.example/us/regatta-{target}:{version}" for target in ("redis", "server", "worker")}
    assert containers(render(server={"api": {"collective": True}}))["api"]["image"] == f"regatta-collective:{version}"


def test_every_setting_reaches_the_roles_that_read_it():
    """If this fails for a new setting, add its name to the list in deploy/helm/values.schema.json."""
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(schema["properties"]["settings"]["propertyNames"]["enum"]) == DEPLOYED | {"redis_memory"}
    given = {name: 2**40 + number for number, name in enumerate(sorted(DEPLOYED))}
    roles = containers(render(settings=given | {"redis_memory": 2**33}))
    for role in ROLES:
        assert {variable(name): str(given[name]) for name in settings_of(role)}.items() <= variables(
            roles[role]
        ).items()
    assert variables(roles["redis"])["REGATTA_REDIS_MEMORY"] == str(2**33)


def test_a_setting_keeps_its_value():
    settings = {"served_model_name": 'a: "b"\n$(HOME)', "lease": 2.5, "no_kernel_check": False, "archive_bytes": 0}
    found = variables(containers(render(settings=settings))["coordinator"])
    # Kubernetes reads $$ as a dollar sign that begins no reference.
    assert [found[variable(name)] for name in settings] == ['a: "b"\n$$(HOME)', "2.5", "false", "0"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"workers": {}}, "workers"),
        ({"worker": {"replica": 2}}, "replica"),
        ({"worker": {"resources": {"limit": {}}}}, "limit"),
        ({"settings": {"max_num_seq": 2}}, "max_num_seq"),
        ({"settings": {"api_key": "in plain sight"}}, "api_key"),
        ({"redis": {"enabled": False}}, "existingSecret"),
        ({"autoscaling": {"enabled": True, "minReplicas": 9}}, "maxReplicas"),
    ],
)
def test_a_mistake_is_refused_by_name(values, named):
    done = helm("template", **values)
    assert done.returncode and named in done.stderr


def test_secrets_are_only_in_the_secret():
    objects = render(**EVERYTHING)
    secret = objects.pop(("Secret", "regatta"))["data"]
    key, password = (b64decode(secret[name]).decode() for name in ("REGATTA_API_KEY", "REDIS_PASSWORD"))
    assert key != password and key not in str(objects) and password not in str(objects)
    own = render(existingSecret="mine", redis={"enabled": False})
    assert [name for name in own if name[0] == "Secret" or name == ("StatefulSet", "regatta-redis")] == []
    sources = (one["valueFrom"] for role in containers(own).values() for one in role["env"] if "valueFrom" in one)
    assert {source["secretKeyRef"]["name"] for source in sources} == {"mine"}


def test_a_worker_has_a_gpu_for_each_rank_and_memory_for_them_to_share():
    objects = render(worker={"gpu": True}, settings={"tensor_parallel_size": 4})
    worker = containers(objects)["worker"]
    assert worker["resources"]["limits"] == {"nvidia.com/gpu": 4} and "gpu-worker" in worker["image"]
    (shared,) = (mount["name"] for mount in worker["volumeMounts"] if mount["mountPath"] == "/dev/shm")
    (volume,) = (one for pod in pods(objects) for one in pod["volumes"] if one["name"] == shared)
    assert volume["emptyDir"]["medium"] == "Memory"


def test_no_service_sets_a_setting():
    objects = render()
    assert [pod["enableServiceLinks"] for pod in pods(objects)] == [False] * 4
    linked = {name for (kind, name), one in objects.items() if kind == "Service" and "clusterIP" not in one["spec"]}
    assert linked == {"regatta-api", "regatta-redis"}  # Neither REGATTA_API_PORT nor REGATTA_REDIS_PORT is a setting.


def test_long_names_fit_and_stay_apart():
    one, other = ({name for _, name in render("r" * 52 + last)} for last in "ab")
    assert max(map(len, one)) <= 52 and not one & other


def test_the_policy_admits_only_the_fleet_its_clients_and_the_scaler():
    def admitted(policy):
        for rule in policy["spec"].get("ingress", ()):
            for (selector,) in map(dict.values, rule["from"]):
                yield min(selector["matchLabels"]).rpartition("/")[2], rule.get("ports", [{}])[0].get("port")

    policies = {name: set(admitted(one)) for (kind, name), one in render(**EVERYTHING).items() if "Policy" in kind}
    assert policies == {
        "regatta-redis": {("instance", 6379), ("regatta-client", 6379)},
        "regatta-server": {("instance", 8000), ("metadata.name", 8000), ("regatta-client", None)},
        "regatta-flower": {("regatta-client", 5555)},
        "regatta-worker": set(),
    }


def test_a_full_worker_is_kept_although_the_queue_is_empty(fleet, http):
    objects = render(**EVERYTHING)
    assert "replicas" not in objects["Deployment", "regatta-worker"]["spec"]  # An upgrade would undo the scaling.
    triggers = [one["metadata"] for one in objects["ScaledObject", "regatta-worker"]["spec"]["triggers"]]

    def wanted_workers():
        samples = {one.name: one.samples for one in text_string_to_metric_families(http.get("/metrics").text)}
        return [samples[one["valueLocation"]][0].value / float(one["targetValue"]) for one in triggers]

    fleet.steer("slow")
    await_progress(fleet.client, start(fleet.client, n=16))
    fleet.steer("hold_step")
    assert wanted_workers() == [0, 1 / 0.8]
    for _ in range(32):
        start(fleet.client)
    assert wanted_workers() == [32 / 64, 1 / 0.8]


def test_the_probes_restart_no_role_for_an_outage_of_redis(fleet):
    roles = containers(render())

    def probe(role, kind, url):
        command = [sys.executable, *roles[role][kind]["exec"]["command"][1:]]
        return subprocess.run(command, env=clean_environment() | {"REGATTA_REDIS_URL": url}, cwd=ROOT).returncode

    away = f"redis://127.0.0.1:{free_port()}/0"
    for role in ("coordinator", "worker"):
        assert [probe(role, "startupProbe", url) for url in (fleet.redis_url, away)] == [0, 1]
        empty = fleet.redis_url.removesuffix("0") + "9"
        assert [probe(role, "livenessProbe", url) for url in (fleet.redis_url, away, empty)] == [0, 0, 1]
