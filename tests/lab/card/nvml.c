/* Stand-in libnvidia-ml.so.1: what nvidia-ml-py needs for identity, memory, processes and Xids.
 * Any other call is absent, which nvidia-ml-py reports as NVMLError_FunctionNotFound. */
#include "card.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, GPU_IS_LOST = 15, MISMATCH = 18, UNKNOWN = 999 };
typedef struct { unsigned pid; bytes_t used; unsigned gpu_instance, compute_instance; } process_t;
typedef struct { unsigned version; bytes_t total, reserved, free, used; } memory_v2_t;
#define NEEDS_CARD card_wait(); if (access(LEDGER "/unplugged", F_OK) == 0) return GPU_IS_LOST; if (!card_reachable()) return UNKNOWN
#define TEXT(value) { snprintf(text, size, value); return SUCCESS; }

/* After an upgrade only the host has the new library. A running container keeps the one that fits the module. */
int nvmlInitWithFlags(unsigned flags) {
    NEEDS_CARD;
    return !strcmp(NODE, "/dev/null") && access(LEDGER "/mismatch", F_OK) == 0 ? MISMATCH : SUCCESS;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return code == UNKNOWN ? "Unknown Error" : "Error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) TEXT("570.133.07")
int nvmlDeviceGetName(void *device, char *text, unsigned size) TEXT(access(LEDGER "/badname", F_OK) ? CARD_NAME : "Bad \xf8 GPU")
int nvmlDeviceGetUUID(void *device, char *text, unsigned size) TEXT(CARD_UUID)
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return SUCCESS; }
int nvmlDeviceGetMinorNumber(void *device, unsigned *minor) { *minor = 0; return SUCCESS; }
int nvmlDeviceGetIndex(void *device, unsigned *index) { *index = 0; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) { NEEDS_CARD; *device = (void *)1; return index ? INVALID_ARGUMENT : SUCCESS; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) { return nvmlDeviceGetHandleByIndex_v2(!!strcmp(uuid, CARD_UUID), device); }

/* The file "slowed" puts the card under load, and its length is the mask of the reasons for its clocks. */
static bytes_t slowdowns(void) { struct stat st; return stat(LEDGER "/slowed", &st) ? 0 : st.st_size; }
int nvmlDeviceGetCurrentClocksThrottleReasons(void *device, bytes_t *mask) { NEEDS_CARD; *mask = slowdowns(); return SUCCESS; }
int nvmlDeviceGetUtilizationRates(void *device, unsigned rates[2]) { NEEDS_CARD; rates[0] = rates[1] = slowdowns() ? 99 : 3; return SUCCESS; }
int nvmlDeviceGetTemperature(void *device, int sensor, unsigned *celsius) { NEEDS_CARD; *celsius = 41; return SUCCESS; }
int nvmlDeviceGetPowerUsage(void *device, unsigned *milliwatts) { NEEDS_CARD; *milliwatts = 23000; return SUCCESS; }

int nvmlDeviceGetMemoryInfo(void *device, bytes_t memory[3]) {
    NEEDS_CARD;
    memory[0] = card_total(), memory[1] = card_free(NULL), memory[2] = memory[0] - memory[1];
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(void *device, memory_v2_t *memory) {
    NEEDS_CARD;
    bytes_t total = card_total(), free = card_free(NULL);
    *memory = (memory_v2_t){memory->version, total, 0, free, total - free};
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, process_t *out) {
    NEEDS_CARD;
    holder_t holders[256];
    unsigned room = *count, seen = 0;
    for (int i = card_holders(holders, 256, NULL); i--;)
        if (holders[i].pid > 0 && seen++ < room) out[seen - 1] = (process_t){holders[i].pid, holders[i].bytes, ~0u, ~0u};
    *count = seen;
    return seen > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(void *device, unsigned *count, process_t *out) { NEEDS_CARD; *count = 0; return SUCCESS; }

/* The length of the file "xid" is the code of one event, which its reader consumes. */
typedef struct { void *device; bytes_t type, data; unsigned gpu_instance, compute_instance; } event_t;
enum { XID_EVENT = 8 };
int nvmlEventSetCreate(void **set) { *set = (void *)1; return SUCCESS; }
int nvmlDeviceGetSupportedEventTypes(void *device, bytes_t *types) { *types = XID_EVENT; return SUCCESS; }
int nvmlDeviceRegisterEvents(void *device, bytes_t types, void *set) { return SUCCESS; }

int nvmlEventSetWait_v2(void *set, event_t *event, unsigned milliseconds) {
    struct stat st;
    if (stat(LEDGER "/xid", &st) || unlink(LEDGER "/xid")) return TIMEOUT;
    *event = (event_t){(void *)1, XID_EVENT, st.st_size, ~0u, ~0u};
    return SUCCESS;
}
