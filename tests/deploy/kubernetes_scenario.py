"""Installs the chart in a real cluster of one node, and drives its pods. The tests run in order, on one release.

Pytest does not collect this file by itself, because it takes minutes and needs root: run `make test-kubernetes`.
It needs Docker, Debian's containerd and containernetworking-plugins, and on the PATH conda-forge's kubernetes-server,
kubernetes-node, kubernetes-client, etcd and coredns.
KEDA_CRDS names a file or a folder with KEDA's CustomResourceDefinitions. KEDA itself does not run.
"""

import json
import os
import shutil
from base64 import b64decode
from contextlib import suppress

import httpx
import pytest

from orchestrator.client import Client
from tests.checks import PROMPT, labels, largest_gap, start, without_id
from tests.compose.project import base_images, docker
from tests.deploy.namespaces import Host, enter_own_network, run
from tests.stack import ROOT, until

pytestmark = pytest.mark.timeout(3600)

ADDRESS = "10.77.0.1"
TARGETS = ("redis", "server", "worker")
# The pause image cannot be pulled either. Like it, this collects orphans.
PAUSE = 'FROM regatta-redis:test\nUSER 65535\nENTRYPOINT ["bash", "-c", "trap exit TERM; sleep infinity & wait"]\n'
TRAINER = "from orchestrator import Client; print(Client().generate([1, 2], max_tokens=3, ignore_eos=True)['samples'])"


def eventually(condition):
    return until(condition, timeout=400, interval=1)


class Cluster:
    def __init__(self, folder):
        self.folder, self.environment = folder, os.environ | {"KUBECONFIG": str(folder / "kubeconfig")}

    def __call__(self, *arguments, program="kubectl", **options):
        return run(program, "--namespace=rl", *arguments, env=self.environment, **options)

    def get(self, *what):
        return json.loads(self("get", *what, "--output=json"))

    def create(self, kind, name, spec, **metadata):
        one = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}
        self("create", "--filename=-", input=json.dumps(one))

    def add_volume(self, name):
        """There is no provisioner, so a volume is a folder, which a claim finds by its class."""
        (self.folder / name).mkdir()
        anywhere = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}]}
        spec = {"capacity": {"storage": "1Ti"}, "accessModes": ["ReadWriteOnce"], "storageClassName": name}
        place = {"local": {"path": str(self.folder / name)}, "nodeAffinity": {"required": anywhere}}
        self.create("PersistentVolume", name, spec | place)
        return self.folder / name

    def install(self, *changes):
        nothing = {"resources": {"requests": {"cpu": "10m", "memory": "10Mi"}}}
        settings = {"model": "/weights/base", "threads": 1, "num_kv_blocks": 1024, "lease": 15}
        values = {"image": {"tag": "test"}, "settings": settings | {"max_queued_bytes": 2**31}}
        values |= {"redis": nothing | {"storage": {"storageClass": "redis"}}, "worker": nothing, "flower": nothing}
        values["server"] = {"storage": {"storageClass": "data"}, "weightsClaim": "weights"}
        values["server"] |= {"api": nothing, "coordinator": nothing}
        command = ["upgrade", "--install", "regatta", ROOT / "deploy/helm", "--values=-", *changes]
        self(*command, program="helm", input=json.dumps(values))

    def addresses(self):
        return {one["metadata"]["name"]: one["spec"]["clusterIP"] for one in self.get("services")["items"]}

    def secret(self):
        return {name: b64decode(value).decode() for name, value in self.get("secret", "regatta")["data"].items()}

    def ready_pods(self):
        statuses = {
            pod["metadata"]["name"]: pod["status"].get("containerStatuses") for pod in self.get("pods")["items"]
        }
        return {name: ones for name, ones in statuses.items() if ones and all(one["ready"] for one in ones)}

    def describe(self):
        print(self("get", "pods,events")[-6000:])
        for pod in self.get("pods")["items"]:
            with suppress(AssertionError):
                print(self("logs", pod["metadata"]["name"], "--all-containers", "--tail=30"))


def save_images(path):
    chosen = {name: os.environ[name] for name in ("PYTHON_IMAGE", "REDIS_IMAGE") if name in os.environ}
    arguments = [f"--build-arg={name}={image}" for name, image in (chosen | base_images()).items()]
    for target in TARGETS:
        docker("build", "--quiet", f"--target={target}", f"--tag=regatta-{target}:test", *arguments, ROOT)
    run("docker", "build", "--tag=regatta-pause:test", "-", input=PAUSE)
    docker("save", f"--output={path}", *(f"regatta-{target}:test" for target in (*TARGETS, "pause")))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("k8s")
    cluster = Cluster(folder)
    save_images(folder / "images.tar")
    enter_own_network(ADDRESS)
    script = f"exec {ROOT}/tests/deploy/kubernetes-node {ADDRESS}"
    node = Host("node", script, folder / "node.log", env=cluster.environment, cwd=folder)
    try:
        eventually(lambda: (folder / "started").exists() or node.poll() is not None)
        assert node.poll() is None, node.log()
        cluster("create", "namespace", "rl")
        cluster("label", "namespace", "rl", "pod-security.kubernetes.io/enforce=restricted")
        for name in ("redis", "data"):
            cluster.add_volume(name)
        shutil.copytree(models[0], cluster.add_volume("weights") / "base")
        run("chmod", "-R", "a+rX", folder / "weights")
        wanted = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        cluster.create("PersistentVolumeClaim", "weights", wanted | {"storageClassName": "weights"})
        cluster.install()
        (folder / "services").write_text(
            "".join(f"{address} {name}.rl.svc.cluster.local\n" for name, address in cluster.addresses().items())
        )
        yield cluster
        cluster.describe()
        cluster("delete", "deployments,statefulsets,pods", "--all")  # Their control groups would outlive the node.
    finally:
        node.destroy()
        shutil.rmtree(folder / "containerd", ignore_errors=True)


