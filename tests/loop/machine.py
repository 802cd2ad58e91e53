"""A made-up machine: its clock, its Docker, its cards and its systemd."""

import itertools
from collections import Counter
from datetime import UTC, datetime

from staygpu.notify.sender import Failure
from staygpu_exporter.clock import BOOTED_AT, Boot, Clock
from staygpu_exporter.collect.connections import LIST_CONNECTIONS
from staygpu_exporter.collect.run_sources import ASK_A_PORT
from staygpu_exporter.engines.ollama.options import read_runner
from staygpu_exporter.gpus.nvidia.join import join
from staygpu_exporter.gpus.nvidia.nvml import NvmlReading
from staygpu_exporter.model.errors import ForbiddenError, NotFoundError, SourceError
from staygpu_exporter.model.grant import Platform
from staygpu_exporter.model.readings import Gpu, HostReading, Listing, Reading, Runner, Usage
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.work import Process, ProcessId, Role, Vitals
from staygpu_exporter.runtimes.docker.answers import Actor, Event
from staygpu_exporter.runtimes.docker.container import SidecarNetwork, read_container
from staygpu_exporter.runtimes.docker.endings import Endings
from staygpu_exporter.runtimes.docker.removals import Removals
from staygpu_exporter.text import GIB, NANOSECONDS
from staygpu_watchdog.policy.decision import Preflight
from staygpu_watchdog.remedies.kill_runner import kill_script
from staygpu_watchdog.remedies.restart.restarter import Restarter
from tests.loop.ollama import Server

PROBE_TIMEOUT = 25


def stamp_of(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "000Z")


class HandedClock(Clock):
    def __init__(self):
        self.uptime, self.booted_at, self.boot_id = 1000.0, 1.8e9, "boot"

    def now(self):
        return BOOTED_AT + self.uptime

    def wall(self):
        return self.booted_at + self.uptime

    def sleep(self, seconds):
        self.uptime += seconds

    def boot(self):
        return Boot(self.boot_id, self.booted_at)

    def stamp(self, later=0):
        return stamp_of(self.wall() + later)


