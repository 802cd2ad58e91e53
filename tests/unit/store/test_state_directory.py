"""What is stored. tests/fixtures/state-N was written by release 0.N, and must open in every later one."""

import json
import math
import re
import shutil

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from staygpu.status import wording
from staygpu.status.document import incident_document
from staygpu_exporter.assess.incidents import Incidents
from staygpu_exporter.checkpoint import Checkpoint
from staygpu_exporter.model.container import RunId
from staygpu_exporter.model.engine import Reload
from staygpu_exporter.model.fault import Cause, Remedy
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import State
from staygpu_exporter.storage import DamagedError, NewerFormatError
from staygpu_watchdog.attempt import Attempt, Outcome, Phase, change_to
from staygpu_watchdog.store.history import History, history_in
from staygpu_watchdog.store.journal import Journal, journal_in
from staygpu_watchdog.store.journal_entry import JournalEntry
from staygpu_watchdog.store.pause import Pause, read_pause
from tests.harness import PROJECT
from tests.harness.scene import scene
from tests.loop.machine import HandedClock, Machine
from tests.loop.rig import Rig

STORED = PROJECT / "tests/fixtures/state-1"
NOW = 1_800_000_000
OPEN = Attempt(run=RunId("id", "1"), state=State.FALLBACK, began=NOW, phase_at=NOW)
CURED = OPEN.enter(Phase.VERIFYING, NOW).end(Outcome.SUCCESS, "", NOW + 3)


RESTART = Remedy.RESTART


def clock_at(wall, booted_at=0, boot_id="boot"):
    clock = HandedClock()
    clock.uptime, clock.booted_at, clock.boot_id = wall - booted_at, booted_at, boot_id
    return clock


def opened(directory, clock=None):
    journal = Journal(directory, clock or clock_at(NOW))
    journal.keep_up()
    return journal


@pytest.mark.parametrize("starts", [1, 2])
def test_format_1_opens_whole(tmp_path, starts):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    clock = clock_at(NOW + 100)
    for _ in range(starts):
        journal = opened(tmp_path, clock)
    contents = journal.contents.shifted(clock.skew())
    entry = contents.entry("ollama", RESTART)
    assert (journal.file.damage, journal.file.problem, contents.own_restarts) == (None, None, (NOW + 9,))
    assert (entry.restarts, entry.successes, entry.made) == (1, 1, [NOW, NOW + 90])
    assert (entry.open.phase, entry.open.models) == (Phase.RESTARTING, (Reload("tiny:latest", 4096, True),))
    assert read_pause(tmp_path, clock) == Pause(clock.now() + 7100, clock.now() - 105)
    counted = Checkpoint(tmp_path, "boot").counted.get("ollama")
    assert (counted.run, counted.repeats, counted.causes) == (("id", "2"), 2, {Cause.GPU_ACCESS_LOST})


def test_the_history_of_release_0_2_keeps_every_value():
    stored = json.loads((STORED.with_name("state-2") / "history.json").read_text())
    history = history_in(STORED.with_name("state-2")).read()
    for old, new in zip(stored["entries"], history.entries, strict=True):
        kept = json.loads(msgspec.json.encode(new))
        kept["incident"]["slow_since"] = new.incident.slow_since
        assert old.pop("incident").items() <= kept["incident"].items()
        assert old.items() <= kept.items()
        assert new.incident.slow == ((new.incident.slow_since, new.incident.ended or history.watched_until),)


def test_what_release_0_2_wrote_opens_whole_and_is_carried_on(tmp_path):
    shutil.copytree(STORED.with_name("state-2"), tmp_path, dirs_exist_ok=True)
    machine = Machine()
    machine.clock.sleep(420)
    machine.add("ollama")
    move = opened(tmp_path, machine.clock).contents.entry("ollama", Remedy.MOVE_BACK).open
    assert (move.phase, move.models) == (Phase.UNLOADING, (Reload("tiny", 1536, True),))
    rig = Rig(machine, tmp_path, notify=["phone"]).run(3)
    status = rig.status()
    assert (status["warnings"], status["paused"], rig.value("restarts_total")) == ([], True, 1)
    assert [(each["cause"], each["remedy"]) for each in status["incidents"]] == [
        ("gpu_access_lost", "restart"),
        ("vram_exhausted", "move_back"),
    ]
    assert (rig.value("requests_on_cpu_total"), rig.value("faults_total", cause="vram_exhausted")) == (2, 1)
    queued, of_the_open_incident = (message for _, message in machine.messages)
    assert "staygpu restarted it" in queued.body
    assert "ran out of memory" in of_the_open_incident.body


@pytest.mark.parametrize(
    "damage", [b"", b"\xff{", b"[]", b'{"format": 1}', b"[" * 10**5], ids=lambda data: repr(data[:12])
)
def test_a_damaged_journal_is_kept_aside_and_reported_and_none_is_overwritten(tmp_path, damage):
    for number in (1, 2):
        (tmp_path / "journal.json").write_bytes(damage)
        journal = opened(tmp_path)
        assert f"damaged-{number}" in journal.file.damage
        assert journal.promise("box", JournalEntry().plus(OPEN), RESTART)
    assert [path.read_bytes() for path in tmp_path.glob("*.damaged-*")] == [damage, damage]