@pytest.fixture(scope="module")
def client(cluster):
    eventually(lambda: len(cluster.ready_pods()) == 4)
    secret, addresses = cluster.secret(), cluster.addresses()
    url = f"redis://:{secret['REDIS_PASSWORD']}@{addresses['regatta-redis']}:6379/0"
    with Client(url, api_url=f"http://{addresses['regatta-api']}:8000", api_key=secret["REGATTA_API_KEY"]) as client:
        yield client


def loaded(client):
    return [worker for worker in client.status()["workers"] if worker["state"] != "starting"]


def test_the_api_server_takes_gpus_and_the_scaler_by_kedas_own_definitions(cluster):
    cluster("apply", "--server-side", "--filename", os.environ["KEDA_CRDS"])
    cluster("wait", "--for=condition=established", "crd", "--all")
    changes = "--set=autoscaling.enabled=true,worker.gpu=true"
    objects = cluster("template", "other", ROOT / "deploy/helm", changes, program="helm")
    create = ["create", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-"]
    assert "scaledobject.keda.sh/other-regatta-worker created" in cluster(*create, input=objects)
    with pytest.raises(AssertionError, match="unknown field"):
        cluster(*create, input=objects.replace("maxReplicaCount", "maxReplicas"))


def test_the_pods_serve_and_take_an_update(cluster, client, models):
    assert largest_gap(client.generate(PROMPT, max_tokens=8), {"0": models[0]}) < 1e-3
    client.publish(models[1], "uploaded")
    assert largest_gap(client.generate(PROMPT, max_tokens=8), {"uploaded": models[1]}) < 1e-3
    api = f"http://{cluster.addresses()['regatta-api']}:8000"
    assert httpx.get(f"{api}/metrics", trust_env=False).status_code == 401
    assert {one["restartCount"] for ones in cluster.ready_pods().values() for one in ones} == {0}


def test_a_trainers_pod_needs_only_the_secret(cluster, client):
    server = cluster.get("pod", "regatta-server-0")["spec"]
    trainer = {name: server["containers"][0][name] for name in ("image", "securityContext")}
    trainer |= {
        "name": "trainer",
        "command": ["python", "-c", TRAINER],
        "envFrom": [{"secretRef": {"name": "regatta"}}],
    }
    spec = {"containers": [trainer], "securityContext": server["securityContext"], "restartPolicy": "Never"}
    cluster.create("Pod", "trainer", spec, labels={"regatta-client": "regatta"})
    eventually(lambda: cluster.get("pod", "trainer")["status"]["phase"] in ("Succeeded", "Failed"))
    assert "'version': 'uploaded'" in cluster("logs", "trainer")


def test_a_worker_that_is_scaled_down_loses_no_token(cluster, client):
    cluster("scale", "deployment/regatta-worker", "--replicas=2")
    eventually(lambda: len(loaded(client)) == 2)
    wanted = [without_id(start(client, n=4, seed=seed).result(300)) for seed in range(8)]
    drawn = client.status()["generated_tokens"]
    client.pause("keep")
    handles = [start(client, n=4, seed=seed % 8) for seed in range(64)]
    client.resume()
    until(lambda: all(worker["running"] for worker in loaded(client)))
    client.pause("keep")
    assert all(worker["running"] + worker["waiting"] for worker in loaded(client))
    cluster("scale", "deployment/regatta-worker", "--replicas=1")
    eventually(lambda: len(loaded(client)) == 1)
    client.resume()
    assert [without_id(handle.result(300)) for handle in handles] == wanted * 8
    assert client.status()["generated_tokens"] - drawn == 64 * 4 * 400


def test_an_upgrade_and_new_pods_keep_the_secrets_and_the_version(cluster, client, models):
    secret = cluster.secret()
    cluster.install("--set=settings.max_num_seqs=7")
    cluster("delete", "pod", "regatta-redis-0")
    cluster("rollout", "status", "statefulset/regatta-server", "--timeout=400s")
    eventually(lambda: [worker["max_num_seqs"] for worker in loaded(client)] == [7])
    assert cluster.secret() == secret
    assert labels(client.generate(PROMPT, max_tokens=2)["samples"][0]) == ["uploaded"]
