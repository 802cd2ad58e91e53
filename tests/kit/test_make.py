"""What the test commands do to the machine, with stand-ins for the programs that could change it."""

import os
import socket
import sys

import pytest

from tests.harness import PROJECT, run

STAND_INS = {
    "id": 'echo "${USER_ID:-0}"',
    "uname": "echo x86_64",
    "micromamba": "",
    "dpkg-query": "exit 1",
    "apt-get": 'echo "$*" >>"$HOST_RUN/apt.log"; echo "Remv docker-ce [5:28.2.2]"',
}


@pytest.fixture
def install(tmp_path):
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    machine = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOST_RUN": str(tmp_path), "LAB_CACHE": f"{tmp_path}/cache"}
    return lambda **more: run(PROJECT / "tests/lab/install", check=False, env=os.environ | machine | more)


def test_make_test_runs_no_installer_and_names_what_it_leaves_out():
    commands = run("make", "--dry-run", "--always-make", "--no-print-directory", "test", cwd=PROJECT).stdout
    assert "tests/lab" not in commands
    assert "make test-all" in commands.splitlines()[-1]


def test_the_installer_says_what_it_would_add_and_refuses_to_remove_a_package(install, tmp_path):
    done = install()
    assert (done.returncode, "would remove docker-ce" in done.stderr) == (1, True)
    assert "chromium" in done.stdout.splitlines()[0]
    assert "docker.io" not in done.stdout.splitlines()[0], "a daemon is only unpacked"
    assert [call.split()[:2] for call in (tmp_path / "apt.log").read_text().splitlines()] == [
        ["update", "-qq"],
        ["install", "--simulate"],
    ]


def test_the_installer_refuses_a_host_that_runs_docker(install, tmp_path):
    with socket.socket(socket.AF_UNIX) as docker:
        docker.bind(str(tmp_path / "docker.sock"))
        assert "this host runs Docker" in install().stderr
    assert not (tmp_path / "apt.log").exists()


def test_without_root_the_installer_fails_and_does_not_pass_in_silence(install):
    done = install(USER_ID="1000")
    assert (done.returncode, "needs root" in done.stderr) == (1, True)


@pytest.mark.parametrize("name", ["bench", "soak", "triggers", "fuzz"])
def test_each_benchmark_finds_what_it_imports(name):
    assert run(sys.executable, "-c", f"import benchmarks.{name}", cwd=PROJECT).returncode == 0
