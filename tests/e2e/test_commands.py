"""The real program, with no GPU and no Docker."""

import gzip
import json
import os
import pty
import socket
import subprocess
import sys
import time
import urllib.error
from pathlib import Path

import psutil
import pytest

from staygpu.settings import time_zone_mistake
from tests.harness import LOGS, STAYGPU, fetch, run, until

LOST = LOGS / "lab-0.9.0-llamacpp-lost.log"


def refusal(*arguments, program=(STAYGPU,), **variables):
    done = run(*program, *arguments, check=False, env=os.environ | variables, timeout=60)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done
    assert "\x1b" not in done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run --mood observe", "--mode"),
        ("run --mode off", "'restart', 'observe'"),
        ("run --interval soon", "Write 90, 90s, 5m or 1h30m"),
        ("run --interval 0", "not between"),
        ("run --drain-timeout 1h30", "not a duration"),
        ("run --max-restarts -1", "range"),
        ("run --listen 11487", "not HOST:PORT"),
        ("run --listen 192.0.2.1:11487", "Correct --listen"),
        ("run --api-url http://ollama", "not NAME=URL"),
        ("run --container a\x1b[2J/../b", "cannot be a container's name"),
        ("run --state-dir /proc/staygpu", "set --state-dir"),
        ("pause --for never", "not a duration"),
        ("diagnose /no/such/file", "No such file"),
        ("diagnose /", "Is a directory"),
        ("diagnose --container box", "Start Docker"),
        ("status --url 127.0.0.1:1", "Start it, or set --url"),
        ("status --url file:///etc/passwd", "not an address"),
        ("restart", "No such command"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_fix(arguments, words):
    assert words in refusal(*arguments.split(" "))


def test_a_bad_variable_is_named():
    assert "STAYGPU_PROBE_INTERVAL" in refusal("run", STAYGPU_PROBE_INTERVAL="often")


def test_without_the_kubernetes_extra_one_line_names_it():
    program = (sys.executable, "-c", "import sys; sys.modules['lightkube'] = None; import staygpu.__main__")
    assert "staygpu[kubernetes]" in refusal("run", "--runtime", "kubernetes", program=program)


def test_a_port_and_a_state_directory_serve_one_sidecar(start):
    first = start()
    assert "Stop what uses that port" in refusal("run", "--listen", first.url.split("/")[2])
    assert "another staygpu is using" in refusal("run", "--state-dir", first.state_dir)


def test_with_nothing_to_read_it_starts_says_what_is_missing_and_ends_cleanly(start):
    sidecar = start(variables={"STAYGPU_MOED": "observe"})
    sidecar.wait_for("source_up", 0, source="runtime")
    until(lambda: sidecar.value("source_up", source="nvml") is not None)
    assert (sidecar.value("watched_containers"), fetch(f"{sidecar.url}healthz")) == (0, "ok\n")
    assert "mount its socket" in sidecar.text()
    assert "STAYGPU_MOED" in sidecar.text()
    assert run(STAYGPU, "status", "--url", sidecar.url, check=False).returncode == 1
    children = psutil.Process(sidecar.process.pid).children()
    assert sidecar.stop() == 0
    assert not psutil.wait_procs(children, timeout=10)[1]


def test_doctor_fails_without_docker():
    done = run(STAYGPU, "doctor", check=False)
    assert (done.returncode, "FAIL  Docker socket" in done.stdout) == (1, True)


def test_pause_and_resume_reach_a_running_sidecar(start):
    sidecar = start()
    run(STAYGPU, "pause", "--for", "1h30m", "--state-dir", sidecar.state_dir)
    assert until(lambda: sidecar.status()["paused_until"]) == pytest.approx(time.time() + 5400, abs=100)
    run(STAYGPU, "resume", "--state-dir", sidecar.state_dir)
    until(lambda: not sidecar.status()["paused"])
    assert "no sidecar is using" in run(STAYGPU, "pause").stderr


@pytest.mark.parametrize(("path", "body", "status"), [("metrics", b"x", 405), ("restart", None, 404)])
def test_http_is_read_only(start, path, body, status):
    with pytest.raises(urllib.error.HTTPError, match=str(status)):
        fetch(start().url + path, body)


def test_a_crowd_of_idle_slow_and_deaf_clients_starves_neither_a_scrape_nor_the_loop(start):
    sidecar = start()
    address = ("127.0.0.1", int(sidecar.url.split(":")[2].strip("/")))
    crowd = [socket.create_connection(address) for _ in range(3)]
    for request in (b"", b"GET /metr", b"GET /metrics HTTP/1.1\r\n\r\n" * 500) * 150:
        crowd.append(socket.create_connection(address))
        crowd[-1].sendall(request)
    stamp = until(lambda: sidecar.value("snapshot_timestamp_seconds"))
    until(lambda: sidecar.value("snapshot_timestamp_seconds") > stamp)
    until(lambda: psutil.Process(sidecar.process.pid).num_threads() < 12)
    assert fetch(f"{sidecar.url}healthz", timeout=9) == "ok\n", "idle connections last ten seconds"
    for connection in crowd:
        connection.close()


@pytest.mark.parametrize(
    ("log", "status", "first_word"),
    [
        (LOST, 1, "FAULT:"),
        (LOGS / "composed-0.32-healthy.log", 0, "HEALTHY:"),
        (LOGS / "expected.json", 2, "INCONCLUSIVE:"),
    ],
)
def test_diagnose_gives_the_verdict_first_and_in_its_exit_status(log, status, first_word):
    from_file, from_pipe = (
        run(STAYGPU, "diagnose", log, check=False),
        run(STAYGPU, "diagnose", "-", input=log.read_text(), check=False),
    )
    assert (from_file.returncode, from_file.stdout.split()[0], from_file.stderr) == (status, first_word, "")
    assert from_pipe.stdout == from_file.stdout


def test_the_json_report_has_its_keys_and_no_secret_or_escape():
    config = 'time=2026-01-05T10:00:00Z level=INFO source=r.go:1 msg="server config" env="map[HTTPS_PROXY:http://me:hunter2@p]"\n'
    log = config + LOST.read_text().replace("= tiny", "= \x1b]0;hunter\x07")
    report = json.loads(run(STAYGPU, "diagnose", "--json", input=log, check=False).stdout)
    assert report.items() >= {"schema_version": 1, "verdict": "fault", "engine": "ollama", "state": "fallback"}.items()
    assert report["loads"][0].keys() >= {"placement", "model", "line"}
    assert report["findings"][0].keys() >= {"cause", "line", "evidence", "advice"}
    for text in (json.dumps(report), run(STAYGPU, "diagnose", input=log, check=False).stdout):
        assert "hunter2" not in text
        assert "\x1b" not in text


def test_a_long_read_shows_progress_on_a_terminal():
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    with subprocess.Popen(
        [STAYGPU, "diagnose"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=terminal
    ) as process:
        assert until(lambda: process.stdin.write(LOST.read_bytes()) and os.read(screen, 99)).startswith(b"\rRead ")
        process.communicate()


@pytest.mark.parametrize("arguments", [f"diagnose {LOST}", "--help", "doctor", "pause"])
def test_a_full_disk_and_a_closed_pipe_are_not_taken_for_a_verdict(arguments):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([STAYGPU, *arguments.split()], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "staygpu: cannot write the output: No space left on device.\n")
    closed, pipe = os.pipe()
    os.close(closed)
    done = subprocess.run([STAYGPU, *arguments.split()], stdout=pipe, stderr=subprocess.PIPE, text=True)
    os.close(pipe)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.parametrize("command", ["pause", "resume"])
def test_the_pause_file_of_a_newer_release_is_not_overwritten(tmp_path, command):
    (tmp_path / "pause.json").write_text('{"format": 99}')
    assert "newer staygpu" in refusal(command, "--state-dir", tmp_path)
    assert (tmp_path / "pause.json").read_text() == '{"format": 99}'


def test_an_empty_variable_is_an_unset_one(start):
    empty = dict.fromkeys(("STAYGPU_STATE_DIR", "STAYGPU_MODE", "STAYGPU_CONTAINER", "STAYGPU_INTERVAL"), " ")
    assert until(start(variables=empty).status)["mode"] == "restart"


@pytest.mark.parametrize("zone", ["Europe/Berlin", ":Asia/Tokyo", "UTC", "", "CET-1CEST", "Etc/GMT+5", "<+03>-3"])
def test_a_time_zone_in_any_form_that_the_c_library_takes_is_no_mistake(monkeypatch, zone):
    monkeypatch.setenv("TZ", zone)
    assert time_zone_mistake() is None


@pytest.mark.parametrize(
    "zone", ["Europe/Berln", "europe/berlin", "Europe", "Berlin", '"Europe/Berlin"', "/Europe/Berlin"]
)
def test_a_misspelt_time_zone_is_named(monkeypatch, zone):
    monkeypatch.setenv("TZ", zone)
    assert time_zone_mistake().startswith(f"TZ={zone} names no time zone")


def test_a_time_zone_that_cannot_be_looked_up_is_only_a_mistake(monkeypatch):
    monkeypatch.setenv("TZ", "é" * 200)  # too long for a file's name
    assert "names no time zone" in time_zone_mistake()


def test_an_offset_from_utc_is_said_to_count_the_other_way(monkeypatch):
    monkeypatch.setenv("TZ", "UTC+2")
    assert "counts hours west" in time_zone_mistake()


def test_doctor_warns_of_a_misspelt_time_zone(monkeypatch, tmp_path):
    monkeypatch.setenv("TZ", "Europe/Berln")
    assert "TZ=Europe/Berln names no time zone" in run(STAYGPU, "doctor", "--state-dir", tmp_path, check=False).stdout


def test_an_archive_that_was_cut_short_gives_what_it_has(tmp_path):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(LOST.read_bytes() + b"\n" * 50_000)[:-20])
    assert run(STAYGPU, "diagnose", tmp_path / "cut.gz", check=False).stdout.startswith("FAULT")
