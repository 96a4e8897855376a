#include "driver.h"

#include <dlfcn.h>

/* clang-format off */
const DriverFunction driver_functions[] = {
    {"cuInit",                       "",       2000,   0, INIT},
    {"cuGetProcAddress",             "",      11030,   0, LOOK_UP},
    {"cuGetProcAddress",             "_v2",   12000,   0, LOOK_UP},
    {"cuMemAlloc",                   "_v2",    3020, 243, ALLOCATE},
    {"cuMemAllocPitch",              "_v2",    3020, 244, ALLOCATE_PITCHED},
    {"cuMemAllocManaged",            "",       6000, 371, ALLOCATE_MANAGED},
    {"cuMemAllocAsync",              "",      11020, 598, ALLOCATE_FROM_POOL},
    {"cuMemAllocAsync",              "_ptsz", 11020, 599, ALLOCATE_FROM_POOL},
    {"cuMemAllocFromPoolAsync",      "",      11020, 611, ALLOCATE_FROM_POOL},
    {"cuMemAllocFromPoolAsync",      "_ptsz", 11020, 612, ALLOCATE_FROM_POOL},
    {"cuMemHostAlloc",               "",       2020,  39, ALLOCATE_PINNED},
    {"cuMemAllocHost",               "_v2",    3020, 294, ALLOCATE_PINNED},
    {"cuMemHostRegister",            "",       4000, 301, REGISTER},
    {"cuMemHostRegister",            "_v2",    6050, 379, REGISTER},
    {"cuArrayCreate",                "_v2",    3020, 272, CREATE_ARRAY},
    {"cuArray3DCreate",              "_v2",    3020, 274, CREATE_3D_ARRAY},
    {"cuMemFree",                    "_v2",    3020, 245, FREE},
    {"cuMemFreeAsync",               "",      11020, 600, FREE},
    {"cuMemFreeAsync",               "_ptsz", 11020, 601, FREE},
    {"cuMemFreeHost",                "",       2000,  38, FREE},
    {"cuMemHostUnregister",          "",       4000, 302, FREE},
    {"cuArrayDestroy",               "",       2000,  89, FREE},
    {"cuMemCreate",                  "",      10020, 549, CREATE_HANDLE},
    {"cuMemRetainAllocationHandle",  "",      11000, 565, RETAIN_HANDLE},
    {"cuMemRelease",                 "",      10020, 550, RELEASE_HANDLE},
    {"cuMemExportToShareableHandle", "",      10020, 554, EXPORT_HANDLE},
    {"cuMemMap",                     "",      10020, 551, MAP},
    {"cuMemUnmap",                   "",      10020, 552, UNMAP},
    {"cuMemPoolDestroy",             "",      11020, 608, DESTROY_POOL},
    {"cuDevicePrimaryCtxRetain",     "",       7000, 386, RETAIN_PRIMARY},
    {"cuDevicePrimaryCtxRelease",    "",       7000, 387, END_PRIMARY},
    {"cuDevicePrimaryCtxRelease",    "_v2",   11000, 544, END_PRIMARY},
    {"cuDevicePrimaryCtxReset",      "",       7000, 389, RESET_PRIMARY},
    {"cuDevicePrimaryCtxReset",      "_v2",   11000, 545, RESET_PRIMARY},
    {"cuCtxDestroy",                 "_v2",    4000, 322, DESTROY_CONTEXT},
    /* These are torch's. It takes cuBLAS's scratch space inside them, like a tensor, and for good. */
    {"_ZN2at4cuda24getCurrentCUDABlasHandleE", "v", 0, 0, MAKE_WORKSPACE},
    {"_ZN2at4cuda24getCurrentCUDABlasHandleE", "b", 0, 0, MAKE_WORKSPACE},
    {"_ZN2at4cuda22getCUDABlasLtWorkspaceE",   "v", 0, 0, MAKE_WORKSPACE},
    {0},
};
/* clang-format on */

