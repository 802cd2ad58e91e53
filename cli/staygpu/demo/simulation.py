"""An Ollama container and its card, made up. They stand where Docker, systemd and NVML would.

Its log mixes the lines of several releases, so that the demo shows both context errors and the speed.
"""

import itertools
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from staygpu_exporter.clock import Clock
from staygpu_exporter.engines.catalog import engine_named
from staygpu_exporter.engines.ggml.arguments import model_key
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.facts import RunnerArguments
from staygpu_exporter.model.grant import Grant
from staygpu_exporter.model.readings import HOST, Gpu, HostReading, Listing, Reading, Runner, Usage
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.work import Process, ProcessId, Role, Vitals
from staygpu_exporter.text import DAY, GIB, MIB
from staygpu_watchdog.policy.decision import Preflight
from staygpu_watchdog.remedies.restart.restarter import Restarter

_NAME, _ID, _MODEL, _UUID = "ollama", "5" * 64, "llama3.1:8b", "GPU-simulated"
_BLOB = "/root/.ollama/models/blobs/sha256-" + "5a" * 32
_PID, _PORT = 4242, 40211
_A_WAITING_REQUEST = (
    f"0: 0100007F:{_PORT:04X} 00000000:0000 0A 0:0 0:0 0 0 0 1\n"
    f"1: 0100007F:{_PORT:04X} 0100007F:A000 01 0:0 0:0 0 0 0 2\n"
)
_MODEL_BYTES = 5900 * MIB
_CARD = Gpu(uuid=_UUID, index=0, name="Simulated GPU", driver="simulated")

_START = (
    'level=INFO source=routes.go:1287 msg="Listening on [::]:11434 (version 0.9.0)"',
    f'level=INFO source=types.go:130 msg="inference compute" id={_UUID} library=cuda variant=v12 compute=8.6 '
    'driver=12.8 name="Simulated GPU" total="24.0 GiB" available="22.6 GiB"',
)
_RUNNER = (
    'level=INFO source=server.go:431 msg="starting llama server" '
    f'cmd="/usr/bin/ollama runner --model {_BLOB} --ctx-size 4096 --n-gpu-layers 33 --parallel 1 --port 40211"'
)
_LOADED = 'level=INFO source=server.go:630 msg="llama runner started in 1.26 seconds"'
_ON_THE_GPU = (
    "ggml_cuda_init: found 1 CUDA devices:",
    "load_tensors: offloaded 33/33 layers to GPU",
    "load_tensors:        CUDA0 model buffer size =  4403.49 MiB",
    "load_tensors:   CPU_Mapped model buffer size =   281.81 MiB",
)
_NO_CONTEXT = (
    "cuda driver library failed to get device context 800"
    'time=2025-06-01T12:00:00.000Z level=WARN source=gpu.go:434 msg="error looking up nvidia GPU memory"'
)
_NO_DEVICE = "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected"
_ON_THE_CPU = "load_tensors:   CPU_Mapped model buffer size =  4685.30 MiB"
_PLAN = (
    "level=INFO source=server.go:168 msg=offload library=cuda layers.requested=-1 layers.model=33 "
    'layers.offload={layers} memory.available="[{free} GiB]" memory.required.full="5.8 GiB" '
    'memory.weights.total="4.3 GiB"'
)


