/* Stand-in libggml-cuda.so: the server's own CPU backend under the name CUDA0, charged to the ledger.
 *
 * ggml's plug-in objects are tables of pointers, so each is a copy of the CPU one with a few slots
 * replaced. -DABI=1 matches Ollama 0.9.0, -DABI=2 matches 0.24.0 and -DABI=3 matches llama.cpp b9222.
 * The lines printed here imitate the real backend; every other line in the log is the server's own.
 */
#include "card.h"
#include <dlfcn.h>

enum { NAME, DESCRIPTION, MEMORY, TYPE, PROPS, INIT, BUFFER_TYPE, HOST_BUFFER_TYPE, FROM_HOST, SUPPORTS_OP, SUPPORTS_TYPE, DEVICE_REG = ABI == 2 ? 16 : 15 };
enum { ALLOC = 1, IS_HOST = 5, TYPE_DEVICE = ABI == 2 ? 7 : 6, BUFFER_OWNER = ABI == 3 ? 11 : 9, BACKEND_DEVICE = ABI == 1 ? 14 : ABI == 2 ? 18 : 17 };
enum { REG_COUNT = 2, REG_DEVICE, REG_PROC };
#define CALL(type, table, slot, ...) ((type (*)())(table)[slot])(__VA_ARGS__)

static void **cpu_reg, **cpu, **cpu_type, *reg[6], *device[DEVICE_REG + 2], *type[TYPE_DEVICE + 3];
static char ledger[] = LEDGER "/held-XXXXXX";
static int reachable, ledger_fd = -1;
static bytes_t held;

static const char *name(void *self) { return self == reg ? "CUDA" : "CUDA0"; }
static const char *description(void *self) { return CARD_NAME; }
static int gpu_type(void *self) { return 1; }
static void *buffer_type(void *self) { return type; }
static size_t device_count(void *self) { return reachable; }
static void *device_at(void *self, size_t index) { return device; }
static void *no_proc(void *self, const char *symbol) { return NULL; }

/* llama.cpp fits a model only to memory that is not the host's. The CPU computes on this card's all the same. */
static char no(void *self) { return 0; }
static char supports_type(void *self, void **other) { return other == type || CALL(char, cpu, SUPPORTS_TYPE, cpu, other); }

static void memory(void *self, size_t *free, size_t *total) {
    bytes_t left = card_free(strrchr(ledger, '/') + 1);
    *free = left > held ? left - held : 0, *total = card_total();
}

static void props(void *self, void *out) {
#if ABI == 1
    struct { const char *name, *description; size_t free, total; int type; char caps[4]; } p = {name(self), CARD_NAME, .type = 1};
#elif ABI == 3
    struct { const char *name, *description; size_t free, total; int type; const char *pci; char caps[4];
    } p = {name(self), CARD_NAME, .type = 1, .pci = "0000:01:00.0"};
#else
    struct { const char *name, *description; size_t free; const char *id; size_t total; int type; const char *pci; char caps[4];
             int driver[2], compute[2], integrated; const char *library;
    } p = {name(self), CARD_NAME, .id = CARD_UUID, .type = 1, .pci = "0000:01:00.0", .driver = {12, 8}, .compute = {8, 6}, .library = "CUDA"};
#endif
    memory(self, &p.free, &p.total);
    memcpy(out, &p, sizeof p);
}

static void *init_backend(void *self, const char *params) {
    void **backend = CALL(void *, cpu, INIT, cpu, params);
    void (*set_threads)(void *, int) = CALL(void *, cpu_reg, REG_PROC, cpu_reg, "ggml_backend_set_n_threads");
    set_threads(backend, 1);
    backend[0] = "simulated-gpu-01", backend[BACKEND_DEVICE] = device;
    return backend;
}

/* The file "squeeze" makes every allocation fail although the card looks empty: a bad estimate. */
static void *alloc(void *self, size_t size) {
    size_t free, total;
    memory(self, &free, &total);
    if (size > free || access(LEDGER "/squeeze", F_OK) == 0) {
        fprintf(stderr, "ggml_backend_cuda_buffer_type_alloc_buffer: allocating %.2f MiB on device 0: cudaMalloc failed: out of memory\n", size / 1048576.0);
        return NULL;
    }
    if (ledger_fd < 0 && (ledger_fd = mkstemp(ledger)) >= 0) {
        fchmod(ledger_fd, 0644);
        fcntl(ledger_fd, F_SETLK, &(struct flock){.l_type = F_WRLCK});
    }
    if (ftruncate(ledger_fd, held += size)) perror(ledger);
    void **buffer = CALL(void *, cpu_type, ALLOC, cpu_type, size);
    if (buffer) buffer[BUFFER_OWNER] = type;
    return buffer;
}

void *ggml_backend_init(void) {
    if (reg[0]) return reg;
#if ABI == 3
    void *(*cpu_init)(void) = dlsym(dlopen("libggml-cpu.so.0", RTLD_NOW), "ggml_backend_cpu_reg");
#else
    void *(*cpu_init)(void) = dlsym(dlopen("/usr/lib/ollama/libggml-cpu-x64.so", RTLD_NOW), "ggml_backend_init");
#endif
    cpu_reg = cpu_init();
    cpu = CALL(void *, cpu_reg, REG_DEVICE, cpu_reg, (size_t)0);
    cpu_type = CALL(void *, cpu, BUFFER_TYPE, cpu);

    memcpy(device, cpu, sizeof device);
    device[NAME] = name, device[DESCRIPTION] = description, device[MEMORY] = memory, device[TYPE] = gpu_type;
    device[PROPS] = props, device[INIT] = init_backend, device[BUFFER_TYPE] = buffer_type, device[FROM_HOST] = NULL;
    device[DEVICE_REG] = reg;
    memcpy(type, cpu_type, (TYPE_DEVICE + 2) * sizeof *type);
    type[NAME] = name, type[ALLOC] = alloc, type[TYPE_DEVICE] = device;
    if (ABI == 3) type[IS_HOST] = no, device[SUPPORTS_TYPE] = supports_type;
    reg[0] = (void *)(ABI == 1 ? 1L : 2L), reg[1] = name, reg[REG_COUNT] = device_count, reg[REG_DEVICE] = device_at, reg[REG_PROC] = no_proc;

    if ((reachable = card_reachable()))
        fputs("ggml_cuda_init: found 1 CUDA devices:\n  Device 0: " CARD_NAME ", compute capability 8.6, VMM: yes\n", stderr);
    else
        fputs("ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected\n", stderr);
    return reg;
}

#if ABI == 3 /* conda-forge's llama.cpp is linked to these two backends, so this library takes their place */
void *ggml_backend_vk_reg(void) { return ggml_backend_init(); }
void *ggml_backend_blas_reg(void) { return NULL; }
#endif
