/* Stands in for both libcuda and libnvidia-ml: one card, with a context from the first allocation on. */
#include <stdint.h>
#include <string.h>
#include <unistd.h>

enum { NOT_INITIALIZED = 3, INVALID_VALUE = 1, INSUFFICIENT_SIZE = 7 };

static _Atomic uint64_t charged;
void *subscriber, *served_copy; /* for cupti.c */

void charge(int64_t bytes) { charged += (uint64_t)bytes; }

int cuDeviceGetCount(int *count) {
    *count = 1;
    return charged > 0 ? 0 : NOT_INITIALIZED;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *is_active = charged > 0;
    return 0;
}

int cuDeviceGetUuid(char *uuid, int device) { return 0; }
int cuPointerGetAttributes(void) { return INVALID_VALUE; }
int cuDeviceGetMemPool(void) { return INVALID_VALUE; }

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return !(*count = 1); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) { return !(*card = &charged); }
int nvmlDeviceGetName(void *card, char *name) { return !strcpy(name, "Fake"); }
int nvmlSystemGetDriverVersion(char *version) { return !strcpy(version, "1.0"); }

int nvmlDeviceGetUUID(void *card, char *uuid) {
    return !strcpy(uuid, "GPU-00000000-0000-0000-0000-000000000000");
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *card, unsigned *count, uint64_t *entries) {
    unsigned room = *count;
    *count = charged > 0;
    if (*count > room)
        return INSUFFICIENT_SIZE;
    if (*count > 0) {
        entries[0] = (uint64_t)getpid();
        entries[1] = charged;
    }
    return 0;
}

/* Its allocations are only addresses. A runtime gets these functions from cuGetProcAddress. */
static _Atomic uint64_t next_address = 1ull << 45;

int cuInit(unsigned flags) { return 0; }
int cuMemAlloc_v2(uint64_t *address, uint64_t size) { return !(*address = next_address += 1ull << 32); }
int cuMemHostAlloc(uint64_t *address, uint64_t size) { return !(*address = next_address += 1ull << 32); }
int cuMemFree_v2(uint64_t address) { return 0; }
int cuMemFreeHost(uint64_t address) { return 0; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    *function = !strcmp(name, "cuInit")           ? (void *)cuInit
                : !strcmp(name, "cuMemAlloc")     ? (void *)cuMemAlloc_v2
                : !strcmp(name, "cuMemHostAlloc") ? (void *)cuMemHostAlloc
                : !strcmp(name, "cuMemFree")      ? (void *)cuMemFree_v2
                : !strcmp(name, "cuMemFreeHost")  ? (void *)cuMemFreeHost
                                                  : NULL;
    return 0;
}
