"""Which of a container's processes is its server, which are that one's runners, and which have outlived theirs."""

import re
from collections.abc import Sequence

from staygpu_exporter.host.processes import (
    ProcessTable,
    Stat,
    command_line,
    inner_pid_of,
    read_interfaces,
    read_proc,
    stat_of,
)
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.engine import Engine
from staygpu_exporter.model.facts import RunnerArguments
from staygpu_exporter.model.readings import HOST, Runner
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.work import Process, ProcessId, Role, Vitals

_MOST_PROCESSES = 64
_ESTABLISHED = re.compile(r"^Tcp:(?: -?\d+){8} (\d+)", re.MULTILINE)


def read_family(pids: Sequence[int], container: Container) -> tuple[list[Runner], Vitals]:
    """A runner that someone started by hand is placed like any other, but has no role, and so is never judged."""
    engine, members = container.engine, list[tuple[int, str, Stat, RunnerArguments | None]]()
    for pid in pids:
        arguments = engine.runner(command := command_line(pid))
        if (arguments or _is_a_server(command, engine)) and len(members) < _MOST_PROCESSES and (stat := stat_of(pid)):
            members.append((pid, command, stat, arguments))
    # Of several, it is the one that names the API's port, or else the oldest that names none.
    ports = {pid: arguments.port if arguments else None for pid, _, _, arguments in members}
    servers = ((pid, stat) for pid, command, stat, _ in members if _is_a_server(command, engine))
    ranked = (
        (ports[pid] is None, stat.start_ticks, pid) for pid, stat in servers if ports[pid] in (None, container.api_port)
    )
    server = min(ranked, default=[None])[-1]

    runners, processes = [], []
    for pid, command, stat, arguments in members:
        is_a_runner = stat.parent == server and not engine.has_workers  # a server cannot do without a worker
        role = Role.SERVER if pid == server else Role.RUNNER if is_a_runner else None
        role = role or (Role.ORPHAN if _is_an_orphan(command, stat.parent, engine) else None)
        if arguments and role is not Role.ORPHAN:
            runners.append(Runner(pid, stat.started_at, arguments))
        if role:
            process = Process(
                id=ProcessId(pid, inner_pid_of(pid), stat.start_ticks),
                role=role,
                cpu_seconds=stat.cpu_seconds,
                disk_faults=stat.disk_faults,
                is_stopped=stat.state == "T",
                model=arguments.model if arguments else None,
                port=container.api_port if role is Role.SERVER else ports[pid],
            )
            processes.append(process)
    vitals = Vitals(tuple(processes), *(_traffic(processes[0].id.pid) if processes else ()))
    return _with_workers(server, pids, vitals) if engine.has_workers and server else (runners, vitals)


def _with_workers(server: int, pids: Sequence[int], vitals: Vitals) -> tuple[list[Runner], Vitals]:
    """The server stands for them all as one runner."""
    stats = {pid: stat for pid in pids if (stat := stat_of(pid))}
    own, workers = stats.pop(server, None), tuple(stats)
    runners = [Runner(server, own.started_at, RunnerArguments(), workers=workers)] if own else []
    return runners, replace(vitals, workers_cpu_seconds=sum(stat.cpu_seconds for stat in stats.values()))


def _is_a_server(command: str, engine: Engine) -> bool:
    """The program itself, and not a shell that runs it."""
    return bool(engine.program and re.match(rf"(?:\S*/)?(?:{engine.program})(?: |$)", command))


def _is_an_orphan(command: str, parent: int, engine: Engine) -> bool:
    """The kernel hands an orphan to the first process of its PID namespace."""
    if not (engine.own_runner and re.match(engine.own_runner, command)):
        return False
    program = command_line(parent).partition(" ")[0]
    return bool(program) and engine.name not in program.rpartition("/")[2] and inner_pid_of(parent) == 1


def _traffic(pid: int) -> tuple[int, int]:
    """The kernel counts the connections as they come and go. To list them, it has to walk those of the whole host."""
    established = _ESTABLISHED.search(read_proc(pid, "net/snmp"))
    return read_interfaces(read_proc(pid, "net/dev"))[0], int(established[1]) if established else 1


def servers_outside_containers(engines: Sequence[Engine]) -> dict[str, int]:
    """The pid of one, by its engine's name."""
    commands = {pid: command_line(pid) for pid, owner in ProcessTable().scan().items() if owner == HOST}
    return {each.name: pid for pid, command in commands.items() for each in engines if _is_a_server(command, each)}