enum { PAGE = 2 * MiB }; /* the driver takes memory in these, and packs blocks of up to half of one */
enum { LOCATION_DEVICE = 1, ARRAY_SPARSE = 0x40, ARRAY_MAPPED_LATER = 0x80 };

typedef struct {
    int type, handle_types, location, card;
} HandleProperties;

typedef struct {
    unsigned format, channels, flags; /* a flat array has no flags */
} ArrayElements;

static int (*_Atomic get_attributes)(unsigned count, const int *attributes, void **answers, uint64_t address);
static int (*_Atomic get_context)(uint64_t *context), (*_Atomic get_card)(int *card);
static int (*_Atomic get_state)(int card, unsigned *flags, int *is_active);

static _Atomic uint64_t primaries[MOST_CARDS], pools[MOST_POOLS];
static atomic_bool has_pools;

void driver_find(void) {
    void *library = get_attributes != NULL ? NULL : dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (library != NULL) {
        get_context = dlsym(library, "cuCtxGetCurrent");
        get_card = dlsym(library, "cuCtxGetDevice");
        get_state = dlsym(library, "cuDevicePrimaryCtxGetState");
        get_attributes = dlsym(library, "cuPointerGetAttributes");
    }
    dlerror(); /* What was not found is no error of the next caller's. */
}

Pointer driver_pointer(uint64_t address) {
    static const int MEMORY_TYPE = 2, IS_MANAGED = 8, CARD = 9, RANGE_SIZE = 12, POOL_HANDLE = 17;
    Pointer found = {0};
    int attributes[] = {MEMORY_TYPE, IS_MANAGED, CARD, RANGE_SIZE, POOL_HANDLE};
    void *answers[] = {&found.type, &found.is_managed, &found.card, &found.size, &found.pool};
    bool is_known = get_attributes != NULL && get_attributes(5, attributes, answers, address) == 0;
    return is_known && found.type != 0 ? found : (Pointer){0};
}

int driver_pools(uint64_t into[MOST_POOLS]) {
    int count = 0;
    for (size_t index = 0; index < MOST_POOLS; index++)
        count += (into[count] = pools[index]) != 0;
    return has_pools ? count : -1;
}

/* Returns whether `from` was there. */
static bool replace_pool(uint64_t from, uint64_t to) {
    for (size_t index = 0; index < MOST_POOLS; index++) {
        uint64_t expected = from;
        if (pools[index] == from && atomic_compare_exchange_strong(&pools[index], &expected, to))
            return true;
    }
    return false;
}

static DeviceBlock in_this_context(uint64_t address, uint64_t size, Memory memory) {
    DeviceBlock block = {address, address, size, .memory = memory};
    int card = 0;
    if (get_context != NULL && get_card != NULL && get_context(&block.context) == 0 && get_card(&card) == 0)
        block.card = (uint8_t)card;
    if (memory == GPU_MEMORY)
        block.charged = size > PAGE / 2 ? roundup(size, PAGE) : size;
    return block;
}

/* NVML counts such a pool as a whole, and the block outlives its context. */
static DeviceBlock from_a_pool(uint64_t address, uint64_t size) {
    Pointer found = driver_pointer(address);
    bool is_pinned = found.type == HOST_POINTER && !found.is_managed;
    DeviceBlock block = in_this_context(address, size, is_pinned ? PINNED_MEMORY : GPU_MEMORY);
    block.charged = block.context = 0;
    block.card = found.type == DEVICE_POINTER && found.card >= 0 ? (uint8_t)found.card : block.card;
    has_pools = true;
    if (!is_pinned && !found.is_managed && found.pool != 0 && !replace_pool(found.pool, found.pool))
        replace_pool(0, found.pool);
    return block;
}

