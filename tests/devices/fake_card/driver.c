/* Stands in for both libcuda and libnvidia-ml: one card, whose blocks are only addresses. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { HOST = 1, DEVICE = 2, MiB = 1 << 20, CONTEXT = 100 * MiB, MOST_BLOCKS = 1 << 16 };

typedef struct {
    int type, is_managed;
    uint64_t used, reserved;
} Pool;

/* A block's address tells its index. */
static struct Block {
    uint64_t size, charged;
    int type, is_managed;
    Pool *pool;
} blocks[MOST_BLOCKS];
static const uint64_t FIRST = 1ull << 52, APART = 1ull << 36;
static _Atomic uint64_t blocks_so_far, charged;
static int is_initialised, is_active;
static Pool default_pool = {DEVICE};
void *subscriber, *served_copy; /* for cupti.c */

void charge(int64_t bytes) { charged += (uint64_t)bytes; } /* as a kernel or a stream does */

/* It takes memory on the host and on the card, and neither is a block. */
int cuStreamCreate(void **stream) {
    charge(8 * MiB);
    return !(*stream = memset(malloc(MiB), 1, MiB));
}

static struct Block *block_at(uint64_t address) {
    uint64_t index = (address - FIRST) / APART;
    return index < blocks_so_far && (address - FIRST) % APART < blocks[index].size ? &blocks[index] : NULL;
}

static int make(uint64_t *address, struct Block block) {
    uint64_t index = blocks_so_far++;
    if (block.type == DEVICE && !block.is_managed && block.pool == NULL)
        charged += block.charged = block.size > MiB ? (block.size + 2 * MiB - 1) & -(2ull * MiB) : block.size;
    blocks[index] = block;
    *address = FIRST + index * APART;
    return 0;
}

static int end(uint64_t address) {
    struct Block *block = block_at(address);
    if (block == NULL)
        return INVALID_VALUE;
    charged -= block->charged;
    if (block->pool != NULL)
        block->pool->used -= block->size;
    *block = (struct Block){0};
    return 0;
}

int cuInit(unsigned flags) { return !(is_initialised = 1); }
int cuDeviceGetCount(int *count) { return *count = 1, is_initialised ? 0 : NOT_INITIALIZED; }
int cuDeviceGetUuid(char *uuid, int device) { return 0; }
int cuCtxGetCurrent(void **context) { return !(*context = &is_active); }
int cuCtxGetDevice(int *device) { return *device = 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *active = is_active, 0; }

int cuDevicePrimaryCtxRetain(void **context, int device) {
    charged += is_active ? 0 : CONTEXT;
    is_active = 1;
    return !(*context = &is_active);
}

int cuDevicePrimaryCtxReset_v2(int device) {
    memset(blocks, 0, sizeof *blocks * blocks_so_far);
    return charged = is_active = 0;
}