class Machine(Restarter):
    """Stands for the runtime, the driver and the restarter. The servers run on its first card."""

    def __init__(self):
        self.clock, self.servers, self.events = HandedClock(), [], []
        self.trial = Preflight(True, "a trial container opened the GPU")
        self.trials = self.discoveries = 0
        self.discovery = Preflight(True, "a trial of the same server found the card")
        self.held = 0  # by "neighbour", a container that is not watched
        self.second_card = None  # or what "stranger", another such container, holds of it
        self.pid_host = self.nvml_lists_processes = True
        self.guard = None  # or self.systemd
        self.messages, self.down = [], set()  # what each URL got, and the URLs that fail
        self.endings, self.host_trouble, self.xids, self.utilization = Endings(), {}, [], None
        self.cpu_seconds, self._read_at = Counter(), self.clock.uptime
        self.pids, self._streamed, self._removals = itertools.count(100), {}, Removals(self.endings)

    def add(self, name="box", **options):
        self.servers.append(Server(machine=self, clock=self.clock, name=name, **options))
        return self.servers[-1]

    def named(self, container):
        """As in Docker, a container no longer answers to its old name."""
        for server in self.servers:
            if server.name == container.name:
                return server
        raise NotFoundError(f"No such container: {container.name}")

    def _in_its_run(self, container):
        if (server := self.named(container)).started != container.run.started:
            raise NotFoundError("that run has ended")
        return server

    def blocks(self, key, waited):
        """Whether a job of the sidecar's is still waiting: a stream for news, or a slow probe for its timeout."""
        if key[0] == "probe":
            slow = any(each.probe_is_slow for each in self.servers if each.id == key[1].container)
            return slow and waited < PROBE_TIMEOUT
        if key[0] not in ("events", "log"):
            return False
        news = [(each.name, each.started, each.finished, each.paused) for each in self.servers]
        if key[0] == "log":
            if not (server := next((each for each in self.servers if each.id == key[1].container.id), None)):
                return False
            fails = server.log_is_broken or not server.log_driver or "log" in vars(self)
            news = (news, self.clock.uptime if fails else server.log_is_stalled or (server.printed,))
        before, self._streamed[key] = self._streamed.get(key), news
        return news == before and not (key[0] == "events" and self.events)

    def containers(self):
        platform, all_details = Platform(cgroup_driver="systemd"), [each.inspect() for each in self.servers]
        watched = tuple(read_container(details, details, platform, SidecarNetwork()) for details in all_details)
        removable = {details.id for details in all_details if details.host_config.auto_remove}
        return Listing(
            watched=tuple(map(self.endings.added_to, watched)),
            dead_and_removed=self._removals.dead((each for each in watched if each.id in removable), self.clock.now()),
            names={server.id: server.name for server in self.servers},
        )

    def tell(self, server, action, **attributes):
        self.endings.note(
            Event(
                action=action,
                time_nano=int(self.clock.wall() * NANOSECONDS),
                actor=Actor(id=server.id, attributes=attributes),
            )
        )
        self.events.append(Reading())

    def changes(self):
        events, self.events = self.events, []
        return iter([Reading(), *events])

    def log(self, container, since, *, follow):
        """The connection ends once it has given what there is, and the sidecar opens another."""
        server, first = self._in_its_run(container), stamp_of(since // 1000 * 1000 / NANOSECONDS)
        if server.log_is_broken or not server.log_driver:
            raise SourceError("configured logging driver does not support reading")
        lines = () if server.log_is_stalled else itertools.dropwhile(lambda line: line < first, server.lines)
        return iter([b"", "".join(lines).encode()])

    def execute(self, container, script, timeout=0):
        server = self._in_its_run(container)
        if server.exec_is_refused:
            raise ForbiddenError("the socket proxy does not allow POST /exec/ID/start")
        if ASK_A_PORT[-20:] in script:
            runner = next((each for each in server.models.values() if f" {30000 + each.pid} " in script), None)
            is_silent = runner.hang in ("silent", "spinning") if runner else server.is_frozen
            return f"read {142 * is_silent}" if server.has_shell else ""
        if "kill -9" in script:
            return self._kill(server, script) if server.has_shell else 'exec: "sh": executable file not found'
        if script == LIST_CONNECTIONS:
            return server.connections() if server.has_shell else ""
        server.probes += 1
        if server.probe_is_slow:
            server.timeouts += 1
            raise SourceError("timed out")
        if not server.has_shell:
            return 'OCI runtime exec failed: exec: "sh": executable file not found in $PATH'
        if server.lacks_a_card and "/dev/nvidia[0-9]" in script:
            return "opened /dev/nvidiactl\nsh: /dev/nvidia0: Operation not permitted\nprobed"
        return "sh: /dev/nvidiactl: Operation not permitted\nprobed" if server.lost else "opened /dev/nvidiactl\nprobed"

    def _kill(self, server, script):
        for runner in (*server.models.values(), *server.orphans):
            if script == kill_script(_process_id(runner)):
                self.note_remedy("kill", server, runner)
                if not runner.is_unkillable:
                    server.models = {name: each for name, each in server.models.items() if each is not runner}
                    server.orphans = [each for each in server.orphans if each is not runner]
                return "sent"
        return "gone"

    def sockets(self, pid):
        servers = (each for each in self.servers if pid in (each.pid, *(model.pid for model in each.models.values())))
        return "".join(server.connections() for server in servers)

    def wants_the_cpu(self, pid):
        models = (model for server in self.servers for model in server.models.values())
        return any(model.pid == pid and model.hang == "spinning" for model in models)

    def _vitals(self, server, seconds):
        processes = [Process(id=ProcessId(server.pid, 1, 0), role=Role.SERVER, is_stopped=server.is_frozen, port=11434)]
        for role, runners in ((Role.RUNNER, server.models.values()), (Role.ORPHAN, server.orphans)):
            for each in runners:
                is_working = role is Role.RUNNER and (server.busy or bool(each.last_lines)) and not each.hang
                self.cpu_seconds[each.pid] += seconds * (is_working or each.hang == "spinning")
                arguments = read_runner(each.command)
                process = Process(id=_process_id(each), role=role, model=arguments.model, port=arguments.port)
                processes.append(
                    replace(process, cpu_seconds=self.cpu_seconds[each.pid], is_stopped=each.hang == "stopped")
                )
        return Vitals(() if server.finished else tuple(processes), connections=server.connections().count(" 01 "))

    def connect(self, container):
        return lambda *arguments: self.named(container).call(*arguments)

    def usage(self, container):
        server = self.named(container)
        return Usage({1: self.clock.uptime * (server.busy or any(each.last_lines for each in server.models.values()))})

    def read(self, containers):
        """The real join, of a made-up NVML and process table."""
        owners, runners, on_the_card = {1: "neighbour", 2: "stranger"}, {}, {1: self.held}
        for server in self.servers:
            runners[server.id] = []
            for model in server.models.values():
                owners[model.pid] = server.id
                arguments = read_runner(model.command)
                runners[server.id].append(Runner(model.pid, BOOTED_AT + model.started, arguments))
                on_the_card[model.pid] = model.vram * (server.device == "CUDA0" and not model.last_lines)
            for orphan in server.orphans:
                owners[orphan.pid], on_the_card[orphan.pid] = server.id, orphan.vram * (server.device == "CUDA0")
        seconds, self._read_at = self.clock.uptime - self._read_at, self.clock.uptime
        families = {server.id: (runners[server.id], self._vitals(server, seconds)) for server in self.servers}
        cards = [on_the_card, *[{2: self.second_card}] * (self.second_card is not None)]
        gpus = tuple(
            replace(_gpu(index, sum(held.values())), utilization=self.utilization) for index, held in enumerate(cards)
        )
        listed = [{pid: size for pid, size in held.items() if size and self.pid_host} for held in cards]
        processes = {gpu.uuid: listed[gpu.index] if self.nvml_lists_processes else None for gpu in gpus}
        host, self.xids = replace(HostReading(gpus=gpus, xids=tuple(self.xids)), **self.host_trouble), []
        return join(NvmlReading(host, processes), *(owners, families) if self.pid_host else ({}, {}))

    def read_anew(self):
        return self.read(())

    def free(self):
        servers = (server for server in self.servers if server.device == "CUDA0")
        on_the_card = (model for server in servers for model in (*server.models.values(), *server.orphans))
        return 24 * GIB - self.held - sum(model.vram for model in on_the_card)

    def try_discovery(self, container):
        self.discoveries += 1
        return self.discovery

    def systemd(self, container, _gpus, *, apply):
        server = self._in_its_run(container)
        if apply:
            self.note_remedy("guard", server)
            server.guarded, server.lost = True, server.starts_lost
        return server.guarded

    def send(self, destination, message):
        if destination.url in self.down:
            return Failure("it cannot be reached")
        return self.messages.append((destination.url, message))

    def start(self, container):
        if (server := self.named(container)).finished and server.started == container.run.started:
            self.note_remedy("start", server)
            if not self.trial.passed:
                raise SourceError(server.start_error)
            server.start()

    def restart(self, container, *, is_frozen=False):
        self.note_remedy("restart", self.named(container))
        self.named(container).start()

    def note_remedy(self, kind, server, model=None):
        """Called just before a remedy takes effect, for the simulation to judge it."""

    def try_starting(self, container, *, had_nodes):
        self.trials += 1
        return self.trial


def _process_id(runner):
    return ProcessId(runner.pid, runner.pid, int(runner.started * 100))


def _gpu(index, used):
    memory = {"memory_used": used, "memory_free": 24 * GIB - used, "memory_total": 24 * GIB}
    return Gpu(uuid=f"GPU-{index + 1}", index=index, name="Card", driver="570", **memory)
