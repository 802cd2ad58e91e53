"""Real Apprise, against a receiver on the loopback."""

import json
import subprocess
import threading
from types import SimpleNamespace

import psutil
import pytest

from tests.harness import STAYGPU, fetch, respond, run, serving, until

SECRET = "s3cretS3cretS3cretS3cretS3cret"
# Discord's address is fixed in Apprise, so each Python process of the test is pointed at the receiver.
REDIRECT = """import os, sys
if sys.orig_argv[-1].endswith("apprise_child.py"):
    from apprise.plugins.discord import NotifyDiscord
    NotifyDiscord.notify_url = "http://%s/discord"
"""


def receiving(tmp_path):
    got = SimpleNamespace(texts={"json": [], "ntfy": [], "discord": []}, status=200, release=threading.Event())

    def handle(request):
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        if "hang" in request.path:
            return got.release.wait(60)
        form = "ntfy" if "topic" in body else "discord" if "content" in body else "json"
        if got.status == 200:
            got.texts[form].append(body.get("content") or f"{body['title']}\n{body['message']}")
        return respond(request, b"{}", got.status)

    with serving(handle) as address:
        (tmp_path / "sitecustomize.py").write_text(REDIRECT % address)
        got.urls = [
            f"json://{address}/{SECRET}",
            f"ntfy://{address}/{SECRET}?mode=private",
            f"discord://12345/{SECRET}",
        ]
        got.hanging = f"json://{address}/hang"
        got.variables = {"STAYGPU_NOTIFY": ",".join(got.urls), "PYTHONPATH": str(tmp_path), "no_proxy": "*"}
        got.counts = lambda: {len(texts) for texts in got.texts.values()}
        yield got
        got.release.set()


@pytest.fixture
def receiver(tmp_path, monkeypatch, request):
    if "lab" in request.fixturenames:
        request.getfixturevalue("lab")  # first, so that the receiver is inside its namespace
    for got in receiving(tmp_path):
        for name, value in got.variables.items():
            monkeypatch.setenv(name, value)
        yield got


def test_the_test_message_reaches_each_form_and_a_failure_names_no_secret(receiver):
    assert (run(STAYGPU, "notify-test").stdout.count("sent."), receiver.counts()) == (3, {1})
    receiver.status = 401
    done = run(STAYGPU, "notify-test", check=False)
    assert (done.returncode, done.stdout.count("HTTP status 401"), SECRET in done.stdout + done.stderr) == (1, 3, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(receiver, tmp_path, monkeypatch, encoding):
    monkeypatch.delenv("STAYGPU_NOTIFY")
    json_url, ntfy_url, discord_url = receiver.urls
    text = f'# my phone\r\n  "{json_url}" \r\n\r\n{ntfy_url}  # again\r\n{discord_url},\r\n{discord_url}'
    (tmp_path / "urls").write_bytes(text.encode(encoding))
    run(STAYGPU, "notify-test", "--notify-file", tmp_path / "urls")
    assert receiver.counts() == {1}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["notify-test", "--notify", SECRET], "URL 1 of --notify is not one URL"),
        (["notify-test", "--notify-file", f"ntfy://{SECRET}"], "takes the path of a file"),
        (["notify-test", "--notify-file", "/dev/zero"], "larger than 64 KiB"),
        (["notify-test", "--notify-file", "/dev/null"], "has no URL"),
        (["notify-test", "--notify-file", "/nowhere"], "cannot read"),
        (["notify-test", f"ntfy://{SECRET}"], "unexpected extra argument"),
        (["notify-test"], "no URL"),
        (["notify-test", "--notify", f"http://127.0.0.1:1/{SECRET}"], "write json:// in place of http://"),
        (["doctor", "--notify", f"nosuch://{SECRET}"], "WARN Notifications Apprise does not accept"),
        *(
            (["run", flag, f"ntfy://{SECRET}/{SECRET}"], flag)
            for flag in (
                "--container",
                "--api-url",
                "--mode",
                "--interval",
                "--listen",
                "--state-dir",
                "--max-restarts",
            )
        ),
        (["run", "--watch", f"https://discord.com/api/webhooks/1/{SECRET}"], "--watch"),
        (["run", "--api-url", f"box=http://user:12/{SECRET}@127.0.0.1"], "%2F"),
        (["run", "--api-url", f"box=http://user:{SECRET}/a@127.0.0.1"], "%2F"),
        (["run", f"mailto://user:abcd {SECRET} efgh@example.com"], "unexpected extra argument"),
        (["run", "--mode", f"https://{SECRET}.example.com"], "is not one of"),
        (["status", "--url", f"tgram://{SECRET}/1"], "is not an address"),
        (["diagnose", f"ntfy://{SECRET}"], "cannot read"),
    ],
)
def test_a_mistake_is_named_and_the_secret_is_not(arguments, words):
    done = run(STAYGPU, *arguments, check=False, stdin=subprocess.DEVNULL, timeout=60)
    said = " ".join((done.stdout + done.stderr).split())
    assert (done.returncode in (1, 2), words in said, SECRET in said, "Traceback" in said) == (True, True, False, False)


