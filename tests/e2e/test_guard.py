"""The guard against real systemd, with the sidecar in its image and under the shipped Compose file."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import until
from tests.harness.guest import NODES, SIDECAR
from tests.harness.lab import GPU

pytestmark = pytest.mark.timeout(1500)
STATE = "/var/lib/docker/volumes/staygpu_staygpu/_data"
SLOW = 300  # seconds; the guest is some ten times as slow as its host
OPENING = f"""while sleep 0.5; do for node in {" ".join(NODES)}; do
  true <"/dev/$node" || echo "$node" >>/tmp/failed; done; echo >>/tmp/rounds; done"""


def wait_until_guarded(sidecar, *names):
    for name in names:
        sidecar.wait_for("remedies_total", 1, SLOW, container_name=name, remedy="guard", outcome="success")


def test_guarded_containers_keep_their_cards_and_nothing_else_changes(guest):
    """One story, since a start of the sidecar takes a minute here."""
    guest.start_box("lost", *GPU)
    guest.start_box("only-card-0", "--gpus", "device=0", script="mknod /dev/nvidia1 c 195 1; sleep 1d")
    guest.start_box("privileged", *GPU, "--privileged")
    guest.start_box("own-device", *GPU, "--tmpfs", "/dev/shm/cache", "--device", "/dev/kmsg", "--cap-add", "SYSLOG")
    guest.reload()
    assert (guest.denied("lost"), guest.denied("privileged")) == (list(NODES), [])

    sidecar = guest.start_sidecar()
    wait_until_guarded(sidecar, "lost", "only-card-0", "own-device")
    loops = ["one", "two", "three"]
    for name in loops:
        guest.start_box(name, *GPU, script=f"until [ -e /tmp/go ]; do sleep 1; done; {OPENING}")
    wait_until_guarded(sidecar, *loops)
    everyone = [*loops, "lost", "only-card-0", "privileged", "own-device", SIDECAR]
    started = guest.started_at(*everyone)
    for name in loops:
        guest.docker("exec", name, "touch", "/tmp/go")

    guest.reload(times=20)
    guest.update(*loops, SIDECAR, times=20)
    guest.update("lost", "only-card-0", "privileged", "own-device")

    for name in loops:
        failed, rounds = guest.docker("exec", name, "sh", "-c", "cat /tmp/failed; echo :; wc -l </tmp/rounds").split(
            ":"
        )
        assert (failed, int(rounds) > 20) == ("", True)
    assert guest.denied("lost") == []
    sidecar.wait_for("source_up", 1, SLOW, source="nvml")
    assert guest.denied("only-card-0") == ["nvidia1"]
    assert guest.denied("privileged", (*NODES, "kmsg", "vda")) == guest.denied("own-device", (*NODES, "kmsg")) == []
    assert guest.started_at(*everyone) == started
    assert sidecar.value("container_guarded", container_name="privileged") is None
    assert sidecar.value("faults_total", container_name="lost", cause="gpu_access_lost") == 1
    until(lambda: {seen["state"] for seen in sidecar.status()["containers"]} == {"ok"}, 2 * SLOW, 2)
    assert not any(sample.value for sample in sidecar.samples("restarts_total"))

    guest.docker("rm", "-f", *loops)
    report = guest.docker("exec", SIDECAR, "staygpu", "check-card", check=False, timeout=2 * SLOW)
    assert re.findall(r"(\w+) +Loss and guard", report) == ["ok"] * 4, report

    scope = f"docker-{guest.docker('inspect', '-f', '{{.Id}}', 'lost')}.scope"
    listed = guest.run("systemctl", "show", "-p", "DeviceAllow", scope).splitlines()
    guest.run(
        "systemctl", "set-property", "--runtime", scope, "DeviceAllow=", *(x for x in listed if "195:1 " not in x)
    )
    until(lambda: "withdrawn" in sidecar.container("lost")["guard"], SLOW, 2)
    sidecar.wait_for("fault_active", 1, SLOW, container_name="lost", cause="gpu_access_lost")
    sidecar.wait_for_probes("lost", 2)
    assert guest.denied("lost") == ["nvidia1"]


def kill_the_sidecar_at(guest, *moments):
    """Each moment is a pattern and the files in which it will appear. Docker starts the sidecar again."""
    for pattern, files in moments:
        script = f"""until pid=$(docker inspect -f '{{{{.State.Pid}}}}' {SIDECAR}) && [ -e /proc/$pid ]
          do sleep 1; done
          until grep -qsE '{pattern}' {files}; do sleep 0.1; done
          kill -9 $pid; while [ -e /proc/$pid ]; do sleep 0.1; done"""
        guest.run("timeout", SLOW, "sh", "-c", script, timeout=2 * SLOW)


def test_all_three_remedies_in_turn_with_the_sidecar_killed_in_each(guest):
    """As on Ubuntu, whose AppArmor keeps containers off the bus, it has only systemd's private socket."""
    ollama, options, done = guest.start_ollama(), {"num_ctx": 512, "num_predict": 3}, threading.Event()
    scope, journal = f"/run/systemd/transient/docker-{ollama.inspect()['Id']}.scope.d/*", f"{STATE}/journal.json"
    guest.reload()
    ollama.load(keep_alive=-1, options=options)
    assert ollama.placements() == ["cpu"]

    def keep_asking():
        answers = []
        while not done.wait(2) and len(answers) < 2000:
            answers.append(ollama.ask(options=options)["done"])
        return answers

    def is_back_as_it_was():
        (model,) = ollama.loaded()
        until(lambda: sidecar.container(ollama.name)["state"] == "ok", SLOW, 1)
        return (model["context_length"], int(model["expires_at"][:4]) > 2200) == (512, True)

    with ThreadPoolExecutor() as pool:
        client = pool.submit(keep_asking)
        kills = pool.submit(kill_the_sidecar_at, guest, ("195:255", scope), ('"move_back"', journal))
        try:
            sidecar = guest.start_sidecar(bus="unix:path=/run/systemd/private")
            kills.result()
            sidecar.wait_for("remedies_total", 1, SLOW, remedy="move_back", outcome="success")
        finally:
            done.set()
        assert len(client.result()) > 3
        assert all(client.result()), "neither the guard nor the move fails a request"
        assert (ollama.starts(), ollama.placements(), is_back_as_it_was()) == (1, ["cpu", "gpu"], True)

        # The guard cannot cure a node that is covered by a forbidden one.
        kills = pool.submit(kill_the_sidecar_at, guest, ('"remedy": ?"restart", ?"cause"', journal))
        cover = "mknod /proc/$0/root/dev/mem c 1 1; nsenter -t $0 -m busybox mount -o bind /dev/mem /dev/nvidiactl"
        guest.run("sh", "-c", cover, ollama.inspect()["State"]["Pid"])
        ollama.unload()
        ollama.load(keep_alive=-1, options=options)
        kills.result()
    sidecar.wait_for_cure(ollama.name, within=SLOW)
    assert (ollama.starts(), ollama.placements()[2:], is_back_as_it_was()) == (2, ["cpu", "gpu"], True)
    assert guest.docker("inspect", "-f", "{{.RestartCount}}", SIDECAR) == "3"