/* An array of any other format is left to the remainder. */
static DeviceBlock array_of(uint64_t handle, const size_t *extents, size_t dimensions) {
    static const uint8_t BYTES[] = {[1] = 1, [2] = 2,  [3] = 4,  [8] = 1,
                                    [9] = 2, [10] = 4, [16] = 2, [32] = 4};
    const ArrayElements *elements = (const ArrayElements *)(extents + dimensions);
    uint64_t size = elements->format < sizeof BYTES ? BYTES[elements->format] * elements->channels : 0;
    for (size_t index = 0; index < dimensions; index++)
        size *= MAX(extents[index], 1);
    bool has_no_memory = dimensions == 3 && elements->flags & (ARRAY_SPARSE | ARRAY_MAPPED_LATER);
    DeviceBlock block = in_this_context(handle, has_no_memory ? 0 : size, GPU_MEMORY);
    block.address = 0;
    return block;
}

static DeviceBlock handle_of(uint64_t handle, uint64_t size, const HandleProperties *properties) {
    if (properties->location != LOCATION_DEVICE)
        return (DeviceBlock){handle, .size = size, .memory = PINNED_MEMORY};
    return (DeviceBlock){handle, .size = size, .charged = size, .memory = GPU_MEMORY,
                         .card = (uint8_t)properties->card};
}

static void end_primary(int card, bool is_certain) {
    unsigned flags;
    int is_active = !is_certain;
    if (is_active && get_state != NULL)
        get_state(card, &flags, &is_active);
    if (!is_active && card >= 0 && card < MOST_CARDS)
        devices_context_ended(primaries[card]);
}

/* Once the driver has an address back, it can be another thread's at once. */
void driver_before(Shape shape, const uint64_t *argument) {
    switch (shape) {
    case FREE:
    case RELEASE_HANDLE: devices_freed(argument[0]); break;
    case UNMAP: devices_unmapped(argument[0], argument[1]); break;
    case DESTROY_POOL: replace_pool(argument[0], 0); break;
    default: break;
    }
}

static uint64_t written_to(uint64_t parameter) { return *(const uint64_t *)parameter; }

DeviceBlock driver_block(Shape shape, const uint64_t *argument) {
    uint64_t made = shape == REGISTER ? argument[0] : written_to(argument[0]);
    DeviceBlock block;
    switch (shape) {
    case ALLOCATE: return in_this_context(made, argument[1], GPU_MEMORY);
    case ALLOCATE_PITCHED: return in_this_context(made, written_to(argument[1]) * argument[3], GPU_MEMORY);
    case ALLOCATE_MANAGED:
        block = in_this_context(made, argument[1], GPU_MEMORY);
        block.charged = 0;
        return block;
    case ALLOCATE_FROM_POOL: return from_a_pool(made, argument[1]);
    case CREATE_ARRAY: return array_of(made, (const size_t *)argument[1], 2);
    case CREATE_3D_ARRAY: return array_of(made, (const size_t *)argument[1], 3);
    case CREATE_HANDLE: return handle_of(made, argument[1], (const HandleProperties *)argument[2]);
    default: return in_this_context(made, argument[1], PINNED_MEMORY);
    }
}

void driver_after(Shape shape, const uint64_t *argument, CallSite site) {
    switch (shape) {
    case RETAIN_HANDLE: devices_retained(written_to(argument[0])); break;
    case MAP: devices_mapped(argument[3], argument[0]); break;
    case RETAIN_PRIMARY:
        if (*(const unsigned *)&argument[1] < MOST_CARDS)
            primaries[*(const unsigned *)&argument[1]] = written_to(argument[0]);
        break;
    case END_PRIMARY:
    case RESET_PRIMARY: end_primary(*(const int *)argument, shape == RESET_PRIMARY); break;
    case DESTROY_CONTEXT: devices_context_ended(argument[0]); break;
    default:
        if (driver_allocates(shape))
            devices_allocated(driver_block(shape, argument), site);
    }
}
