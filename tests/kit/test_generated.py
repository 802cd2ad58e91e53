import json
import re
import sys

import pytest

from staygpu import VERSION
from tests.harness import PROJECT, run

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
            assert target.get("format") == "table" or "{{pod}}" in target["legendFormat"]


@pytest.mark.parametrize("path", ["compose.yaml", "deploy/kubernetes/components/sidecar/patch.yaml", "README.md"])
def test_the_image_is_named_after_this_release(path):
    assert set(re.findall(r"image: staygpu:(\S+)", (PROJECT / path).read_text())) == {VERSION}
