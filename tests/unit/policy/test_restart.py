"""Each rule of the policy, on plain values."""

import math

import pytest

from staygpu_exporter.engines.catalog import engine_named
from staygpu_exporter.engines.generic import GENERIC
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.fault import Cause, Fault, Remedy
from staygpu_exporter.model.job import Job
from staygpu_exporter.model.readings import Access, Probe
from staygpu_exporter.model.snapshot import Activity, Assessment
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import State
from staygpu_watchdog.attempt import Attempt, Outcome, Phase
from staygpu_watchdog.policy.decision import Decision, Limits, Preflight, Reason, Situation
from staygpu_watchdog.policy.own_restart import decide_own
from staygpu_watchdog.policy.remedy import decide
from staygpu_watchdog.store.journal import JournalFile
from staygpu_watchdog.store.journal_entry import JournalEntry
from staygpu_watchdog.store.pause import Pause

NOW = 1_800_000_000
BOX = Container(name="box", run=RunId("id", "1"), running=True, engine=engine_named("ollama"), wants_gpu=True)
LOSS = Fault(cause=Cause.GPU_ACCESS_LOST, remedy=Remedy.RESTART, proof="EPERM")
UNPROVEN = (replace(LOSS, proof=None),)
LOST = Assessment(
    container=BOX,
    state=State.FALLBACK,
    faults=(LOSS,),
    probe=Probe(Access.DENIED, at=NOW),
    activity=Activity(quiet=True, measured_at=NOW),
)
PASSED = Preflight(True, "", NOW - 1)
BUSY = Activity(busy="it is computing")


def tried(*seconds_ago, outcome=Outcome.SUCCESS, phase=Phase.VERIFYING):
    return JournalEntry(
        attempts=tuple(
            Attempt(
                run=BOX.run, state=State.FALLBACK, began=NOW - ago, phase_at=NOW - ago, phase=phase, outcome=outcome
            )
            for ago in seconds_ago
        )
    )


def decision(**changes):
    """For a container that is ready for its restart, but for these changes."""
    parts = [BOX, LOST, Situation(now=NOW, preflight=PASSED), Limits()]
    for name, value in changes.items():
        index = max(index for index, part in enumerate(parts) if hasattr(part, name))
        parts[index] = replace(parts[index], **{name: value})
    box, seen, situation, limits = parts
    return decide(replace(seen, container=box), situation, limits)


HOLDS = [
    (Reason.OBSERVE_MODE, {"mode": "observe"}),
    (Reason.OBSERVE_MODE, {"engine": GENERIC, "trust_log": True}),
    (Reason.PAUSED, {"pause": Pause(math.inf)}),
    (Reason.UNCONFIRMED, {"faults": UNPROVEN, "probe": None}),
    (Reason.UNCONFIRMED, {"faults": UNPROVEN, "probe": Probe(Access.CANNOT_TELL, at=NOW)}),
    (Reason.UNCONFIRMED, {"faults": UNPROVEN, "probe": Probe(Access.OPEN, at=NOW)}),
    (Reason.NOT_RESTARTABLE, {"unrestartable": "--rm"}),
    (Reason.NOT_RESTARTABLE, {"restarts": tried(99, outcome=Outcome.REFUSED, phase=Phase.REQUESTED)}),
    (Reason.NOT_CURED, {"restarts": tried(9000, 8000, outcome=Outcome.FAILURE)}),
    (Reason.BUDGET, {"restarts": tried(3599, 2000, 1000)}),
    (Reason.BUDGET, {"max_restarts": 0}),
    (Reason.BACKOFF, {"restarts": tried(59)}),
    (Reason.BACKOFF, {"restarts": tried(500, 119)}),
    (Reason.JOURNAL_FAILED, {"journal_problem": "no space"}),
    (Reason.PREFLIGHT_FAILED, {"preflight": Preflight(False, "", NOW - 999)}),
    (Reason.QUEUED, {"turn_of": "other"}),
    (Reason.BUSY, {"activity": BUSY, "draining_for": 119}),
    (Reason.BUSY, {"activity": BUSY, "draining_for": 10**6, "state": State.AT_RISK}),
    (Reason.BUSY, {"activity": Activity(quiet=True, permanent=True), "state": State.AT_RISK}),
    (
        Reason.BUSY,
        {
            "activity": Activity(busy=None, quiet=True, holds_model=True, last_request_at=NOW - 599),
            "state": State.AT_RISK,
        },
    ),
]


