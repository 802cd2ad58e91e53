"""Rules for Ollama's loads, failures and requests."""

import re

from staygpu_exporter.engines import cuda
from staygpu_exporter.engines.ggml.arguments import model_key, read_arguments
from staygpu_exporter.engines.ollama.options import options_in_request, with_options
from staygpu_exporter.logs.patterns import QUOTED, SIZE
from staygpu_exporter.model import facts
from staygpu_exporter.model.facts import RunnerArguments
from staygpu_exporter.model.rules import Fields, Line, Record, Rule
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import integer_in, plain, size_in, sizes_in

_NO_CONTEXT = r"failed to get (?:primary )?device context (\d{1,4})"
_FEATURE = re.compile(r"\w+\.\d\.")  # as in CUDA.0.ARCHS
_DENIED = "cuda driver library failed to get device context 800"
_LOOKUP_FAILED = r'time=\S{1,40}+ level=WARN source=\S{1,40}+ msg="error looking up nvidia GPU memory"'
_NEXT_LINE = r"\n(?:\d[^ \n]*+ |)"  # with or without the runtime's time; an empty choice is quicker than `?`
# The first alternative is a fast path, for a line too short to have a second record glued to it.
_ACCESS = rf'(?:.{{0,120}}+(?<=")(?=\n)|[^\n"]{{0,200}}(?:{QUOTED})?)'


def _first_lookup_failed(fields: Fields) -> facts.Fact:
    code = re.match(f"(?:cuda driver library|nvcuda) {_NO_CONTEXT}", fields["error"])
    return facts.ContextError(int(code[1])) if code else facts.RefreshFailed()


def _runner_started(fields: Fields) -> facts.Fact:
    arguments = read_arguments(fields["cmd"])
    if not arguments.model:  # discovery starts runners too
        return facts.Fact()
    return facts.LoadBegan(with_options(arguments, fields["cmd"]))


def _offload_planned(fields: Fields) -> facts.Fact:
    library = (fields["library"] or fields["msg"].removeprefix("offload to ")).lower()
    return facts.Planned(
        cuda=library == "cuda",
        requested_layers=integer_in(fields["layers.requested"]),
        cache=size_in(fields["memory.required.kv"]),
        overhead=size_in(fields["memory.gpu_overhead"]),
        graph=max(sizes_in(f"{fields['memory.graph.full']} {fields['memory.graph.partial']}"), default=None),
        weights=size_in(fields["memory.weights.total"]),
        gpu_layers=0 if library == "cpu" else integer_in(fields["layers.offload"] or fields["layers.real"]),
        layers=integer_in(fields["layers.model"]),
        required=size_in(fields["memory.required.full"]),
        free=tuple(sizes_in(fields["memory.available"])[:64]),
    )


def _layout_planned(fields: Fields) -> facts.Fact | None:
    layout = re.search(r"GPULayers:(\d{0,4})\[(ID:GPU-[0-9a-f]{8}-)?", fields["request"])
    sizes = re.search(r"Parallel:([1-9]\d{0,3}) .*KvSize:(\d{1,9})", fields["request"][:400])
    context = int(sizes[2]) // int(sizes[1]) if sizes else None
    if not layout:
        return None
    # Only the request that commits the layout is sure to have every option.
    options = options_in_request(fields["request"], context) if "Operation:commit" in fields["request"] else None
    planned = facts.Planned(cuda=bool(layout[2]), gpu_layers=int(layout[1] or 0), context=context, options=options)
    return replace(planned, slots=int(sizes[1])) if sizes else planned


def _working_buffer(fields: Fields) -> facts.Fact | None:
    kind, size = "KV" if fields["msg"] == "kv cache" else "compute", size_in(fields["size"])
    device = plain(fields["device"] or fields["buffer_type"], 30)
    return facts.WorkingBuffer(device, kind, size, from_loader=False) if size else None


def _backends_listed(fields: Fields) -> facts.Fact | None:
    if fields["info"].startswith("CPU : LLAMAFILE = 1 | cgo"):  # an older wording
        return facts.BackendLoaded(is_gpu=False, none_found=True)
    features = list(filter(_FEATURE.match, fields))
    is_gpu = any(not key.startswith("CPU") for key in features)
    return facts.BackendLoaded(is_gpu, none_found=features == ["CPU.0.LLAMAFILE"]) if features else None


def _named(fields: Fields) -> facts.Fact | None:
    name = re.sub(r"^[^/]+/(library/)?", "", fields["runner.name"] or fields["model"])
    key = model_key(fields["runner.model"]) if fields["runner.name"] else None
    return facts.ModelNamed(plain(name, 200), key) if name else None


