"""Kills a runner that is stuck or has leaked, and loads a stuck one's model again.

killing -> [reloading]

The kill runs inside the container, so it has the server's own user and AppArmor profile, and needs no privilege of the
sidecar's. The script first compares the process's start with the one that was proven, so a pid that has been used
again is never killed.
"""

from functools import partial

from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.model.container import Connect, Container
from staygpu_exporter.model.engine import Reload
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.fault import Cause, Fault, Remedy
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import ON_GPU
from staygpu_exporter.model.work import ProcessId
from staygpu_exporter.runtimes import Runtime
from staygpu_exporter.text import listed, plain
from staygpu_watchdog.attempt import Attempt, Outcome, Phase
from staygpu_watchdog.remedies.attempts import Attempts
from staygpu_watchdog.remedies.keep_alive import kept_in
from staygpu_watchdog.remedies.reloading import (
    RELOAD_WITHIN,
    Results,
    as_before_a_hang,
    as_they_are,
    describe_failures,
    reload,
)
from staygpu_watchdog.store.journal import Journal

_ENDS_WITHIN = 30
_QUEUE_SHOWS_WITHIN = 8  # Ollama first waits up to five seconds for the VRAM
_MOST_MODELS = 3  # its default for one card
_RETRY_PAUSE, _RETRY_FOR = 3, 45


def kill_script(process: ProcessId) -> str:
    """The start is the twentieth field after the program's name, which may hold spaces and brackets."""
    pid = process.inner_pid
    return (
        f"read -r stat </proc/{pid}/stat; set -- ${{stat##*) }}; "
        f'if [ "${{20}}" = {process.start_ticks} ]; then kill -9 {pid} && echo sent; else echo gone; fi'
    )


class Kills:
    def __init__(self, journal: Journal, runtime: Runtime, connect: Connect, jobs: Jobs) -> None:
        self.attempts = Attempts(Remedy.KILL_RUNNER, journal, jobs)
        self._journal, self._runtime, self._connect = journal, runtime, connect
        self._tried_at: dict[str, float] = {}

    def begin(self, seen: Assessment, fault: Fault, now: float) -> None:
        name, run = seen.container.name, seen.container.run
        for_the_card = (model for model in seen.models if model.name in fault.models and not model.cpu_requested)
        held_up = as_before_a_hang(model for model in seen.models if model.name in fault.models and model.is_listed)
        api = seen.container.engine.api
        held_up = [model for model in held_up if api and api.load_requests(Reload(model.name))]
        kept = (model for model in kept_in(self._journal, run) if model.name in fault.models)
        attempt = Attempt(
            remedy=Remedy.KILL_RUNNER,
            cause=fault.cause,
            process=fault.process,
            room=sum(model.need or model.vram or 0 for model in for_the_card),
            run=run,
            state=seen.state,
            began=now,
            phase_at=now,
            phase=Phase.KILLING,
            models=as_they_are(held_up, kept),
        )
        if self.attempts.begin(name, attempt, proof=fault.proof):
            self._send(attempt, seen.container)

    def advance(self, snapshot: Snapshot) -> None:
        for attempt, seen in self.attempts.in_their_runs(snapshot, _ENDS_WITHIN + 2 * RELOAD_WITHIN, "kill"):
            name, now = seen.container.name, snapshot.at
            if attempt.phase is Phase.KILLING:
                self.attempts.record(name, _while_killing(attempt, seen, now, was_sent=name in self._tried_at))
            elif now - attempt.phase_at >= _QUEUE_SHOWS_WITHIN and seen.complete and not seen.is_settling:
                self._reload(attempt, seen, now)

    def _reload(self, attempt: Attempt, seen: Assessment, now: float) -> None:
        """The requests that waited come first. This pushes no other model off the card, old or new."""
        name, names = seen.container.name, [model.name for model in attempt.models]
        running = [model for model in seen.models if not model.runner_has_ended]
        newcomers = [model.name for model in running if model.loaded_at > attempt.began]
        has_room = attempt.room <= (seen.free_vram or 0) and len(running) < (seen.container.most_models or _MOST_MODELS)
        is_too_full = seen.free_vram is not None and seen.free_vram < attempt.room
        at_stake = newcomers or [model.name for model in running if is_too_full and model.placement in ON_GPU]
        if at_stake and not (has_room or set(names) <= set(newcomers)):
            caveat = f"{listed(names)} is not loaded again, as the card has no room for it beside {listed(at_stake)}."
            self.attempts.record(name, replace(attempt, caveat=caveat).end(Outcome.SUCCESS, _killed(attempt), now))
        elif now - self._tried_at.get(name, 0) >= _RETRY_PAUSE:
            self._tried_at[name] = now
            self.attempts.hand_over(name, partial(reload, attempt.models, seen, self._connect), _reloaded)

    def _send(self, attempt: Attempt, container: Container) -> None:
        assert attempt.process
        self._tried_at[container.name] = 0
        work = partial(self._runtime.execute, container, kill_script(attempt.process), _ENDS_WITHIN)
        self.attempts.hand_over(container.name, work, _sent)


def _sent(attempt: Attempt, output: str | SourceError, now: float) -> Attempt:
    """Even after an error the signal may have gone out, so only the next reading of the processes decides."""
    is_sent = isinstance(output, str) and "sent" in output.split()
    why = "its pid is another process's now" if str(output).split()[-1:] == ["gone"] else plain(output, 200)
    return replace(attempt.enter(Phase.KILLING, now), detail="" if is_sent else why or "its shell said nothing")


def _while_killing(attempt: Attempt, seen: Assessment, now: float, *, was_sent: bool) -> Attempt:
    if seen.processes_at <= attempt.phase_at or not (process := attempt.process):
        return attempt
    if process not in seen.processes:
        attempt = replace(attempt, detail="")
        return (
            attempt.enter(Phase.RELOADING, now)
            if attempt.models
            else attempt.end(Outcome.SUCCESS, _killed(attempt), now)
        )
    if not was_sent:  # the sidecar that began this has ended, so the proof is made anew
        return attempt.end(Outcome.CANCELLED, "The kill was never carried out.", now)
    if attempt.detail:
        return attempt.end(Outcome.REFUSED, f"The runner could not be killed: {attempt.detail}.", now)
    if seen.processes_at - attempt.phase_at > _ENDS_WITHIN:
        return attempt.end(Outcome.FAILURE, f"The runner (pid {process.pid}) outlived SIGKILL.", now)
    return attempt


def _reloaded(attempt: Attempt, results: Results | SourceError, now: float) -> Attempt:
    """The server notices its runner's end only some moments later, so a load is tried a few times."""
    if not (failures := describe_failures(results)):
        told = f"{_killed(attempt)} {listed([model.name for model in attempt.models])} is loaded again."
        return attempt.end(Outcome.SUCCESS, told, now)
    if now - attempt.phase_at < _RETRY_FOR:
        return attempt
    return attempt.end(Outcome.FAILURE, f"{_killed(attempt)} {failures}", now)


def _killed(attempt: Attempt) -> str:
    pid = attempt.process.pid if attempt.process else 0
    if attempt.cause is Cause.RUNNER_LEAKED:
        return f"Killed the leaked runner (pid {pid}), and nothing else."
    return f"Killed the stuck runner (pid {pid}), with no restart. The request that it held got an error."