@pytest.mark.parametrize("between", [";", "; ", "|"])
def test_urls_that_are_joined_by_another_sign_each_get_the_message(receiver, between):
    run(STAYGPU, "notify-test", "--notify", between.join(receiver.urls))
    assert receiver.counts() == {1}


@pytest.mark.parametrize("mistake", [f"--notify=nosuch://{SECRET}", "--notify-file=/nowhere"])
def test_with_a_mistake_in_one_url_it_runs_and_warns_through_the_others(receiver, start, mistake):
    sidecar = start(mistake, *(f"--notify={url}" for url in receiver.urls))
    until(lambda: receiver.counts() == {1})
    assert sum(warning.startswith("Notifications: ") for warning in sidecar.status()["warnings"]) == 1
    assert SECRET not in sidecar.text() + str(sidecar.status())


@pytest.mark.parametrize("joined", ["{good} --notify=ntfy.sh/{secret}", "{good},tgram:/{secret}"])
def test_a_mistyped_url_is_not_taken_for_a_part_of_the_one_before_it(receiver, joined):
    good = ",".join(receiver.urls)
    done = run(STAYGPU, "notify-test", *f"--notify={joined.format(good=good, secret=SECRET)}".split(), check=False)
    assert done.stdout.count(": sent.") == 3
    assert "URL 4 of --notify is not one URL" in done.stdout


def test_an_incident_is_told_twice_across_an_outage_and_restarts_of_the_sidecar(lab, receiver, start):
    box, flags = lab.ollama(), ("--probe-interval", "1", "--mode", "observe")
    box.add_model("everyone")
    box.revoke()
    box.ask(model="everyone", keep_alive=-1)
    receiver.status, sidecar = 503, start(*flags)
    until(lambda: (sidecar.value("notifications_total", outcome="failure") or 0) >= 3, within=150, every=1)
    shown = [fetch(sidecar.url + route) for route in ("", "status", "metrics")] + [sidecar.text()]
    assert "HTTP status 503" in shown[0]
    sidecar.kill()

    receiver.status, sidecar = 200, start(*flags)
    sidecar.wait_for("notifications_total", 3, outcome="success")
    for (text,) in receiver.texts.values():
        assert all(words in text for words in ("box needs you", "everyone:latest", "What to do")), text
    assert sidecar.stop() == 0

    sidecar = start("--probe-interval", "1")
    sidecar.wait_for("notifications_total", 3, outcome="success")
    for _, text in receiver.texts.values():
        assert all(words in text for words in ("well again", "1 request ran on the CPU", "staygpu restarted it")), text
    assert len(psutil.Process(sidecar.process.pid).children()) == 1, "only the reader of NVML stays"
    sidecar.stop()

    shown += [run(STAYGPU, name, "--state-dir", sidecar.state_dir).stdout for name in ("doctor", "history")]
    shown += [path.read_text() for path in sidecar.state_dir.iterdir()]
    assert not any(SECRET in text for text in shown)
    (incident,) = json.loads(run(STAYGPU, "history", "--json", "--state-dir", sidecar.state_dir).stdout)["incidents"]
    assert [incident[key] for key in ("models", "requests_on_cpu", "remedy")] == [["everyone:latest"], 1, "restart"]


def test_ten_quick_cures_are_one_message_a_flapping_one_is_capped_and_a_hang_delays_nothing(lab, receiver, start):
    boxes = [lab.ollama(f"box-{number}") for number in range(10)]
    flags = ("--probe-interval=2", "--restart-backoff=0", "--relapse-window=0", "--max-restarts=9")
    sidecar = start(*flags, *(f"--notify={url}" for url in (receiver.hanging, *receiver.urls)))
    until(lambda: sidecar.status()["ok"])
    for box in boxes:
        box.revoke()
    until(lambda: receiver.counts() == {1}, within=300)
    assert all(box.name in text for (text,) in receiver.texts.values() for box in boxes)
    lab.docker("rm", "-f", *(box.name for box in boxes[1:]))
    for count in (2, 3, 4):
        boxes[0].revoke()
        sidecar.wait_for_cure("box-0", count)
        until(lambda count=count: receiver.counts() == {min(count, 3)})
    sidecar.wait_for_probes("box-0", 5)
    assert (receiver.counts(), "held back" in receiver.texts["discord"][-1]) == ({3}, True)


def test_a_heartbeat_is_sent_and_its_failure_names_no_secret(lab, start):
    paths = []

    def refuse(request):
        paths.append(request.path)
        respond(request, status=404)

    with serving(refuse) as address:
        sidecar = start("--heartbeat", f"http://{address}/{SECRET}", variables={"no_proxy": "*"})
        until(lambda: "The last heartbeat failed: its URL gave status 404." in sidecar.status()["warnings"])
    assert paths == [f"/{SECRET}"]
    assert SECRET not in sidecar.text() + fetch(sidecar.url) + fetch(f"{sidecar.url}status")
