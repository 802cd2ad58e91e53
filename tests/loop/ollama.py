"""A made-up Ollama container: its models, its runners, its log and its API."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any

import msgspec

from staygpu_exporter.model.errors import NotFoundError, SourceError
from staygpu_exporter.runtimes.docker.answers import Details
from staygpu_exporter.text import GIB, MIB

RECORD = "time=2026-01-05T10:00:00.000Z level=INFO source=server.go:1 msg="
CARD = f'{RECORD}"inference compute" id=GPU-1 library=cuda name="Card" total="24.0 GiB"'
NO_CARD = f'{RECORD}"inference compute" id=cpu library=cpu'
NO_CONTEXT = "cuda driver library failed to get device context 800"
NO_DEVICE = "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected"
HOOK = {"DeviceRequests": [{"Driver": "", "Count": -1, "Capabilities": [["gpu"]]}]}
FIRST_CARD_ONLY = {"DeviceRequests": [{"Driver": "", "DeviceIDs": ["0"], "Capabilities": [["gpu"]]}]}
ROCM = {
    "image": "ollama/ollama:rocm",
    "host_config": {"Devices": [{"PathOnHost": "/dev/kfd"}]},
    "discovery": (CARD.replace("cuda", "rocm"),),
    "device": "ROCm0",
}
SIZE = 4 * GIB  # of every model
EMBEDDER = "embedder"  # the one model that does not generate


def blob_of(name):
    return f"/blobs/sha256-{hashlib.sha256(name.encode()).hexdigest()}"


def access_line(path, method="POST"):
    return f'[GIN] 2026/02/10 - 08:30:00 | 200 | 1s | ::1 | {method:8} "{path}"'


def hidden(default=None):
    return field(default=default, compare=False)


@dataclass(kw_only=True)
class Loaded:
    """A model and its runner. The hidden fields are the truth that no source gives directly."""

    vram: int
    claimed: int
    context: int
    pinned: bool
    pid: int = hidden(0)
    started: float = hidden(0.0)  # this and the next are uptimes
    expires: float = hidden(math.inf)
    expiry_text: str = hidden(
        ""
    )  # Ollama works it out once for each request, so it does not follow a clock that is set
    on_cpu_by_request: bool = hidden(False)
    fell_in_a_loss: bool = hidden(False)
    last_lines: tuple | None = hidden()  # of its load, until that has ended

    @property
    def is_slow(self):
        return self.vram < SIZE and not (self.on_cpu_by_request or self.last_lines)


@dataclass(kw_only=True)
class Server:
    """By default it is Ollama 0.9.0 with `--gpus all`."""

    machine: Any
    clock: Any
    name: str
    image: str = "ollama/ollama:0.9.0"
    version: str = "0.9.0"
    posted: list = field(default_factory=list)
    host_config: dict = field(default_factory=lambda: HOOK)
    labels: dict = field(default_factory=dict)
    discovery: tuple = (CARD,)
    device: str = "CUDA0"
    claims_its_plan: bool = True  # as Ollama does on llama.cpp, where it says "100% GPU" after a loss
    has_shell: bool = True
    log_driver: bool = True
    starts_lost: bool = False
    guarded: bool = False
    room: int | None = None  # what its loads find free, whatever NVML says
    keep_alive: float = 86400
    paused: bool = False
    busy: bool = False
    log_is_broken: bool = False  # it cannot be opened
    log_is_stalled: bool = False  # it opens, and gives nothing
    api_is_silent: bool = False
    probe_is_slow: bool = False
    starts: int = 0
    probes: int = 0
    timeouts: int = 0
    printed: int = 0

    def __post_init__(self):
        self.id = hashlib.sha256(self.name.encode()).hexdigest()
        self.start()

    def start(self):
        self.starts += 1
        self.clock.sleep(0.001)
        self.started, self.finished = self.clock.stamp(), None
        self.lines, self.models, self.lost, self.guarded = [], {}, self.starts_lost, False
        self.log_is_stalled = False
        self.print(f'{RECORD}"Listening on [::]:11434 (version {self.version})"', *self.discovery)

    def stop(self):
        self.finished, self.models = self.clock.stamp(), {}

    def print(self, *lines):
        self.clock.sleep(0.001)
        stamp, self.printed = self.clock.stamp(), self.printed + 1
        self.lines += [f"{stamp} {line}\n" for line in lines]

    def let_overtake(self, line, count, lead):
        """Puts a line of standard output `lead` seconds ahead of the last lines of standard error."""
        late, self.lines = self.lines[-count:], self.lines[:-count]
        self.print(line)
        self.clock.sleep(lead)
        self.print(*(each.rstrip().partition(" ")[2] for each in late))

    def free(self):
        if self.room is not None:
            return self.room
        return self.machine.free() if self.device == "CUDA0" else 24 * GIB

    def load(self, name="tiny", **options):
        self.begin_load(name, **options)
        self.end_load(name)

    def begin_load(self, name, *, context=2048, pinned=False, num_gpu=-1, device=None):
        """The runner starts and the API lists the model, which holds no VRAM yet."""
        for other in [other for other, model in self.models.items() if model.last_lines]:
            self.end_load(other)  # Ollama loads one model at a time
        self.models.pop(name, None)
        device, room = device or self.device, self.free()
        planned = min(max(int((room - 0.5 * GIB) / (0.8 * GIB)), 0), 5) if num_gpu and device != "CPU" else 0
        layers = 0 if self.lost else planned
        plan = (
            f"{RECORD}offload library={device[:4].lower()} layers.requested={num_gpu} layers.model=5 "
            f'layers.offload={planned} memory.available="[{room // MIB} MiB]" memory.required.full="4.5 GiB" '
            'memory.weights.total="4.0 GiB"'
        )
        self.print(
            *[plan] * (device != "CPU" and not (self.lost and num_gpu)),
            f'{RECORD}"starting llama server" cmd="ollama runner --model {blob_of(name)} --ctx-size {context}"',
            *[NO_DEVICE] * self.lost,
        )
        vram = SIZE * layers // 5
        lies = (self.lost or device == "CPU") and self.claims_its_plan and num_gpu
        self.models[name] = Loaded(
            vram=vram,
            claimed=SIZE if lies else vram,
            context=context,
            pinned=pinned,
            pid=next(self.machine.pids),
            started=self.clock.uptime,
            on_cpu_by_request=not num_gpu,
            fell_in_a_loss=self.lost and bool(num_gpu),
            last_lines=(
                f"load_tensors: offloaded {layers}/5 layers to GPU",
                f"load_tensors: {device if layers else 'CPU'} model buffer size = 4096.00 MiB",
                f'{RECORD}"llama runner started in 1.00 seconds"',
            ),
        )

    def end_load(self, name):
        model = self.models[name]
        self.print(*model.last_lines)
        model.last_lines = None
        self._use(model)

    def answer(self, name="tiny", times=1):
        self.print(*[access_line("/api/embed" if name == EMBEDDER else "/api/chat")] * times)
        self._use(self.models[name])

    def _use(self, model):
        model.expires, model.expiry_text = self.clock.uptime + self.keep_alive, self.clock.stamp(self.keep_alive)

    def call(self, path, body=None, timeout=0):
        if self.api_is_silent:
            self.timeouts += 1
            raise SourceError("timed out")
        answer = self._route(path.partition("?")[0], body)
        self.print(access_line(path, "POST" if body else "GET"))
        return answer

    def _route(self, path, body):
        self.posted += [body] * (path == "/api/generate")
        match path:
            case "/api/version":
                return {"version": self.version}
            case "/api/show":
                return {
                    "modelfile": f"FROM {blob_of(body['model'])}",
                    "model_info": {"general.architecture": "llama", "llama.context_length": 8192},
                    "capabilities": ["embedding" if body["model"] == EMBEDDER else "completion"],
                }
            case "/api/ps":
                return {"models": [self._listed(name, model) for name, model in self.models.items()]}
            case "/api/generate" if body.get("keep_alive") == 0:
                self.machine.note_remedy("unload", self, body["model"])
                model = self.models.get(body["model"])
                if model and (self.busy or model.last_lines):  # Ollama waits for the running requests
                    model.pinned, model.expires, model.expiry_text = False, 0, self.clock.stamp()
                else:
                    self.models.pop(body["model"], None)
                return {}
            case "/api/generate" if model := self.models.get(body["model"]):
                model.pinned |= body.get("keep_alive") == -1
                return {}
            case "/api/generate":
                context = body.get("options", {}).get("num_ctx", 2048)
                return self.load(body["model"], context=context, pinned=body.get("keep_alive") == -1)
        raise NotFoundError(path)

    def _listed(self, name, model):
        forever = 292 * 365 * 86400
        if model.last_lines:  # until its first request has ended, the expiry moves with the clock
            expiry = self.clock.stamp(forever if model.pinned else self.keep_alive)
        else:
            expiry = "2318-01-01T00:00:00Z" if model.pinned else model.expiry_text
        return {
            "name": name,
            "context_length": model.context,
            "size": SIZE,
            "size_vram": model.claimed,
            "expires_at": expiry,
        }

    def inspect(self):
        state = {"Running": not self.finished, "Paused": self.paused, "StartedAt": self.started}
        details = {
            "Id": self.id,
            "Name": f"/{self.name}",
            "State": state | {"FinishedAt": self.finished or "0001-01-01T00:00:00Z"},
            "Config": {"Image": self.image, "Labels": self.labels},
            "HostConfig": self.host_config,
        }
        return msgspec.convert(details, Details)
