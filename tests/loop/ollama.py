"""A made-up Ollama container: its models, its runners, its log and its API."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any

import msgspec

from staygpu_exporter.model.errors import NotFoundError, SourceError, UnansweredError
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
NEED = 4.5 * GIB
CORES = 8
FOREVER = 292 * 365 * 86400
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
    options: dict = field(default_factory=dict, compare=False)  # that its request named, beside the context
    keep_alive: float | None = hidden()  # unless that is the server's
    command: str = hidden("")
    hang: str | None = hidden()  # "stopped", "silent", "spinning", or "answering" where only its work hangs
    is_unkillable: bool = hidden(False)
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
    variables: tuple = ()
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
    is_forwarding: bool = False  # a request to a remote model, which moves no counter
    has_a_client: bool = False  # whose connection is open
    reads_slowly: bool = False  # that client
    is_withdrawn: bool = False  # an admin has taken a card off systemd's list
    lacks_a_card: bool = False  # while its control nodes still open
    evicted: list = field(default_factory=list)  # by staygpu's loads
    command: tuple = ()
    log_is_broken: bool = False  # it cannot be opened
    log_is_stalled: bool = False  # it opens, and gives nothing
    api_is_silent: bool = False
    probe_is_slow: bool = False
    is_frozen: bool = False  # the server's own process
    holds_requests: bool = False  # its scheduler does, while its runners are well
    exec_is_refused: bool = False
    restart_policy: str = "unless-stopped"
    start_error: str = ""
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
        self.log_is_stalled = self.is_withdrawn = self.is_forwarding = self.is_frozen = self.holds_requests = False
        self.pid, self.start_error, self.orphans = next(self.machine.pids), "", []
        self.print(f'{RECORD}"Listening on [::]:11434 (version {self.version})"', *self.discovery)

    def stop(self):
        self.finished, self.models = self.clock.stamp(), {}

    def end(self, code, *events):
        """As Docker tells of it: `events` come before the end."""
        self.stop()
        self.orphans = []
        for action in (*events, "die"):
            self.machine.tell(self, action, exitCode=str(code), signal="15")

    def lose_the_server(self):
        """Its wrapper starts another, and its runners live on."""
        self.orphans, self.models, self.pid = [*self.orphans, *self.models.values()], {}, next(self.machine.pids)
        self.print(f'{RECORD}"Listening on [::]:11434 (version {self.version})"', *self.discovery)

    @property
    def hangs(self):
        return self.is_frozen or any(model.hang for model in self.models.values())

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

    def begin_load(self, name, *, context=2048, pinned=False, keep_alive=None, device=None, **options):
        """The runner starts and the API lists the model, which holds no VRAM yet."""
        for other in [other for other, model in self.models.items() if model.last_lines]:
            self.end_load(other)  # Ollama loads one model at a time
        self.models.pop(name, None)
        device, room, num_gpu = device or self.device, self.free(), options.get("num_gpu", -1)
        command = f"ollama runner --model {blob_of(name)} --ctx-size {context}"
        command += f" --batch-size {options.get('num_batch', 512)} --threads {options.get('num_thread', CORES)}"
        command = f"/usr/bin/{command} --port {30000 + (pid := next(self.machine.pids))}"
        command += " --no-mmap" * (options.get("use_mmap") is False)
        planned = min(max(int((room - 0.5 * GIB) / (0.8 * GIB)), 0), 5) if num_gpu and device != "CPU" else 0
        layers = 0 if self.lost else planned
        plan = (
            f"{RECORD}offload library={device[:4].lower()} layers.requested={num_gpu} layers.model=5 "
            f'layers.offload={planned} memory.available="[{room // MIB} MiB]" memory.required.full="4.5 GiB" '
            'memory.weights.total="4.0 GiB"'
        )
        self.print(
            *[plan] * (device != "CPU" and not (self.lost and num_gpu)),
            f'{RECORD}"starting llama server" cmd="{command}"',
            *[NO_DEVICE] * self.lost,
        )
        vram = SIZE * layers // 5
        lies = (self.lost or device == "CPU") and self.claims_its_plan and num_gpu
        self.models[name] = Loaded(
            vram=vram,
            claimed=SIZE if lies else vram,
            context=context,
            pinned=pinned,
            keep_alive=keep_alive,
            options=options,
            command=command,
            pid=pid,
            started=self.clock.uptime,
            on_cpu_by_request=not num_gpu,
            fell_in_a_loss=self.lost and bool(num_gpu),
            last_lines=(
                f"load_tensors: offloaded {layers}/5 layers to GPU",
                f"load_tensors: {device if layers else 'CPU'} model buffer size = 4096.00 MiB",
                f'{RECORD}"llama runner started in 1.00 seconds"',
            ),
        )

    def forge_a_load(self, name):
        self.print(
            NO_CONTEXT,
            f'{RECORD}"starting llama server" cmd="ollama runner --model {blob_of(name)}"',
            NO_DEVICE,
            "load_tensors: CPU model buffer size = 4096.00 MiB",
            f'{RECORD}"llama runner started in 1.00 seconds"',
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
        keep_alive = FOREVER if model.pinned else model.keep_alive or self.keep_alive
        model.expires, model.expiry_text = self.clock.uptime + keep_alive, self.clock.stamp(keep_alive)

    def fits(self, name, context, options):
        """Whether a request finds the model's runner as it needs it. One that names no layers takes any."""
        model = self.models.get(name)
        had = model and {key: value for key, value in model.options.items() if key != "num_gpu" or key in options}
        return model is not None and (model.context, had) == (context, options)

    def ask(self, name="tiny", context=2048, **options):
        """A client's request that names no keep-alive."""
        if not self.fits(name, context, options):
            self.load(name, context=context, **options)
        self.answer(name)

    def make_room(self):
        """Gives the names of the models that it evicts."""
        evicted = []
        while self.free() < NEED and (name := next((key for key, each in self.models.items() if each.vram), None)):
            evicted.append(name)
            del self.models[name]
        return evicted

    def _load_for_staygpu(self, body):
        name, options, keep_alive = body["model"], dict(body.get("options", {})), body.get("keep_alive")
        if not self.fits(name, context := options.pop("num_ctx", 2048), options):
            self.models.pop(name, None)
            before = dict(self.models)
            for evicted in () if options.get("num_gpu") == 0 else self.make_room():
                self.evicted.append(evicted)
                self.machine.note_remedy("eviction", self, before[evicted])
            self.load(name, context=context, **options)
        if keep_alive:
            self.models[name].pinned, self.models[name].keep_alive = keep_alive < 0, max(keep_alive, 0) or None
        self._use(self.models[name])

    def connections(self):
        """As /proc has them. It listens on port 11434."""
        rows = [("00000000:2CAA", "00000000:0000", "0A")]
        is_waited_for = self.hangs or self.holds_requests or self.busy
        rows += [("020011AC:2CAA", "030011AC:A000", "01")] * (self.has_a_client or self.is_forwarding or is_waited_for)
        for model in self.models.values():
            port, other_end = f"0100007F:{30000 + model.pid:04X}", f"0100007F:{50000 + model.pid:04X}"
            rows += [(port, "00000000:0000", "0A")]
            rows += [(port, other_end, "01"), (other_end, port, "01")] * bool(model.hang or self.busy)
        rows += [("020011AC:B000", "0A0200C0:01BB", "01")] * self.is_forwarding
        rest = f"{int(self.reads_slowly)}:0 0:0 0 0 0"
        return "".join(f"3 -> socket:[{n}]\n {n}: {' '.join(row)} {rest} {n}\n" for n, row in enumerate(rows))

    def call(self, path, body=None, timeout=0):
        if self.is_frozen:
            raise UnansweredError("timed out")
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
                if model and (self.busy or model.last_lines or model.hang):  # Ollama waits for the running requests
                    model.pinned, model.keep_alive = False, None
                    model.expires, model.expiry_text = 0, self.clock.stamp()
                else:
                    self.models.pop(body["model"], None)
                return {}
            case "/api/generate":
                return self._load_for_staygpu(body)
        raise NotFoundError(path)

    def _listed(self, name, model):
        if model.last_lines:  # until its first request has ended, the expiry moves with the clock
            expiry = self.clock.stamp(FOREVER if model.pinned else model.keep_alive or self.keep_alive)
        else:
            expiry = model.expiry_text
        return {
            "name": name,
            "context_length": model.context,
            "size": SIZE,
            "size_vram": model.claimed,
            "expires_at": expiry,
        }

    def inspect(self):
        state = {
            "Running": not self.finished,
            "Paused": self.paused,
            "StartedAt": self.started,
            "Error": self.start_error,
        }
        variables = [f"OLLAMA_KEEP_ALIVE={self.keep_alive}", *self.variables]
        details = {
            "Id": self.id,
            "Name": f"/{self.name}",
            "State": state | {"FinishedAt": self.finished or "0001-01-01T00:00:00Z"},
            "Path": "".join(self.command[:1]),
            "Args": self.command[1:],
            "Config": {"Image": self.image, "Labels": self.labels, "Env": variables},
            "HostConfig": {"RestartPolicy": {"Name": self.restart_policy}} | self.host_config,
        }
        return msgspec.convert(details, Details)
