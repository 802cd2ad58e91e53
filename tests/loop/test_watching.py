"""What the sidecar sees, through changes of the container and failures of its sources."""

import pytest

from staygpu_exporter.engines import catalog
from staygpu_exporter.model import facts
from staygpu_exporter.model.engine import Engine
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.readings import HostReading
from staygpu_exporter.model.rules import Line
from staygpu_exporter.text import GIB
from tests.loop.ollama import NO_CARD, NO_CONTEXT, RECORD, ROCM, Loaded

TIMED_OUT = f'{RECORD}"llama-server GPU discovery watchdog timed out"'


def test_a_fallback_is_cured_by_one_restart_and_the_model_comes_back_as_it_was(machine, watch):
    box, rig = machine.add(), watch(probe_interval=0)
    box.lost = True
    box.load(context=1536, pinned=True)
    rig.until(lambda: rig.value("recoveries_total", outcome="success"))
    assert (box.starts, box.models["tiny"]) == (2, Loaded(vram=4 * GIB, claimed=4 * GIB, context=1536, pinned=True))


def test_the_loop_rests_only_while_all_is_well_and_no_probe_is_late_for_it(machine, watch):
    def pauses(seconds):
        end = machine.clock.uptime + seconds
        while (before := machine.clock.uptime) < end:
            rig.step()
            yield machine.clock.uptime - before

    box, rig = machine.add(), watch(mode="observe")
    probes, rig.hanging = box.probes, {"events", "log"}  # as real streams do
    assert max(pauses(600)) == pytest.approx(3)
    assert box.probes - probes >= 600 // 16
    box.lost = True
    rig.until(lambda: rig.container()["state"] == "at_risk")
    assert max(pauses(60)) == pytest.approx(1)


def test_a_renamed_container_is_still_probed_shown_and_cured_and_nothing_is_counted_twice(machine, watch):
    box, rig = machine.add(), watch()
    box.load()
    rig.run(30)
    box.name = "renamed"
    rig.run(60)
    assert rig.value("container_state", container_name="renamed", state="ok") == 1
    assert rig.value("model_loads_total", container_name="renamed", placement="gpu") == 1
    assert rig.value("container_state", container_name="box", state="ok") is None
    box.lost = True
    box.load("other")
    rig.until(lambda: box.starts == 2)


@pytest.mark.parametrize(
    ("call", "metric", "source"),
    [
        ("containers", "source_up", "runtime"),
        ("read", "source_up", "nvml"),
        ("log", "container_source_up", "logs"),
        ("execute", "container_source_up", "probe"),
        ("call", "container_source_up", "api"),
    ],
)
def test_any_exception_takes_its_source_down_until_it_works_again(machine, watch, lines, call, metric, source):
    def fail(*_, **__):
        raise ZeroDivisionError

    box, rig = machine.add(), watch()
    broken = (box if call == "call" else machine), call
    setattr(*broken, fail)
    rig.until(lambda: rig.value(metric, source=source) == 0)
    rig.run(120)
    assert len([line for line in lines if line.get("exc_info")]) == 1, "one traceback, not one for each try"
    delattr(*broken)
    rig.until(lambda: rig.value(metric, source=source) == 1)


def test_an_exception_while_a_new_run_is_read_leaves_no_attempt_stuck(machine, watch):
    box, rig = machine.add(), watch()
    machine.log = lambda *_, **__: 1 / 0
    box.lost = True
    rig.until(lambda: rig.value("recoveries_total", outcome="success"))


def test_a_server_whose_search_for_gpus_was_denied_is_not_ok_once_the_probe_opens(machine, watch):
    machine.add(discovery=(NO_CONTEXT, NO_CARD))
    seen = watch().container()
    assert (seen["state"], seen["gpu_accessible"]) == ("degraded", True)


def test_after_a_timed_out_search_for_gpus_the_advice_and_the_decision_agree(machine, watch):
    machine.add(discovery=(TIMED_OUT, NO_CARD))
    seen = watch().container()
    assert "restart" in seen["findings"][0]["advice"].lower()
    assert "would not cure" not in seen["watchdog"]["why"]


@pytest.mark.parametrize(("upset", "incidents"), [("pause", 1), ("restart", 2), ("rename", 1)])
def test_the_status_and_the_metric_count_the_same_incidents(machine, watch, upset, incidents):
    box, rig = machine.add(starts_lost=True), watch(mode="observe")
    if upset == "pause":
        box.paused = True
        rig.until(lambda: rig.container()["state"] == "down")
        box.paused = False
    elif upset == "rename":
        box.name = "renamed"
    else:
        box.start()
    rig.run(60)
    assert len(rig.status()["incidents"]) == rig.value("faults_total", cause="gpu_access_lost") == incidents


def test_a_model_on_an_amd_card_is_on_the_gpu_and_one_that_falls_is_a_fault(machine, watch):
    box, rig = machine.add(**ROCM), watch()
    box.load()
    assert rig.run(30).container()["summary"] == "Has its GPU."
    box.load(device="CPU")
    seen = rig.run(30).container()
    assert (seen["state"], seen["models"][0]["cpu_requested"], box.probes, box.starts) == ("degraded", False, 0, 1)


def test_an_access_line_does_not_turn_llama_server_into_ollama(machine, watch):
    box = machine.add(image="ghcr.io/ggml-org/llama.cpp:server-cuda")
    box.lines.clear()
    box.print("main: loading model", '[GIN] 2026/02/10 - 08:30:00 | 200 | 1s | ::1 | POST     "/api/chat"')
    box.print("srv load_model: loading model '/m.gguf'", "main: exiting due to model loading error")
    rig = watch()
    assert rig.value("model_loads_total", placement="failed") == 1
    assert rig.value("request_duration_seconds_count") == 0


def test_a_slow_nvml_makes_no_second_incident_after_a_restart_of_the_sidecar(machine, watch):
    machine.add()
    machine.read = lambda _: HostReading(problem="mismatch", driver_fault=Cause.DRIVER_MISMATCH)
    rig = watch()
    assert rig.value("faults_total", cause="driver_mismatch") == 1
    rig.hanging = {"host"}
    rig.start()
    rig.run(10).hanging = set()
    assert (rig.run(10).container()["state"], rig.value("faults_total", cause="driver_mismatch")) == ("degraded", 1)


@pytest.mark.parametrize("rules", [(), (Line("Started server process", facts.ServerStarted, ""),)], ids=len)
def test_an_engine_that_does_not_run_llama_cpp_has_pytorchs_errors_read(machine, watch, monkeypatch, rules):
    vllm = Engine(name="vllm", image="vllm/vllm-openai", rules=rules)
    monkeypatch.setattr(catalog, "ENGINES", (vllm, *catalog.ENGINES))
    box, rig = machine.add(image="vllm/vllm-openai", discovery=()), watch()
    box.print("Started server process", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB")
    seen = rig.run(30).container()
    (finding,) = seen["findings"]
    assert seen["engine"] == "vllm"
    assert finding["cause"] == "vram_exhausted"
    assert "num_ctx" not in finding["advice"]