def test_a_frozen_runner_of_another_user_is_killed_under_apparmor(guest):
    ollama = guest.start_ollama(user="1000", environment={"HOME": "/tmp"})
    sidecar = guest.start_sidecar(stuck_after="15s")
    ollama.load(keep_alive=-1)
    sidecar.wait_for("model_placement", 1, SLOW, placement="gpu")
    runner = guest.run("pgrep", "-f", "^/usr/bin/ollama runner.* --model ")
    assert guest.run("cat", f"/proc/{runner}/attr/current") == "docker-default (enforce)"
    assert guest.run("stat", "-c", "%u", f"/proc/{runner}") == "1000"
    with ThreadPoolExecutor() as pool:
        request = pool.submit(ollama.ask, 100_000)
        until(lambda: guest.run("sh", "-c", f"grep -l ') R' /proc/{runner}/task/*/stat", check=False), SLOW)
        guest.run("kill", "-STOP", runner)
        sidecar.wait_for("remedies_total", 1, SLOW, remedy="kill_runner", outcome="success")
        assert request.exception()
    assert ollama.ask()["done"]
    assert ollama.starts() == 1


def test_without_the_guard_the_same_triggers_take_the_gpu_and_a_restart_cures_it(guest):
    ollama = guest.start_ollama()
    sidecar = guest.start_sidecar(reserves_the_gpu=True, guard="off", restart_backoff="0", relapse_window="0")
    for count, trigger in enumerate([lambda: guest.update(ollama.name), guest.reload], 1):
        sidecar.wait_for("container_gpu_accessible", 1, SLOW)
        assert sidecar.value("container_guarded") == 0
        trigger()
        sidecar.wait_for_cure(ollama.name, count, within=SLOW)
        assert (ollama.starts(), guest.denied(ollama.name)) == (count + 1, [])
    until(lambda: guest.docker("inspect", "-f", "{{.RestartCount}} {{.State.Status}}", SIDECAR) == "1 running", SLOW, 2)
    assert guest.denied(SIDECAR) == []
