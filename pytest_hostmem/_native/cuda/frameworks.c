/* torch's pinned pool and XLA's pools tell nobody of their blocks, so we stand in for their virtual methods.
 */
#include "../module.h"

#include "frameworks.h"

#include <dlfcn.h>

#include "../interpose.h"
#include "../symbols.h"
#include "driver.h"

/* torch */

/* c10::DataPtr. It is returned through memory, in C as in C++. */
typedef struct {
    void *data;
    void (*deleter)(void *context);
    void *context;
    uint16_t device;
} DataPointer;

enum { TORCH_CUDA = 1, AFTER_THE_DESTRUCTORS = 2 };

static DataPointer (*_Atomic allocate_pinned)(void *allocator, size_t size);
static void (*_Atomic delete_pinned)(void *context);

static void hook_delete_pinned(void *context) {
    devices_taken_back((uintptr_t)context);
    delete_pinned(context);
}

/* Each block is a segment of its own, of the next power of two unless torch is told otherwise. */
static DataPointer hook_allocate_pinned(void *allocator, size_t size) {
    DataPointer made = allocate_pinned(allocator, size);
    if (size < 2 || made.context == NULL || (delete_pinned != NULL && made.deleter != delete_pinned))
        return made;
    delete_pinned = made.deleter;
    made.deleter = hook_delete_pinned;
    uint64_t power = 2ull << (63 - __builtin_clzll(size - 1)),
             segment = devices_block_at((uintptr_t)made.data).size;
    uint64_t whole = segment >= size ? MIN(segment, power) : power;
    devices_handed_out((DeviceBlock){(uintptr_t)made.context, (uintptr_t)made.data, whole, whole - size,
                                     .memory = PINNED_MEMORY});
    return made;
}

void frameworks_hook_torch(void) {
    void *library = allocate_pinned != NULL ? NULL : dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    if (library != NULL) {
        /* The second is that of torch 2.7 and before, which takes no argument. */
        void *found = dlsym(library, "_ZN2at16getHostAllocatorEN3c1010DeviceTypeE");
        found = found != NULL ? found : dlsym(library, "_ZN2at4cuda23getCachingHostAllocatorEv");
        void ***allocator = found == NULL ? NULL : ((void ***(*)(int))found)(TORCH_CUDA);
        if (allocator != NULL)
            allocate_pinned = (*allocator)[AFTER_THE_DESTRUCTORS];
        if (allocator == NULL || !interpose_virtual(*allocator, allocate_pinned, hook_allocate_pinned))
            devices_note_unseen_pool();
    }
    dlerror(); /* What was not found is no error of the next caller's. */
}

/* XLA, beneath JAX. A name says what arguments its function takes. */

enum { ALLOCATE_WITH_OPTIONS, ALLOCATE_PLAINLY, DEALLOCATE, XLA_METHODS, XLA_ALIGNMENT = 256 };
static const char *const XLA_NAMES[] = {"_ZN3tsl12BFCAllocator11AllocateRawEmmRKNS_20AllocationAttributesE",
                                        "_ZN3tsl12BFCAllocator11AllocateRawEmm",
                                        "_ZN3tsl12BFCAllocator13DeallocateRawEPv"};
static void *xla[XLA_METHODS];

/* It takes most of the card at its first block, or else twice as much each time. */
static void *reserving(int method, void *allocator, size_t alignment, size_t size, void *options) {
    SET_ASIDE_UNTIL_RETURN;
    return ((void *(*)(void *, size_t, size_t, void *))xla[method])(allocator, alignment, size, options);
}

static void *from_xla(void *address, size_t size) {
    Pointer found = driver_pointer((uintptr_t)address);
    bool is_gpu = found.type == DEVICE_POINTER || found.is_managed;
    if (found.type != 0)
        devices_handed_out((DeviceBlock){(uintptr_t)address, (uintptr_t)address, roundup(size, XLA_ALIGNMENT),
                                         .memory = is_gpu ? GPU_MEMORY : PINNED_MEMORY,
                                         .card = (uint8_t)MAX(found.card, 0)});
    return address;
}

static void *hook_allocate_with_options(void *allocator, size_t alignment, size_t size, void *options) {
    return from_xla(reserving(ALLOCATE_WITH_OPTIONS, allocator, alignment, size, options), size);
}

static void *hook_allocate_plainly(void *allocator, size_t alignment, size_t size) {
    return from_xla(reserving(ALLOCATE_PLAINLY, allocator, alignment, size, NULL), size);
}

static void hook_deallocate(void *allocator, void *address) {
    devices_taken_back((uintptr_t)address);
    ((void (*)(void *, void *))xla[DEALLOCATE])(allocator, address);
}

static void hook_xla(void *entrance) {
    static atomic_bool is_tried;
    Dl_info plugin;
    if (!dladdr(entrance, &plugin) || strstr(plugin.dli_fname, "cuda") == NULL ||
        atomic_exchange(&is_tried, true))
        return;
    symbols_find(entrance, XLA_NAMES, xla, XLA_METHODS);
    if (interpose_virtual(entrance, xla[DEALLOCATE], hook_deallocate) &&
        interpose_virtual(entrance, xla[ALLOCATE_WITH_OPTIONS], hook_allocate_with_options))
        interpose_virtual(entrance, xla[ALLOCATE_PLAINLY], hook_allocate_plainly);
    else
        devices_note_unseen_pool();
}

void frameworks_note_found(const char *name, void *found) {
    if (strcmp(name, "GetPjrtApi") == 0)
        hook_xla(found);
    else if (strcmp(name, "PyInit__C") == 0)
        frameworks_hook_torch();
    else if (strncmp(name, "PyInit_", strlen("PyInit_")) == 0 && Py_IsInitialized() && PyGILState_Check())
        frameworks_hook_cupy(); /* many more of its extensions are loaded after those with the pools */
}
