import json
import re
import shutil
import sys

import pytest
import yaml

from staygpu import VERSION
from tests.harness import PROJECT, run
from tests.harness.fixtures import needs
from tests.harness.lab import CACHE

MONITORING = PROJECT / "deploy/kubernetes/components/monitoring"


@pytest.mark.parametrize(
    "made", [PROJECT / "dashboards/staygpu.json", MONITORING / "prometheusrule.yaml"], ids=lambda path: path.name
)
def test_a_generated_file_agrees_with_its_generator(made):
    assert run(sys.executable, made.with_name("generate.py")).stdout == made.read_text(), "run `make generate`"


def test_the_dashboard_keeps_apart_pods_whose_containers_share_a_name():
    for panel in json.loads((PROJECT / "dashboards/staygpu.json").read_text())["panels"]:
        for target in panel["targets"]:
            assert all(
                "instance, namespace, pod" in kept for kept in re.findall(r"\b(?:by|on) \((.*?)\)", target["expr"])
            )
            assert target.get("format") == "table" or "{{instance}}" in target["legendFormat"]


@pytest.mark.parametrize(
    "path", ["deploy/sidecar.yaml", "deploy/kubernetes/components/sidecar/patch.yaml", "README.md"]
)
def test_the_image_is_named_after_this_release(path):
    assert set(re.findall(r"staygpu:(\d[\d.]+)", (PROJECT / path).read_text())) == {VERSION}


def test_the_components_fit_together_on_a_deployment_of_ones_own(tmp_path):
    needs(kubectl := str(CACHE / "kubernetes/bin/kubectl"))
    shutil.copytree(PROJECT / "deploy/kubernetes", tmp_path, dirs_exist_ok=True)
    components = [f"components/{path.name}" for path in (tmp_path / "components").iterdir()]
    (tmp_path / "kustomization.yaml").write_text(
        json.dumps({"namespace": "mine", "resources": ["ollama.yaml"], "components": components})
    )
    made = {item["kind"]: item for item in yaml.safe_load_all(run(kubectl, "kustomize", tmp_path).stdout)}
    pod, monitor = made["Deployment"]["spec"]["template"], made["PodMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert monitor["podMetricsEndpoints"][0]["port"] == pod["spec"]["initContainers"][0]["ports"][0]["name"]
    assert {made[kind]["metadata"]["labels"]["release"] for kind in ("PodMonitor", "PrometheusRule")} == {
        "kube-prometheus-stack"
    }
    assert pod["spec"]["runtimeClassName"] == "nvidia"
    assert "runtimeClassName" not in run(kubectl, "kustomize", PROJECT / "deploy/kubernetes").stdout
    assert {"name": "models", "persistentVolumeClaim": {"claimName": "ollama-models"}} in pod["spec"]["volumes"]
    assert made["PrometheusRule"]["spec"] == yaml.safe_load(
        (PROJECT / "deploy/prometheus/staygpu.rules.yml").read_text()
    )
