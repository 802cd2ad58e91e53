"""A made-up moment of the sidecar, in which every metric has a value."""

from staygpu_exporter.engines.catalog import engine_named
from staygpu_exporter.interpret.log_faults import fault_of
from staygpu_exporter.model.change import Incident
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.counts import Counts, Tokens
from staygpu_exporter.model.fault import Cause, Remedy
from staygpu_exporter.model.readings import Access, Gpu, HostReading, Listing, Probe
from staygpu_exporter.model.snapshot import Assessment, Model, Snapshot
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import Placement, State
from staygpu_exporter.text import GIB
from staygpu_watchdog.attempt import Attempt, Outcome, Phase
from staygpu_watchdog.guarding import Guarding
from staygpu_watchdog.policy.decision import Decision, Reason
from staygpu_watchdog.report import Report
from staygpu_watchdog.store.history import HistoryEntry, HistoryFile
from staygpu_watchdog.store.journal import JournalFile
from staygpu_watchdog.store.journal_entry import JournalEntry

NOW = 1_800_000_000


def scene(name="ollama", model="llama3.1:8b"):
    container, lost = (
        Container(name=name, run=RunId("id", "2"), running=True, engine=engine_named("ollama"), wants_gpu=True),
        replace(fault_of(Cause.GPU_ACCESS_LOST), models=(model,)),
    )
    seen = Assessment(
        container=container,
        state=State.FALLBACK,
        faults=(lost,),
        models=(Model(name=model, placement=Placement.CPU, gpu_layers_ratio=0, claimed_gpu_ratio=1, vram=0),),
        probe=Probe(Access.DENIED),
        sources={"logs": None, "api": f"{model} is no JSON", "probe": None},
    )
    snapshot = Snapshot(
        at=NOW,
        listing=Listing(at=NOW, watched=(container,)),
        host=HostReading(
            at=NOW,
            gpus=(
                Gpu(
                    uuid="GPU-1",
                    index=0,
                    name="Simulated GPU",
                    driver="570.133.07",
                    memory_used=GIB,
                    memory_free=23 * GIB,
                    memory_total=24 * GIB,
                    utilization=0.5,
                    temperature=41,
                    power=23.0,
                    slowdowns=0x4,
                ),
            ),
        ),
        holders={(name, "GPU-1"): GIB},
        xids={("GPU-1", 31): 1},
        assessments=(seen,),
        counts={
            name: Counts(
                requests=Counts().requests.plus([0.3, 7]),
                requests_on_cpu=1,
                prompt=Tokens(12, 0.5),
                generated=Tokens(300, 7),
            )
        },
    )
    incident = Incident(
        container=name,
        run=container.run,
        cause=lost.cause,
        state=State.FALLBACK,
        summary=lost.summary,
        began=NOW - 5,
        slow=((NOW - 5, NOW),),
        models=(model,),
        holders=((name, GIB),),
    )
    cured = Attempt(run=RunId("id", "1"), state=State.AT_RISK, began=NOW - 50, phase_at=NOW - 49, phase=Phase.VERIFYING)
    entry = JournalEntry().plus(cured.end(Outcome.SUCCESS, f"Reloaded {model}.", NOW - 46))
    return snapshot, Report(
        decisions={name: Decision("Only just now.", Reason.BACKOFF, until=NOW + 80)},
        journal=JournalFile(None, {Remedy.RESTART: {name: entry}}),
        history=HistoryFile((HistoryEntry(incident=incident),), ((NOW - 3600, NOW),)),
        notifications={"success": 1},
        guards={name: Guarding(problem="--guard is off")},
    )