def test_files_of_a_newer_release_are_left_as_they_are_and_hold_restarts(tmp_path):
    paths = [tmp_path / name for name in ("journal.json", "pause.json", "cursors.json")]
    for path in paths:
        path.write_text('{"format": 99}')
    journal = opened(tmp_path)
    Checkpoint(tmp_path, "boot").save({"box": Checkpoint(STORED, "boot").counted.get("ollama")}, ())
    assert "newer staygpu" in journal.file.problem
    assert not journal.promise("box", JournalEntry().plus(OPEN), RESTART)
    assert read_pause(tmp_path, HandedClock()).until == math.inf
    assert {path.read_text() for path in paths} == {'{"format": 99}'}


def places_in(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        yield from places_in(child) if isinstance(child, dict | list) else ()


@given(st.data(), st.sampled_from([None, True, "x", [], {}, -1, 1e300, math.nan, 10**400]))
def test_any_wrong_value_is_either_damage_or_harmless(tmp_path, data, wrong):
    stored, file = data.draw(st.sampled_from([(STORED, journal_in), (STORED.with_name("state-2"), history_in)]))
    document = json.loads(file(stored).path.read_text())
    holder, key = data.draw(st.sampled_from(list(places_in(document))))
    holder[key] = wrong
    file(tmp_path).path.write_text(json.dumps(document))
    try:
        contents = file(tmp_path).read()
    except (DamagedError, NewerFormatError):
        return
    if file is journal_in:
        assert all(entry.plus(CURED).shifted(1).attempts for entry in contents.entries(RESTART).values())
    else:
        assert all(wording.incident(incident_document(entry)) for entry in contents.entries)


def test_it_is_bounded_and_cancelled_attempts_cannot_push_the_budget_out(tmp_path):
    entry = JournalEntry().plus(CURED)
    for _ in range(500):
        entry = entry.plus(OPEN.end(Outcome.CANCELLED, "", NOW))
    assert (len(entry.attempts), entry.made) == (60, [NOW])
    journal = opened(tmp_path)
    journal.record("open", JournalEntry().plus(OPEN), RESTART)
    for number in range(210):
        journal.record(f"box-{number}", JournalEntry(), RESTART)
    assert (len(journal.contents.entries(RESTART)), opened(tmp_path).contents.entry("open", RESTART).open) == (
        200,
        OPEN,
    )


@pytest.mark.parametrize("jump", [-(10**6), 10**6])
@pytest.mark.parametrize("when", ["between two sidecars", "before a reboot"])
def test_setting_the_clock_neither_refills_nor_freezes_the_budget(tmp_path, jump, when):
    clock = HandedClock()
    journal = opened(tmp_path, clock)
    journal.record("box", JournalEntry().plus(replace(CURED, began=clock.now())), RESTART)
    clock.booted_at += jump
    clock.sleep(100)
    if when == "before a reboot":
        journal.keep_up()
        clock = clock_at(clock.wall(), clock.wall() - 30, "next")
    assert opened(tmp_path, clock).contents.entry("box", RESTART).made == [clock.now() - 100]


def test_after_a_reboot_with_a_clock_that_is_behind_no_attempt_lies_in_the_future(tmp_path):
    clock, behind = HandedClock(), clock_at(100, 0, "next")
    opened(tmp_path, clock).record("box", JournalEntry().plus(replace(CURED, began=clock.now())), RESTART)
    assert opened(tmp_path, behind).contents.entry("box", RESTART).made == [behind.now()]


def test_cursors_with_a_number_out_of_range_are_only_counted_again(tmp_path):
    text = (STORED / "cursors.json").read_text()
    (tmp_path / "cursors.json").write_text(re.sub(r'"stamp": \d+', '"stamp": 1e999', text))
    assert Checkpoint(tmp_path, "boot").counted.get("ollama") is None


def test_1000_incidents_leave_the_history_within_its_size_and_keep_those_that_are_open(tmp_path):
    history, incidents, name = History(tmp_path, HandedClock()), Incidents(), "\N{GRINNING FACE}" * 500
    (seen,) = scene("b" * 255)[0].assessments
    fault = replace(seen.faults[0], detail=name, models=tuple(f"{number}{name}" for number in range(64)))
    holders = tuple((f"{number}{'h' * 255}", 2**40) for number in range(64))
    for number in range(1000):
        run = RunId("i" * 64, f"{number:030}")
        latest = replace(seen, container=replace(seen.container, run=run), faults=(fault,), holders=holders)
        attempt = replace(CURED, run=run, detail=name)
        for change in (*incidents.note([seen, latest], NOW + number, 0), change_to(attempt, "box")):
            history.note(change)
    history.keep_up(watching=True)
    history.save()
    stored = History(tmp_path, HandedClock()).contents
    assert (stored == history.contents, len(stored.entries), stored.open[0].began) == (True, 200, NOW)
    assert (tmp_path / "history.json").stat().st_size < 1.5 * 2**20
