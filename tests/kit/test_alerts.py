"""Every alert, firing and not, through promtool. Series have a sample a minute."""

import json
import re

import pytest
import yaml

from staygpu.web.page import render_runbook
from tests.harness import PROJECT, run
from tests.harness.alerts import RULES_FILE, assert_alerts
from tests.harness.fixtures import needs

RULES = {rule["alert"]: rule for group in yaml.safe_load(RULES_FILE.read_text())["groups"] for rule in group["rules"]}
ALERTMANAGER = PROJECT / "deploy/alertmanager/alertmanager.yml"
ON, BRIEFLY, RISES = "1x60", "0x9 1x1 0x50", "0x9 1x50"


def state(name, values=ON, pod="a"):
    return {f'staygpu_container_state{{pod="{pod}", state="{name}"}}': values}


def placement(name, pod="a"):
    return {f'staygpu_model_placement{{pod="{pod}", model="tiny", placement="{name}"}}': ON}


def restart(outcome=None, pod="a"):
    ends = {
        f'staygpu_recoveries_total{{pod="{pod}", outcome="{o}"}}': RISES if o == outcome else "0x60"
        for o in ("success", "failure")
    }
    return ends | {f'staygpu_restarts_total{{pod="{pod}"}}': RISES}


# A name, the series, and the alerts that fire at any time within the hour.
CASES = [
    ("all is well", state("ok") | {'up{job="staygpu"}': ON, "staygpu_watched_containers": ON}, []),
    ("a cured loss", state("fallback", BRIEFLY) | state("ok", "1x9 0x1 1x50") | restart("success"), []),
    ("a fallback that stays", state("fallback"), ["Fallback"]),
    ("at risk for long", state("at_risk"), ["GpuAtRisk"]),
    ("at risk until quiet", state("at_risk", "1x12 0x50"), []),
    ("a hold", {'staygpu_watchdog_held{reason="budget"}': ON}, ["WatchdogHeld"]),
    ("a drain", {'staygpu_watchdog_held{reason="busy"}': ON}, []),
    ("a failed recovery", state("degraded") | restart("failure"), ["RecoveryFailed"]),
    ("a restart that left it stopped", state("down", RISES) | restart(), ["RecoveryFailed"]),
    ("stopped on purpose after a cure", state("down", "0x20 1x40") | restart("success"), []),
    ("another pod's failure", state("down") | state("ok", pod="b") | restart("failure", pod="b"), []),
    ("three restarts", {"staygpu_restarts_total": "0 1 2 3x57"}, ["RepeatedRestarts"]),
    ("two restarts, and old ones", {"staygpu_restarts_total": "7 8 9x58"}, []),
    ("context errors", {'staygpu_cuda_context_errors_total{code="800"}': "0x9 24x50"}, ["ContextErrors"]),
    ("a counter that starts again", {'staygpu_cuda_context_errors_total{code="800"}': "24x9 0x50"}, []),
    ("no VRAM", {'staygpu_fault_active{cause="vram_exhausted"}': ON}, ["VramExhausted"]),
    ("no VRAM, briefly", {'staygpu_fault_active{cause="vram_exhausted"}': BRIEFLY}, []),
    ("moved back in time", {'staygpu_fault_active{cause="vram_exhausted"}': "1x7 0x53"}, []),
    (
        "a long context",
        {
            'staygpu_fault_active{cause="context_too_large"}': ON,
            'staygpu_model_fault_active{cause="context_too_large"}': ON,
        },
        ["ContextTooLarge"],
    ),
    ("started too early", {'staygpu_fault_active{cause="started_before_driver"}': ON}, ["StartedBeforeDriver"]),
    ("started too early, and restarted", {'staygpu_fault_active{cause="started_before_driver"}': BRIEFLY}, []),
    ("no backend", {'staygpu_fault_active{cause="backend_missing"}': ON}, ["Degraded"]),
    ("a broken driver", {'staygpu_fault_active{cause="driver_fault"}': ON}, ["Degraded"]),
    ("a hang that stays", {'staygpu_fault_active{cause="server_stuck"}': ON}, ["ServerStuck"]),
    ("a hang that is cured", {'staygpu_fault_active{cause="server_stuck"}': BRIEFLY}, []),
    ("a death", {'staygpu_fault_active{cause="server_exited"}': RISES} | state("down"), ["ServerExited"]),
    ("a leak that stays", {'staygpu_fault_active{cause="runner_leaked"}': ON}, ["Degraded"]),
    ("a failed start", {'staygpu_fault_active{cause="start_failed"}': ON}, ["StartFailed"]),
    ("a driver that is only late", {'staygpu_fault_active{cause="start_failed"}': "1x3 0x57"}, []),
    ("a card that is gone", {'staygpu_host_fault_active{cause="driver_fault"}': ON}, ["CardGone"]),
    ("an upgrade", {'staygpu_host_fault_active{cause="driver_mismatch"}': RISES}, ["DriverUpgraded"]),
    ("one crash", {'staygpu_fault_active{cause="runner_crash"}': "1x15 0x45"}, []),
    ("off the bus", {'staygpu_gpu_xid_errors_total{xid="79"}': "_x9 1x50"}, ["SeriousXid"]),
    ("an application's Xid", {'staygpu_gpu_xid_errors_total{xid="31"}': "1+1x60"}, []),
    ("down", {'up{job="staygpu"}': "0x60"}, ["Down"]),
    (
        "down, under another job name",
        {'up{job="x"}': "1x5 0x55", 'staygpu_build_info{job="x", version="1"}': "1x5"},
        ["Down"],
    ),
    ("someone else's target", {'up{job="node"}': "0x60"}, []),
    ("stale", {"staygpu_snapshot_timestamp_seconds": "0x60"}, ["Stale"]),
    ("fresh", {"staygpu_snapshot_timestamp_seconds": "0+60x60"}, []),
    ("no NVML", {'staygpu_source_up{source="nvml"}': "0x60"}, ["Blind"]),
    ("no API", {'staygpu_container_source_up{source="api"}': "0x60"}, ["Blind"]),
    ("well without a log", state("ok") | placement("gpu") | {'staygpu_container_source_up{source="logs"}': "0x60"}, []),
    ("no placement", state("unknown") | placement("unknown"), ["Blind"]),
    ("on the CPU for no known reason", state("unknown") | placement("cpu"), ["Blind"]),
    (
        "idle behind a proxy without exec",
        state("unknown") | placement("gpu", pod="b") | {'staygpu_container_source_up{source="probe"}': "0x60"},
        [],
    ),
    ("nothing watched", {"staygpu_watched_containers": "0x60"}, ["WatchingNothing"]),
    ("no Docker", {"staygpu_watched_containers": "0x60", 'staygpu_source_up{source="runtime"}': "0x60"}, ["Blind"]),
]


