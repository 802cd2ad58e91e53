"""Rules for the lines of ggml and llama.cpp's loader, which every engine runs inside."""

from staygpu_exporter.engines import cuda
from staygpu_exporter.engines.ggml import vendors
from staygpu_exporter.logs.patterns import SIZE
from staygpu_exporter.model import facts
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.rules import Line, Rule
from staygpu_exporter.text import plain, size_in

# Text from a model file runs to the end of its line or, where a paste lost the breaks, to the next record.
# If it finds neither it still consumes some text, or each repeat of its start would scan the same stretch again.
_NEXT = r"llama_model_loader: |print_info: |llm_load_print_meta: |time=\d{4}-"
_MODEL_TEXT = (
    r"(?:.{0,90}+(?=\n)"  # a fast path, for a line too short to have a record glued to it
    rf"|(?>[^lpt\n]{{1,60}}+|(?!{_NEXT}).){{0,200}}+(?=\n|\Z)|.{{0,600}}?(?={_NEXT}|load_tensors: )|.{{0,600}}+)"
)
_DEVICE = r"(\w{1,20}(?:\(\)|\[[\w.:-]{1,80}\])?)"  # CUDA0, Meta() or RPC0[host:port]

RULES: tuple[Rule, ...] = (
    Line(
        r"ggml_(?:cuda_init|init_cublas): found [1-9]\d* CUDA devices",
        facts.CudaReady,
        "ggml_cuda_init: found 1 CUDA devices:",
    ),
    Line(
        rf"ggml_cuda_init: failed to initialize CUDA:{cuda.TEXT}",
        lambda text: facts.CudaInitFailed(cuda.code_of(text)),
        "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected",
    ),
    Line(
        rf"CUDA error:{cuda.TEXT}",
        lambda text: facts.CudaError(cuda.code_of(text)),
        "CUDA error: an illegal memory access was encountered",
    ),
    Line(
        r"CUDA error (\d{1,4}) at [^\n]{0,240}",
        lambda code: facts.CudaError(int(code)),
        "CUDA error 222 at ggml-cuda.cu:5965: the provided PTX",
    ),
    Line(
        r"failed to allocate buffer for kv cache",
        facts.CacheDidNotFit,
        "llama_kv_cache_init: failed to allocate buffer for kv cache",
    ),
    Line(
        r"Device (\d{1,2}): ([^,\n]{1,80}), compute capability",
        lambda index, name: facts.RunnerCard(f"CUDA{index}", plain(name)),
        "  Device 0: NVIDIA L4, compute capability 8.9, VMM: yes",
    ),
    Line(
        rf"using device (\w{{1,20}}) \(([^\n]{{1,80}}?)\)(?: \([\w:. ]*\))? - ({SIZE}) free",
        lambda device, name, free: facts.RunnerCard(device, plain(name), size_in(free)),
        "llama_model_load_from_file_impl: using device CUDA0 (NVIDIA L4) (0000:01:00.0) - 8192 MiB free",
    ),
    Line(
        r"load_tensors: offloaded (\d{1,4})/(\d{1,4}) layers to GPU",
        lambda done, layers: facts.Offloaded(int(done), int(layers)),
        "llm_load_tensors: offloaded 32/33 layers to GPU",
    ),
    Line(
        rf"load_tensors: +{_DEVICE}(?: model)? buffer size = +({SIZE})",
        lambda device, size: facts.Weights(device, size_in(size) or 0),
        "load_tensors:        CUDA0 model buffer size =   852.89 MiB",
    ),
    Line(
        rf": +{_DEVICE} +(KV|RS|compute) buffer size = +({SIZE})",
        lambda device, kind, size: facts.WorkingBuffer(device, kind, size_in(size) or 0),
        "llama_kv_cache:      CUDA0 KV buffer size =    32.00 MiB",
    ),
    Line(
        r": n_ctx(?:_per_seq|_seq)? += (\d{1,8})",
        lambda context: facts.ContextSet(int(context)),
        "llama_context: n_ctx_per_seq = 4096",
    ),
    Line(
        r"layers \( *(\d{1,4}) overflowing\)",
        lambda layers: facts.Overflowing(int(layers)),
        "common_params_fit_impl:   - CUDA0 (NVIDIA L4): 49 layers (17 overflowing),  14610 MiB used",
    ),
    Line(r"loading draft model", facts.DraftBegan, "srv    load_model: loading draft model '/models/small.gguf'"),
    Line(r"creating MTP draft context", facts.DraftBegan, "common_speculative_init: creating MTP draft context"),
    Line(
        r"load_backend: loaded (\w{1,20}) backend",
        lambda name: facts.BackendLoaded(name not in ("CPU", "RPC", "BLAS")),
        "load_backend: loaded CPU backend from /usr/lib/ollama/libggml-cpu-alderlake.so",
    ),
    Line(
        rf"allocating ({SIZE}) on device (\d{{1,2}}): cudaMalloc failed: out of memory",
        lambda size, index: facts.AllocationFailed(f"CUDA{index}", size_in(size)),
        "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 10.26 MiB on device 0: "
        "cudaMalloc failed: out of memory",
    ),
    Line(
        r"error loading model: unable to allocate ((?:CUDA|ROCm|Vulkan)\d{1,2}) buffer",
        facts.AllocationFailed,
        "llama_model_load: error loading model: unable to allocate CUDA0 buffer",
    ),
    Line(
        r"failed to allocate ((?:CUDA|ROCm|Vulkan|SYCL|MTL)\d{1,2}|Metal) buffer of size (\d{1,15})",
        lambda device, size: facts.AllocationFailed(device, int(size)),
        "ggml_gallocr_reserve_n: failed to allocate Metal buffer of size 1073741824",
    ),
    Line(
        r"llama[\w.@-]{0,40}: A process of this unit has been killed by the OOM killer",
        lambda: facts.GpuError(Cause.HOST_MEMORY_EXHAUSTED),
        "systemd[1]: ollama.service: A process of this unit has been killed by the OOM killer.",
    ),
    Line(
        r"Killed process \d{1,9} \(o?llama",
        lambda: facts.GpuError(Cause.HOST_MEMORY_EXHAUSTED),
        "kernel: Out of memory: Killed process 812 (ollama) total-vm",
    ),
    Line(
        r"SIG(?:SEGV: segmentation violation|ABRT: abort|ILL: illegal instruction|BUS: bus error)",
        facts.RunnerDied,
        "SIGSEGV: segmentation violation",
    ),
    Line(r"GGML_ASSERT[(:][^\n]{1,120}", facts.RunnerDied, "ggml.c:1729: GGML_ASSERT(ctx->mem_buffer != NULL) failed"),
    Line(r"Exception 0xc0000[0-9a-f]{3} ", facts.RunnerDied, "Exception 0xc0000005 0x0 0x0 0x7ffb"),
    *vendors.RULES,
    Line(
        rf"error loading model: {_MODEL_TEXT}", facts.Complaint, "error loading model: unknown model architecture: 'x'"
    ),
    Line(
        rf"failed to open GGUF file {_MODEL_TEXT}", facts.Complaint, "failed to open GGUF file 'a' (Permission denied)"
    ),
    Line(
        r"invalid value for main_gpu: \d+ \(available devices: \d+\)",
        facts.Complaint,
        "invalid value for main_gpu: 3 (available devices: 2)",
    ),
    Line(
        r"ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate buffer of size (\d{1,15})",
        lambda size: facts.HostMemoryShort(int(size)),
        "ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate buffer of size 42949672960",
    ),
    Line(
        rf"cannot meet free memory target(?:[^\n]{{0,40}}need to (?:reduce device memory by|use) ({SIZE}))?",
        lambda missing: facts.DidNotFit(size_in(missing or "")),
        "common_params_fit_impl: cannot meet free memory target of 1024 MiB, need to reduce device memory by 9 MiB",
    ),
    Line(
        r"context size reduced from",
        facts.ContextReduced,
        "context size reduced from 262144 to 4096 -> need 9 MiB less",
    ),
    Line(
        rf"projected to use ({SIZE}) of device memory vs\. ({SIZE}) of free",
        lambda need, free: facts.Projected(size_in(need) or 0, size_in(free) or 0),
        "common_params_fit_impl: projected to use 900 MiB of device memory vs. 800 MiB of free device memory",
    ),
    Line(
        rf": size = +({SIZE}) \( *(\d{{1,9}}) cells, +\d+ layers, +\d+(?:/ *(\d{{1,4}}))? seqs\)",
        lambda size, cells, slots: facts.CacheSized(size_in(size) or 0, int(cells), int(slots or 1)),
        "llama_kv_cache: size =  256.00 MiB ( 16384 cells,   4 layers,  4/4 seqs), K (f16):  128.00 MiB",
    ),
    Line(
        rf"- kv +\d+: +general\.name +str += ({_MODEL_TEXT})",
        lambda title: facts.ModelTitle(plain(title, 60)),
        "llama_model_loader: - kv   1:                  general.name str              = tiny",
    ),
)

# Whoever made the model file chose the rest of these lines. They are most of a load, so a run of them is one match.
_LOADER = r"llama_model_loader: (?!- kv +\d+: +general\.name )"
_MORE_METADATA = rf"(?>\n(?:{_LOADER}|print_info: |load: ){_MODEL_TEXT})*+"
MODEL_METADATA = (
    rf"llama_model_loader: loaded meta data [\w -]{{1,60}} from \S++ \(version GGUF V\d \(latest\)\){_MORE_METADATA}",
    rf"- kv +\d+: {_MODEL_TEXT}{_MORE_METADATA}",
    rf"print_info: {_MODEL_TEXT}{_MORE_METADATA}",
    rf"general\.\w+ += {_MODEL_TEXT}",
    rf"token += \d+ '{_MODEL_TEXT}",
)