class Simulation(Restarter):
    def __init__(self) -> None:
        self.host = _Card(self)
        self.systemd_answers, self.card_is_taken, self._claims_the_gpu = True, False, True
        self._changed = threading.Condition()
        self._runs = itertools.count(1)
        self._busy_until = self.loaded_at = 0.0
        self.is_frozen = False
        self.start_again()

    def start_again(self) -> None:
        with self._changed:
            self.run, self._started_at = RunId(_ID, str(next(self._runs))), time.time()
            self._lines: list[str] = []
            self._has_access, self.loaded, self.on_gpu, self.guarded = True, False, False, False
            self._print(*_START)

    def reload_systemd(self) -> None:
        self._has_access = self.guarded

    def load(self) -> None:
        self.loaded, self.on_gpu = True, self._has_access and not self.card_is_taken
        self._claims_the_gpu, self.loaded_at = not self.card_is_taken, Clock().now() - 0.1
        if not self._has_access:
            self._print(*[_NO_CONTEXT] * 20, _RUNNER, _NO_DEVICE, _ON_THE_CPU, _LOADED)
        elif self.card_is_taken:
            self._print(_PLAN.format(layers=0, free="0.3"), _RUNNER, _ON_THE_CPU, _LOADED)
        else:
            self._print(_PLAN.format(layers=33, free="22.6"), _RUNNER, *_ON_THE_GPU, _LOADED)

    def answer(self) -> None:
        """Blocks for as long as the answer takes."""
        seconds = 0.6 if self.on_gpu else 6
        self._busy_until = time.time() + seconds
        time.sleep(seconds)
        self._print(
            f"       eval time = {seconds * 1000:.2f} ms / 54 tokens",
            f'[GIN] {datetime.now(UTC):%Y/%m/%d - %H:%M:%S} | 200 | {seconds}s | 172.18.0.1 | POST "/api/chat"',
        )

    def cut_a_prompt(self) -> None:
        self._print('level=WARN source=runner.go:128 msg="truncating input prompt" limit=4096 prompt=9100 keep=4')

    def guard(self, container: Container, gpus: Sequence[Gpu], *, apply: bool) -> bool:
        if not self.systemd_answers:
            raise SourceError("systemd does not answer")
        if apply:
            self.guarded = self._has_access = True
        return self.guarded

    def _print(self, *lines: str) -> None:
        with self._changed:
            stamp = _stamp(time.time())
            self._lines += [f"{stamp} {f'time={stamp} ' * line.startswith('level=')}{line}\n" for line in lines]
            self._changed.notify_all()

    def call(self, path: str, body: Mapping[str, Any] | None = None, timeout: float = 0) -> Any:
        if body and body.get("keep_alive") == 0:
            self.loaded = self.on_gpu = False
        elif path.startswith("/api/generate"):
            time.sleep(1)
            self.load()
        self._print(f'[GIN] {datetime.now(UTC):%Y/%m/%d - %H:%M:%S} | 200 | 1ms | 172.18.0.2 | GET "{path}"')
        model = {
            "name": _MODEL,
            "size": _MODEL_BYTES,
            "size_vram": _MODEL_BYTES * self._claims_the_gpu,
            "expires_at": _stamp(self._started_at + DAY),
        }
        return {"version": "0.9.0", "models": [model] * self.loaded, "modelfile": f"FROM {_BLOB}"}

    def containers(self) -> Listing:
        container = Container(
            name=_NAME,
            run=self.run,
            running=True,
            engine=engine_named("ollama"),
            wants_gpu=True,
            id=_ID,
            started_at=self._started_at,
            grant=Grant(by_hook=True),
        )
        return Listing(watched=(container,), names={_ID: _NAME, "other": "jellyfin", "big": "comfyui"})

    def changes(self) -> Iterator[Reading]:
        return iter(())

    def log(self, container: Container, since: int, *, follow: bool) -> Iterator[bytes]:
        yield b""
        sent = 0
        while True:
            with self._changed:
                while follow and self.run == container.run and len(self._lines) == sent:
                    self._changed.wait()
                if self.run != container.run:
                    return
                lines, sent = self._lines[sent:], len(self._lines)
            yield "".join(lines).encode()
            if not follow:
                return

    def execute(self, container: Container, script: str, timeout: float = 0) -> str:
        if "kill -9" in script:
            self.loaded = self.on_gpu = self.is_frozen = False
            return "sent"
        opening = "opened /dev/nvidiactl" if self._has_access else "/dev/nvidiactl: Operation not permitted"
        return f"{opening}\nprobed"

    def usage(self, container: Container) -> Usage:
        return Usage({1: min(time.time(), self._busy_until)})

    def restart(self, container: Container, *, is_frozen: bool = False) -> None:
        time.sleep(1)
        self.systemd_answers = True
        self.start_again()

    def try_starting(self, container: Container, *, had_nodes: bool) -> Preflight:
        return Preflight(True, "a simulated trial container opened the GPU")


class _Card:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def read(self, containers: Sequence[Container]) -> HostReading:
        holders = {("other", _UUID): 900 * MIB, (HOST, _UUID): 500 * MIB}
        holders |= {(_ID, _UUID): _MODEL_BYTES} if self._simulation.on_gpu else {}
        holders |= {("big", _UUID): int(22.3 * GIB)} if self._simulation.card_is_taken else {}
        runner = Runner(
            _PID, self._simulation.loaded_at, RunnerArguments(model_key(_BLOB)), holders.get((_ID, _UUID), 0)
        )
        used, total = sum(holders.values()), 24 * GIB
        card = replace(_CARD, memory_used=used, memory_free=total - used, memory_total=total)
        process_id = ProcessId(_PID, 43, int(runner.started_at))
        process = Process(id=process_id, role=Role.RUNNER, is_stopped=self._simulation.is_frozen, port=_PORT)
        count = int(self._simulation.loaded)
        vitals = Vitals((process,) * count, connections=self._simulation.is_frozen)
        return HostReading(gpus=(card,), holders=holders, runners={_ID: (runner,) * count}, vitals={_ID: vitals})

    def read_anew(self) -> HostReading:
        return self.read(())

    def usage(self, container: Container) -> Usage | None:
        return None

    def sockets(self, pid: int) -> str:
        return _A_WAITING_REQUEST * self._simulation.is_frozen

    def wants_the_cpu(self, pid: int) -> bool:
        return False

    def close(self) -> None:
        pass


def _stamp(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S.%f}000Z"