@pytest.mark.parametrize(("_name", "series", "alerts"), CASES, ids=[case[0] for case in CASES])
def test_these_alerts_fire_and_no_other(_name, series, alerts):
    needs("promtool")
    assert_alerts(series, alerts)


def test_every_alert_has_a_case_a_severity_a_summary_and_a_runbook_section():
    assert set(RULES) == {f"Staygpu{alert}" for *_, alerts in CASES for alert in alerts}
    sections = re.findall(r"^## (Staygpu\w+)", (PROJECT / "cli/staygpu/web/runbook.md").read_text(), re.MULTILINE)
    assert sections == list(RULES)
    for name, rule in RULES.items():
        assert rule["labels"]["severity"] in ("critical", "warning", "info")
        assert rule["annotations"]["summary"]
        assert name == "StaygpuDown" or rule["annotations"]["runbook"].endswith(f"/runbook#{name.lower()}")
        assert f'id="{name.lower()}"' in render_runbook()


def test_a_card_that_is_gone_and_a_server_that_is_stuck_are_critical():
    assert {RULES[name]["labels"]["severity"] for name in ("StaygpuCardGone", "StaygpuServerStuck")} == {"critical"}


def test_the_configurations_pass_their_checkers():
    needs("promtool", "amtool")
    assert (
        f"{len(RULES)} rules found" in run("promtool", "check", "config", RULES_FILE.with_name("prometheus.yml")).stdout
    )
    assert "SUCCESS" in run("amtool", "check-config", ALERTMANAGER).stdout


@pytest.mark.parametrize(("severity", "receiver"), [("critical", "you"), ("warning", "you"), ("info", "nobody")])
def test_what_a_client_can_forge_notifies_nobody(severity, receiver):
    needs("amtool")
    routed = run("amtool", "config", "routes", "test", f"--config.file={ALERTMANAGER}", f"severity={severity}")
    assert routed.stdout.strip() == receiver


@pytest.mark.parametrize(
    ("alert", "cause"),
    [
        ("Fallback", "gpu_access_lost"),
        ("VramExhausted", "vram_exhausted"),
        ("ContextTooLarge", "context_too_large"),
        ("StartedBeforeDriver", "started_before_driver"),
        ("Degraded", "backend_missing"),
    ],
)
def test_an_alert_names_the_model_that_is_slow(tmp_path, alert, cause):
    needs("promtool")
    box = 'instance="a", container_name="box"'
    series = [
        f'staygpu_container_state{{{box}, state="fallback"}}',
        f'staygpu_fault_active{{{box}, cause="{cause}"}}',
        f'staygpu_model_fault_active{{{box}, cause="{cause}", model="llama3:8b"}}',
        'staygpu_model_fault_active{instance="b", container_name="box", cause="other", model="elsewhere"}',
    ]
    case = {
        "interval": "1m",
        "input_series": [{"series": key, "values": ON} for key in series],
        "alert_rule_test": [{"eval_time": "30m", "alertname": f"Staygpu{alert}", "exp_alerts": []}],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES_FILE)], "tests": [case]}))
    done = run("promtool", "test", "rules", tmp_path / "test.yml", check=False)  # which prints the alert that it got
    (summary,) = re.findall(r'summary="(.*?)"}', done.stdout + done.stderr)
    assert ("llama3:8b" in summary, "elsewhere" in summary) == (True, False)
    assert f'runbook="http://a/runbook#staygpu{alert.lower()}"' in done.stdout + done.stderr