/* Small pinned blocks share a slab. */
int cuMemAllocHost_v2(void **address, uint64_t size) {
    *address = mmap(NULL, 2 * MiB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    return 0;
}

int cuMemAlloc_v2(uint64_t *address, uint64_t size) { return make(address, (struct Block){size, 0, DEVICE}); }
int cuMemHostAlloc(uint64_t *address, uint64_t size) { return make(address, (struct Block){size, 0, HOST}); }
int cuMemAllocManaged(uint64_t *at, uint64_t size) { return make(at, (struct Block){size, 0, DEVICE, 1}); }
int cuMemCreate(uint64_t *handle, uint64_t size) { return make(handle, (struct Block){size, 0, DEVICE}); }
int cuMemFree_v2(uint64_t address) { return end(address); }
int cuMemFreeHost(uint64_t address) { return end(address); }
int cuMemFreeAsync(uint64_t address) { return end(address); }
int cuMemRelease(uint64_t handle) { return end(handle); }
int cuMemMap(void) { return 0; }
int cuMemUnmap(void) { return 0; }

int cuArrayCreate_v2(uint64_t *handle, const uint64_t *extents) { /* of single floats */
    return make(handle, (struct Block){extents[0] * extents[1] * 4, 0, DEVICE});
}

int cuMemPoolCreate(Pool **pool, const int *properties) {
    *pool = calloc(1, sizeof **pool);
    **pool = (Pool){properties[2] > 1 ? HOST : DEVICE, properties[0] == 2};
    return 0;
}

int cuMemAllocFromPoolAsync(uint64_t *address, uint64_t size, Pool *pool) {
    if ((pool->used += size) > pool->reserved) {
        charged += pool->type == DEVICE && !pool->is_managed ? pool->used - pool->reserved : 0;
        pool->reserved = pool->used;
    }
    return make(address, (struct Block){size, 0, pool->type, pool->is_managed, pool});
}

int cuMemAllocAsync(uint64_t *at, uint64_t size) { return cuMemAllocFromPoolAsync(at, size, &default_pool); }
int cuMemPoolGetAttribute(Pool *pool, int attribute, uint64_t *value) { return *value = pool->reserved, 0; }
int cuDeviceGetGraphMemAttribute(int device, int attribute, uint64_t *value) { return *value = 0; }

int cuMemPoolDestroy(Pool *pool) {
    charged -= pool->type == DEVICE && !pool->is_managed ? pool->reserved : 0;
    pool->reserved = UINT32_MAX; /* so that it shows if it is asked about afterwards */
    return 0;
}

int cuPointerGetAttributes(unsigned count, const int *attributes, void **answers, uint64_t address) {
    const struct Block *block = block_at(address);
    for (unsigned index = 0; block != NULL && index < count; index++) {
        if (attributes[index] == 2 || attributes[index] == 8)
            *(int *)answers[index] = attributes[index] == 2 ? block->type : block->is_managed;
        if (attributes[index] == 12 || attributes[index] == 17)
            *(uint64_t *)answers[index] = attributes[index] == 12 ? block->size : (uint64_t)block->pool;
    }
    return 0;
}

/* A runtime gets its functions here. */
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    *function = !strcmp(name, "cuInit")           ? (void *)cuInit
                : !strcmp(name, "cuMemAlloc")     ? (void *)cuMemAlloc_v2
                : !strcmp(name, "cuMemHostAlloc") ? (void *)cuMemHostAlloc
                : !strcmp(name, "cuMemFree")      ? (void *)cuMemFree_v2
                : !strcmp(name, "cuMemFreeHost")  ? (void *)cuMemFreeHost
                                                  : NULL;
    return 0;
}

/* FAKE_CARD makes it an "integrated" one, which NVML does not support, or a "slice" of a card with MIG. */
static int is_a(const char *kind) { return getenv("FAKE_CARD") && !strcmp(getenv("FAKE_CARD"), kind); }

int nvmlInitWithFlags(unsigned flags) { return is_a("integrated") ? NOT_SUPPORTED : 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return !(*count = 1); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) { return !(*card = &charged); }
int nvmlDeviceGetName(void *card, char *name) { return !strcpy(name, "Fake"); }
int nvmlSystemGetDriverVersion(char *version) { return !strcpy(version, "1.0"); }

int nvmlDeviceGetUUID(void *card, char *uuid) {
    return !strcpy(uuid,
                   is_a("slice") ? "GPU-of-the-whole-card" : "GPU-00000000-0000-0000-0000-000000000000");
}

int nvmlDeviceGetHandleByUUID(const char *uuid, void **card) {
    *card = &is_active;
    return is_a("slice") && !strcmp(uuid, "MIG-00000000-0000-0000-0000-000000000000") ? 0 : NOT_FOUND;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *card, unsigned *count, uint64_t *entries) {
    enum { NO_PERMISSION = 4 };
    unsigned room = *count;
    if (is_a("slice") && card != &is_active)
        return NO_PERMISSION;
    if ((*count = is_active) > room)
        return INSUFFICIENT_SIZE;
    if (*count > 0) {
        entries[0] = (uint64_t)getpid();
        entries[1] = charged;
    }
    return 0;
}