@pytest.mark.parametrize(("reason", "changes"), HOLDS)
def test_it_holds(reason, changes):
    assert decision(**changes).held is reason
    assert Job.RESTART not in decision(**changes).jobs


def test_every_reason_is_tested():
    assert {reason for reason, _ in HOLDS} == set(Reason)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"state": State.AT_RISK},
        {"pause": Pause(NOW)},
        {"faults": UNPROVEN, "probe": Probe(Access.OPEN, at=NOW), "trust_log": True},
        {"restarts": tried(60)},
        {"restarts": tried(3600, 2000, 1000)},
        {"restarts": tried(30, 20, 10, outcome=Outcome.CANCELLED, phase=Phase.RESTARTING)},
        {"restarts": tried(9000, 8000, outcome=Outcome.FAILURE), "pause": Pause(resumed_at=NOW)},
        {"preflight": Preflight(None, "", NOW)},
        {"activity": BUSY, "draining_for": 120},
        {
            "activity": Activity(busy=None, quiet=True, holds_model=True, last_request_at=NOW - 600, measured_at=NOW),
            "state": State.AT_RISK,
        },
    ],
)
def test_it_restarts(changes):
    assert decision(**changes).jobs == (Job.RESTART,)


@pytest.mark.parametrize("faults", [(), (Fault(cause=Cause.NO_GPU, worth_a_restart=True, proof="any"),)])
def test_nothing_but_a_fault_whose_remedy_it_is_leads_to_a_restart(faults):
    assert (decision(faults=faults, trust_log=True).jobs, decision(faults=faults).held) == ((), None)


@pytest.mark.parametrize(
    ("changes", "step"),
    [
        ({"activity": Activity()}, Job.SAMPLE),
        ({"activity": Activity(quiet=True, measured_at=NOW - 0.5)}, Job.SAMPLE),
        ({"preflight": None}, Job.PREFLIGHT),
        ({"preflight": Preflight(True, "", NOW - 46)}, Job.PREFLIGHT),
        ({"probe": Probe(Access.DENIED, at=NOW - 2)}, Job.PROBE),
    ],
)
def test_old_evidence_is_renewed_first(changes, step):
    assert decision(**changes).jobs[-1] is step


@pytest.mark.parametrize(
    ("label", "flag", "held"), [("restart", "observe", False), ("observe", "restart", True), ("typo", "restart", True)]
)
def test_a_label_overrides_the_mode_and_a_wrong_one_only_observes(label, flag, held):
    seen = replace(LOST, container=replace(BOX, mode=label))
    assert (decide(seen, Situation(now=NOW, preflight=PASSED), Limits(mode=flag)).held is Reason.OBSERVE_MODE) == held


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"comes_back": False}, Reason.NOT_RESTARTABLE),
        ({"limits": Limits(mode="observe")}, Reason.OBSERVE_MODE),
        ({"pause": Pause(math.inf)}, Reason.PAUSED),
        ({"restarts": tried(1, outcome=None)}, Reason.QUEUED),
        ({"others": [Decision("", jobs=(Job.PROBE,))]}, Reason.QUEUED),
        ({"own_restarts": [NOW - 900] * 3}, Reason.BUDGET),
        ({"own_restarts": [NOW - 10]}, Reason.BACKOFF),
        ({"preflight": Preflight(False, "", NOW)}, Reason.PREFLIGHT_FAILED),
        ({"preflight": Preflight(None, "", NOW)}, Reason.PREFLIGHT_FAILED),
        ({"preflight": Preflight(None, "", NOW), "restarts": tried(30)}, None),
    ],
)
def test_the_sidecar_exits_only_when_it_will_come_back(changes, reason):
    given = {"comes_back": True, "others": [], "restarts": tried(), "own_restarts": (), "limits": Limits()} | changes
    journal = JournalFile(None, {Remedy.RESTART: {"box": given["restarts"]}}, given["own_restarts"])
    situation = Situation(now=NOW, preflight=given.get("preflight", PASSED), pause=given.get("pause", Pause()))
    own = decide_own(given["others"], journal, situation, given["limits"], comes_back=given["comes_back"])
    assert (own.held, Job.RESTART in own.jobs) == (reason, reason is None)