def _offloaded(fields: Fields) -> facts.Fact:
    return facts.Offloaded(*map(int, re.findall(r"[0-9]{1,4}", fields["msg"])[:2]))


def _too_large(fields: Fields) -> facts.Fact:
    available = size_in(fields["available"]) or integer_in(fields["available"])
    return facts.HostMemoryShort(size_in(fields["requested"]), available)


def _load_failed(fields: Fields) -> facts.Fact:
    error = fields["error"]
    return facts.LoadAbandoned() if "context canceled" in error else facts.LoadFailed(error, is_cut_short=not error)


def _died(fields: Fields) -> facts.Fact | None:
    """An unload kills the runner, and a client that leaves cancels its request. Neither is a crash."""
    was_killed = re.search("signal: (killed|terminated)|context canceled", fields["error"] + fields["string"])
    return None if was_killed or fields["string"] == "exit status 1" else facts.RunnerDied()  # so Windows words a kill


_REFRESH: tuple[Rule, ...] = (
    # This line has no newline of its own, so the next record follows the code directly.
    # Ollama retries some twenty times at each unload, and such a run of lines is one fact.
    Line(
        rf"{_DENIED}((?>{_LOOKUP_FAILED}{_NEXT_LINE}{_DENIED}(?!\d)){{1,2000}}+)",
        lambda retries: facts.ContextError(cuda.NOT_PERMITTED, repeats=retries.count("\n")),
        f'{_DENIED}time=2025 level=WARN source=gpu.go:434 msg="error looking up nvidia GPU memory"\n{_DENIED}',
    ),
    *(
        Line(
            f"{library} {_NO_CONTEXT}",
            lambda code: facts.ContextError(int(code)),
            f"{library} failed to get device context 800time=2025-03-06T02:51:22.187Z",
        )
        for library in ("cuda driver library", "nvcuda")
    ),
    Record(
        "error looking up nvidia GPU memory",
        _first_lookup_failed,
        'msg="error looking up nvidia GPU memory" error="cuda driver library failed to get device context 801"',
    ),
    Record(
        "unable to refresh free memory|llama-server VRAM tracking: no per-device",
        lambda _: facts.RefreshFailed(),
        'msg="unable to refresh free memory, using old values"',
    ),
)

_LOADING: tuple[Rule, ...] = (
    Record(
        "starting (?:runner|llama.server)$",
        _runner_started,
        'msg="starting runner" cmd="/usr/bin/ollama runner --model /blobs/sha256-5e5e5e5e5e5e --port 40333"',
    ),
    Record(
        "starting mlx runner subprocess",
        lambda f: facts.LoadBegan(RunnerArguments(model_key(f["model"]))),
        'msg="starting mlx runner subprocess" model=gemma4:mlx port=40333',
    ),
    Record(
        "system memory$",
        lambda f: facts.HostMemory(sum(sizes_in(f"{f['free']} {f['free_swap']}"))) if f["free"] else None,
        'msg="system memory" total="7.9 GiB" free="4.3 GiB" free_swap="10.7 GiB"',
    ),
    Record(
        "gpu memory$",
        lambda f: facts.Planned(
            cuda=f["library"].lower() == "cuda", free=tuple(sizes_in(f["free"])[:1]), overhead=size_in(f["overhead"])
        ),
        'msg="gpu memory" id=0 library=CUDA available="7.6 GiB" free="8.0 GiB"',
    ),
    Record(
        r"offload(?: to \w+)?$",
        _offload_planned,
        'msg="offload to cuda" layers.requested=-1 layers.model=33 layers.offload=32 memory.available="[6.5 GiB]"',
    ),
    Record(
        "loading model$",
        lambda f: facts.Planned(requested_layers=integer_in(f["requested"]), layers=integer_in(f["model layers"])),
        'msg="loading model" "model layers"=5 requested=0',
    ),
    Record("load$", _layout_planned, 'msg=load request="{Operation:commit GPULayers:[] MainGPU:0}"'),
    Record(
        "$",
        lambda f: facts.ModelTitle(plain(f["name"] or f["architecture"], 60)) if f["architecture"] else None,
        'msg="" architecture=llama file_type=Q4_0 name=tiny',
    ),
    Record("starting go runner", lambda _: facts.SummaryIsEstimate(), 'msg="starting go runner"'),
    Record(r"offloaded \d{1,4}/\d{1,4} layers to GPU", _offloaded, 'msg="offloaded 0/29 layers to GPU"'),
    Record(
        "model weights$",
        lambda f: facts.Weights(f["device"] or f["buffer"] or "CPU", size_in(f["size"]) or 0, from_loader=False),
        'msg="model weights" device=CUDA0 size="2.0 GiB"',
    ),
    Record("kv cache$|compute graph$", _working_buffer, 'msg="kv cache" device=CPU size="8.0 MiB"'),
    Record("system$", _backends_listed, "msg=system CPU.0.AVX2=1 CUDA.0.ARCHS=500,600 compiler=cgo(gcc)"),
    Record(
        "template selection|finished setting up",
        _named,
        'msg="template selection" model=registry.ollama.ai/library/tiny:latest',
    ),
    Record(
        "model layout did not fit",
        lambda _: facts.DidNotFit(),
        'msg="model layout did not fit, applying backoff" backoff=0.10',
    ),
    Record(
        "(?:llama runner|llama-server) started in|mlx runner is ready",
        lambda _: facts.LoadFinished(),
        'msg="llama runner started in 0.25 seconds"',
    ),
)

