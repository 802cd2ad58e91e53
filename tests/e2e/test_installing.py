"""The built package, away from the checkout. Its dependencies are borrowed, so that nothing is downloaded."""

import shutil
import sys
import sysconfig

import pytest

from tests.harness import PROJECT, fetch, run

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation")


def wheel(source, directory):
    run(*PIP, "wheel", *OFFLINE, "-w", directory, source)
    return next(directory.glob("staygpu-*.whl"))


def git_url(source, _directory):
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *command, cwd=source)
    return f"git+file://{source}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_it_plays_the_demo(package, tmp_path, start):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(PROJECT, source, ignore=shutil.ignore_patterns(".git", ".venv", "*_cache", "__pycache__"))
    run(*PIP, "install", *OFFLINE, "--target", installed, package(source, tmp_path))
    shutil.rmtree(source)
    assert {path.name for path in installed.glob("[!b]*[!o]")} == {"staygpu", "staygpu_exporter", "staygpu_watchdog"}

    # With -S, the editable install of the checkout is out of reach.
    paths = {"PYTHONPATH": f"{installed}:{sysconfig.get_path('purelib')}"}
    demo = start(program=(sys.executable, "-S", installed / "bin/staygpu", "demo"), variables=paths)
    demo.wait_for("container_guarded")
    demo.wait_for("remedies_total", remedy="move_back", outcome="success")
    assert demo.status()["incidents"][0]["holders"][0]["name"] == "comfyui"
    assert "OLD_AFTER" in fetch(f"{demo.url}page.js")
    assert "This is a simulation" in fetch(demo.url)
    assert "StaygpuFallback" in fetch(f"{demo.url}runbook")
    if package is git_url:
        return  # the other scenes need no further file, and take a minute
    demo.wait_for_state("fallback", "ollama")
    assert demo.value("cuda_context_errors_total", code="800") == 20
    demo.wait_for("remedies_total", remedy="kill_runner", outcome="success")
    demo.wait_for("hint_active", hint="truncated_prompts")
    demo.wait_for_cure("ollama")
    assert [each["remedy"] for each in demo.status()["incidents"]] == ["move_back", "restart", "kill_runner"]
    assert demo.stop() == 0
