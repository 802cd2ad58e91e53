"""Habits of the source that no linter holds."""

import ast

from staygpu_exporter.engines.catalog import ENGINES
from tests.harness import PROJECT


def test_only_the_engines_and_the_demo_know_an_engine_by_its_name():
    names = {engine.name for engine in ENGINES}
    sources = [path for package in ("cli", "exporter", "watchdog") for path in (PROJECT / package).rglob("*.py")]
    naming = {
        path.parent.name if "engines" not in path.parts else "engines"
        for path in sources
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in names
    }
    assert naming == {"engines", "demo"}