_FAILURES: tuple[Rule, ...] = (
    Record(
        "model request too large for system",
        _too_large,
        'msg="model request too large for system" requested="38.0 GiB" available=15032385536',
    ),
    Record(
        "client connection closed before (?:llama-)?server finished loading",
        lambda _: facts.LoadAbandoned(),
        'msg="client connection closed before server finished loading, aborting load"',
    ),
    Record(
        "error loading llama server|NewLlamaServer failed|failed to create server$|Load failed",
        _load_failed,
        'msg="Load failed" error="llama-server process has terminated: exit status 1"',
    ),
    # What a client prints.
    Line(
        r"llama(?: runner|-server) process has terminated: ([^\n]{1,200})",
        facts.LoadFailed,
        "Error: llama runner process has terminated: exit status 0xc0000409",
    ),
    Line(
        rf"model requires more system memory \(({SIZE})\) than is available \(({SIZE})\)",
        lambda required, available: facts.LoadFailed(f"requires more system memory: {required}, {available}"),
        "Error: model requires more system memory (5.5 GiB) than is available (3.0 GiB)",
    ),
    Line(
        r'error": ?(?:\{"message": ?)?"((?:llama[ -]\w{6} process has terminated|model requires more sys)[^\n]{1,200})',
        facts.LoadFailed,
        '{"error":"llama-server process has terminated: exit status 127"}',
    ),
    Line(
        "llama-server binary not found",
        lambda: facts.LoadFailed("llama-server binary not found"),
        "error starting llama-server: llama-server binary not found (checked: /usr/lib/ollama/llama-server)",
    ),
    Record(
        "runtime OOM detected",
        lambda _: facts.CudaError(cuda.code_of("out of memory")),
        'msg="runtime OOM detected; expiring loaded models to clear memory before next request"',
    ),
    Record(
        "(?:llama runner|llama-server) (?:terminated|process no longer running)|post predict",
        _died,
        'msg="llama runner terminated" error="exit status 2"',
    ),
    Record(
        "llama-server completion error",
        lambda f: facts.RunnerDied() if re.search("EOF|connection re", f["error"]) else None,
        'msg="llama-server completion error" error="unexpected EOF"',
    ),
)

_TRAFFIC: tuple[Rule, ...] = (
    Line(
        rf"\[GIN\] ({_ACCESS}(?>{_NEXT_LINE}\[GIN\] {_ACCESS}){{0,2000}}+)",
        facts.AccessLines,
        '[GIN] 2026/02/10 - 08:30:00 | 200 |  1.204881322s |      172.18.0.3 | POST     "/api/chat"',
    ),
    Record(
        "truncating input prompt",
        lambda f: facts.PromptCut(integer_in(f["limit"]) or 0, integer_in(f["prompt"]) or 0),
        'msg="truncating input prompt" limit=2048 prompt=9000 keep=5 new=2048',
    ),
    Record(
        "aborting (?:completion|chat|embedding) request due to client closing",
        lambda _: facts.WaitAbandoned(),
        'msg="aborting completion request due to client closing the connection"',
    ),
    Record(
        r"downloading [0-9a-f]{12} in",
        lambda _: facts.PullBegan(),
        'msg="downloading c5ad996bda6e in 16 100 MB part(s)"',
    ),
)


RULES = (*_REFRESH, *_LOADING, *_FAILURES, *_TRAFFIC)
