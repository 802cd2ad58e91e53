"""The lab's Kubernetes, with the shipped manifests."""

import json
import shutil
from contextlib import contextmanager

from tests.harness import PROJECT, until
from tests.harness.lab import IMAGE, OLLAMA_VERSION, Ollama, network_namespace
from tests.harness.sidecar import Endpoint

# What the lab needs beyond the shipped files: its model, room on a small node, and no long waits.
_FOR_THE_LAB = {
    "volumes": [{"name": "model", "hostPath": {"path": "/var/lib/model"}}],
    "terminationGracePeriodSeconds": 2,
    "containers": [
        {
            "name": "ollama",
            "volumeMounts": [{"name": "model", "mountPath": "/model"}],
            "resources": {"requests": {"cpu": "50m", "memory": "100Mi"}},
        }
    ],
    "initContainers": [{"name": "staygpu", "env": [{"name": "STAYGPU_RESTART_BACKOFF", "value": "0"}]}],
}


class Cluster:
    def __init__(self, lab):
        self.lab = lab

    def __enter__(self):
        self.lab.build_image()
        self.lab.script("image", f"ollama/ollama:{OLLAMA_VERSION}")
        self.script("up")
        for image in (IMAGE, f"ollama/ollama:{OLLAMA_VERSION}"):
            self.script("load", image)
        return self

    def __exit__(self, *_):
        self.script("down")

    def script(self, *arguments, **options):
        return self.lab.script(*arguments, name="kube", **options).stdout

    def kubectl(self, *arguments, **options):
        return self.script("kubectl", "-n", "staygpu", *arguments, **options)

    def network(self):
        return network_namespace(f"{self.lab.path.name}-kube")

    @contextmanager
    def without_its_api(self):
        self.script("api", "stop")
        try:
            yield
        finally:
            self.script("api", "start")

    def apply(self, directory, replicas=1, changes=()):
        """`changes` are JSON patches to the pod's spec."""
        shutil.copytree(PROJECT / "deploy/kubernetes", directory / "shipped")
        spec = {"replicas": replicas, "template": {"spec": _FOR_THE_LAB}}
        patch = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "ollama"}, "spec": spec}
        edits = [change | {"path": f"/spec/template/spec/{change['path']}"} for change in changes]
        patches = [{"target": {"kind": "Deployment"}, "patch": json.dumps(one)} for one in (patch, edits) if one]
        (directory / "kustomization.yaml").write_text(
            json.dumps(
                {
                    "resources": ["shipped"],
                    "components": ["shipped/components/nvidia-runtime-class"],
                    "patches": patches,
                    "images": [{"name": "ollama/ollama", "newTag": OLLAMA_VERSION}],
                }
            )
        )
        self.kubectl("apply", "-k", directory)
        self.kubectl("rollout", "status", "deployment/ollama", "--timeout", "200s")
        pods = [Pod(self, item) for item in json.loads(self.kubectl("get", "pods", "-o", "json"))["items"]]
        for pod in pods:
            self.kubectl("exec", pod.name, "-c", "ollama", "--", "ollama", "create", "tiny", "-f", "/model/Modelfile")
        return pods

    def clear(self):
        print(self.kubectl("logs", "-l", "staygpu.watch", "-c", "staygpu", "--tail", "30", check=False))
        self.kubectl("delete", "deployment", "--all", "--cascade=foreground")


class Pod(Ollama):
    def __init__(self, cluster, item):
        super().__init__(cluster.lab, item["metadata"]["name"])
        self.cluster, self.ip = cluster, item["status"]["podIP"]
        self.sidecar = Endpoint(f"http://{self.ip}:11487/")

    def url(self, path=""):
        return f"http://{self.ip}:{self.port}{path}"

    def container_id(self):
        where = "jsonpath={.status.containerStatuses[0].containerID}"
        return self.cluster.kubectl("get", "pod", self.name, "-o", where).rpartition("/")[2]

    def log(self, *options):
        return self.cluster.kubectl("logs", self.name, "-c", "ollama", *options)

    def revoke(self, container="ollama"):
        self.cluster.script("revoke", self.name, container, "-n", "staygpu")

    def restarts(self):
        status = json.loads(self.cluster.kubectl("get", "pod", self.name, "-o", "json"))["status"]
        return {c["name"]: c["restartCount"] for c in status["containerStatuses"] + status["initContainerStatuses"]}

    def staygpu(self, *arguments, **options):
        return self.cluster.kubectl("exec", self.name, "-c", "staygpu", "--", "staygpu", *arguments, **options)

    def kill_sidecar(self):
        before = self.restarts()["staygpu"]
        script = "import psutil; [p.kill() for p in psutil.process_iter() if p.cmdline()[-1:] == ['run']]"
        self.cluster.kubectl("exec", self.name, "-c", "staygpu", "--", "python", "-c", script, check=False)
        until(lambda: self.restarts()["staygpu"] > before, every=0.5)
