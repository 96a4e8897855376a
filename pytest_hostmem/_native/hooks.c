#undef _FILE_OFFSET_BITS /* or mmap would be another name for mmap64 */
#include "hooks.h"

#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "devices.h"
#include "following.h"
#include "interpose.h"
#include "last_words.h"
#include "locks.h"
#include "poller.h"
#include "sampler.h"
#include "shared_files.h"
#include "tracker.h"

#define INLINE static inline __attribute__((always_inline))

enum { SHARDS = 32, MOST_UNREPORTED = 2 * KiB, LARGE_UNMAPPING = MiB, NOTABLE_FALL = 256 * KiB };

static THREAD_LOCAL struct {
    int64_t fallen;                   /* what it has freed since it last had RSS noted */
    int32_t unreported, may_withhold; /* of the balance */
    uint32_t resized;
    uint8_t shard;
    bool is_known, maps_arena;
} self;

static struct {
    _Alignas(64) _Atomic int64_t bytes;
} balances[SHARDS];

static pthread_key_t exit_key;
static bool has_exit_key;

INLINE bool is_on(void) { return atomic_load_explicit(&tracker_is_on, memory_order_relaxed); }

/* Call it before the memory goes back. Small blocks count too, since `free` trims the heap out of our sight.
 * Their new ones count as negative, so that a loop of temporaries costs nothing. */
static void falling(int64_t bytes) {
    self.fallen = MAX(self.fallen + bytes, 0);
    if (self.fallen >= NOTABLE_FALL) {
        self.fallen = 0;
        if (is_on())
            poller_before_a_fall();
    }
}

static void report_balance(int64_t more) {
    int64_t change = self.unreported + more;
    atomic_fetch_add_explicit(&balances[self.shard].bytes, change, memory_order_relaxed);
    self.unreported = 0;
    falling(-change);
}

INLINE void add_to_balance(int64_t bytes) {
    int64_t sum = self.unreported + bytes;
    if (sum > self.may_withhold || sum < -self.may_withhold)
        report_balance(bytes);
    else
        self.unreported = (int32_t)sum;
}

static void at_thread_exit(void *unused) {
    (void)unused;
    self.may_withhold = 0;
    report_balance(0);
}

__attribute__((constructor)) static void watch_thread_exits(void) {
    has_exit_key = pthread_key_create(&exit_key, at_thread_exit) == 0;
}

int64_t hooks_balance(void) {
    int64_t total = self.unreported;
    for (int shard = 0; shard < SHARDS; shard++)
        total += balances[shard].bytes;
    return total;
}

static void meet_thread(void) {
    int error = errno;
    self.is_known = true;
    self.shard = (uint8_t)(sampler_meet_thread() % SHARDS);
    if (has_exit_key && pthread_setspecific(exit_key, &self) == 0)
        self.may_withhold = MOST_UNREPORTED;
    errno = error;
}

__attribute__((noinline)) static void sample(Sampler *sampler, void *address, size_t size, CallSite site) {
    if (!self.is_known)
        meet_thread();
    Block block = {.address = (uintptr_t)address, .size = size, .weight = sampler_weigh(sampler, size)};
    block.kind = sampler == &sampler_of_objects ? OBJECT : SAMPLE;
    if (address != NULL && block.weight > 0 && size > 0)
        tracker_add(block, site, NULL);
}

static bool add_large(void *address, size_t size, CallSite site, const Block *resized) {
    return tracker_add((Block){.address = (uintptr_t)address, .size = size, .weight = size, .kind = HEAP},
                       site, resized);
}

INLINE void requesting(size_t size) {
    if (size >= NOTABLE_REQUEST)
        tracker_announce(size);
}

INLINE void *allocated(void *address, size_t size, CallSite site, const Block *resized) {
    if (address == NULL || !is_on() || (size >= LARGE && add_large(address, size, site, resized)))
        return address;
    add_to_balance((int64_t)malloc_usable_size(address));
    if (size < LARGE && (sampler_of_blocks.until_sample -= (int64_t)size) < 0)
        sample(&sampler_of_blocks, address, size, site);
    return address;
}

/* Returns what it took off the balance. `removed` is left alone for a block that is not in the table. */
INLINE int64_t freeing(void *address, Block *removed) {
    if (address == NULL || !is_on())
        return 0;
    if (blocks_may_have((uintptr_t)address) && tracker_remove((uintptr_t)address, false, removed) &&
        removed->kind == HEAP) {
        falling(removed->is_reused ? 0 : (int64_t)removed->size); /* the allocator has kept that one before */
        return 0;
    }
    int64_t size = (int64_t)malloc_usable_size(address);
    add_to_balance(-size);
    return size;
}

static void *hook_malloc(size_t size) {
    requesting(size);
    return allocated(malloc(size), size, HERE, NULL);
}

static void *hook_calloc(size_t count, size_t size) {
    requesting(count * size); /* an overflow makes calloc fail */
    return allocated(calloc(count, size), count * size, HERE, NULL);
}

static void *hook_aligned_alloc(size_t alignment, size_t size) {
    requesting(size);
    return allocated(aligned_alloc(alignment, size), size, HERE, NULL);
}

static void *hook_memalign(size_t alignment, size_t size) {
    requesting(size);
    return allocated(memalign(alignment, size), size, HERE, NULL);
}

static void *hook_valloc(size_t size) { return allocated(valloc(size), size, HERE, NULL); }

static int hook_posix_memalign(void **address, size_t alignment, size_t size) {
    requesting(size);
    int error = posix_memalign(address, alignment, size);
    if (error == 0)
        allocated(*address, size, HERE, NULL);
    return error;
}

static void hook_free(void *address) {
    Block removed;
    freeing(address, &removed);
    free(address);
}

INLINE void *resize(void *old, size_t size, CallSite site) {
    Block removed;
    removed.address = 0;
    self.resized++;
    int64_t taken_off = freeing(old, &removed);
    void *address = realloc(old, size);
    if (address == NULL && size > 0) { /* the old block stands */
        add_to_balance(taken_off);
        if (removed.address != 0)
            tracker_restore(removed);
    }
    return allocated(address, size, site, removed.address != 0 && removed.kind == HEAP ? &removed : NULL);
}

static void *hook_realloc(void *old, size_t size) { return resize(old, size, HERE); }

/* glibc's own goes through realloc, which would count it twice. */
static void *hook_reallocarray(void *old, size_t count, size_t size) {
    size_t total;
    return __builtin_mul_overflow(count, size, &total) ? reallocarray(old, count, size)
                                                       : resize(old, total, HERE);
}

static size_t in_pages(size_t size) { return (size + (size_t)getpagesize() - 1) & -(size_t)getpagesize(); }

/* What is not tracked may be a file's pages. A reading on each side keeps them from passing for a spike of
 * host memory. */
static int release_pages(bool is_tracked, size_t size, int (*release)(void *, size_t, int), void *start,
                         int advice) {
    if (is_tracked || size < LARGE_UNMAPPING || !is_on())
        return release(start, size, advice);
    poller_sample();
    int result = release(start, size, advice);
    poller_sample();
    return result;
}

static int unmap(void *start, size_t size, int unused) {
    (void)unused;
    return munmap(start, size);
}

static int advise(void *start, size_t size, int advice) { return madvise(start, size, advice); }

static bool is_valid_range(void *start, size_t size) {
    return size > 0 && (uintptr_t)start % (size_t)getpagesize() == 0 &&
           (uintptr_t)start + in_pages(size) > (uintptr_t)start;
}

static bool unmapping(void *start, size_t size, Block *removed) {
    if (!is_valid_range(start, size))
        return false;
    falling((int64_t)MIN(size, NOTABLE_FALL));
    return tracker_unmap((uintptr_t)start, in_pages(size), removed);
}

static int hook_munmap(void *start, size_t size) {
    return release_pages(unmapping(start, size, NULL) || !is_valid_range(start, size), size, unmap, start, 0);
}

static int hook_madvise(void *start, size_t size, int advice) {
    if ((advice != MADV_DONTNEED && advice != MADV_REMOVE) || !is_valid_range(start, size))
        return madvise(start, size, advice);
    falling((int64_t)MIN(size, NOTABLE_FALL));
    bool is_tracked = tracker_begin_discard((uintptr_t)start, in_pages(size));
    int result = release_pages(is_tracked, size, advise, start, advice);
    if (is_tracked)
        tracker_end_discard((uintptr_t)start, in_pages(size));
    return result;
}

static int hook_shmdt(const void *start) {
    poller_sample();
    return shmdt(start);
}

/* It passes the call on as it is, since the caller may be a library that has replaced munmap. With named
 * parameters the compiler would write to the last one's place on the stack, which most callers do not own. */
__attribute__((no_sanitize("address", "thread"))) static long hook_syscall(long number, ...) {
    long given[6];
    va_list more;
    va_start(more, number);
    for (int index = 0; index < 6; index++)
        given[index] = va_arg(more, long);
    va_end(more);
    if (number == SYS_munmap || number == SYS_mremap ||
        (number == SYS_madvise && given[2] == MADV_DONTNEED)) {
        if ((size_t)given[1] < LARGE_UNMAPPING)
            falling(given[1]);
        else if (is_on())
            poller_sample();
    }
    return syscall(number, given[0], given[1], given[2], given[3], given[4], given[5]);
}

static void add_mapping(void *address, size_t size, Block block, CallSite site, const Block *resized) {
    block.address = (uintptr_t)address;
    block.size = block.weight = in_pages(size);
    tracker_add(block, block.kind == ARENA ? (CallSite){0} : site, resized);
}

INLINE void *map(void *wanted, size_t size, int protection, int flags, int descriptor, off_t offset,
                 bool is_64, CallSite site) {
    /* Without write access it is address space, such as a device's. Huge-page pools are not in RSS. */
    bool is_memory = protection & PROT_WRITE && !(flags & (MAP_STACK | MAP_HUGETLB));
    bool is_of_a_file = !(flags & MAP_ANONYMOUS);
    /* A child's share of a file is read from its page tables, where it counts once for all its users. */
    if (is_memory && is_of_a_file)
        is_memory = flags & MAP_SHARED && is_on() && !following_is_on && file_ends_with_its_users(descriptor);
    BlockKind kind = self.maps_arena         ? ARENA
                     : flags & MAP_SHARED    ? SHARED
                     : flags & MAP_NORESERVE ? POOL
                                             : MAPPING;
    if (kind == ARENA && size < LARGE)
        is_memory = false; /* the small ones hold frames */
    if (is_memory && kind != POOL && !is_of_a_file)
        requesting(size);
    Block replaced; /* measured now, while its pages are there */
    bool replaces = flags & MAP_FIXED && unmapping(wanted, size, &replaced);
    void *address = is_64 ? mmap64(wanted, size, protection, flags, descriptor, offset)
                          : mmap(wanted, size, protection, flags, descriptor, offset);
    if (address != MAP_FAILED && is_memory)
        add_mapping(address, size, (Block){.kind = kind, .is_of_a_file = is_of_a_file}, site, NULL);
    else if (address == MAP_FAILED && replaces)
        tracker_restore(replaced);
    return address;
}

static void *hook_mmap(void *wanted, size_t size, int protection, int flags, int descriptor, off_t offset) {
    return map(wanted, size, protection, flags, descriptor, offset, false, HERE);
}

static void *hook_mmap64(void *wanted, size_t size, int protection, int flags, int descriptor, off_t offset) {
    return map(wanted, size, protection, flags, descriptor, offset, true, HERE);
}

static void *hook_mremap(void *old, size_t old_size, size_t size, int flags, ...) {
    va_list more;
    va_start(more, flags);
    void *wanted = flags & ~MREMAP_MAYMOVE ? va_arg(more, void *) : NULL;
    va_end(more);
    Block removed, replaced;
    bool is_tracked = unmapping(old, old_size, &removed);
    bool replaces = flags & MREMAP_FIXED && unmapping(wanted, size, &replaced);
    void *address = mremap(old, old_size, size, flags, wanted);
    if (replaces && address == MAP_FAILED)
        tracker_restore(replaced);
    if (is_tracked && address == MAP_FAILED)
        tracker_restore(removed);
    else if (is_tracked)
        add_mapping(address, size, (Block){.kind = removed.kind, .is_of_a_file = removed.is_of_a_file}, HERE,
                    &removed);
    return address;
}

void hooks_sample_object(void *address, size_t size) {
    sample(&sampler_of_objects, address, size, (CallSite){0});
}
uint32_t hooks_resized(void) { return self.resized; }
void hooks_mark_arena(bool is_next) { self.maps_arena = is_next; }

/* jemalloc and tcmalloc define these themselves. Each takes up to two more arguments, which are passed on. */
/* clang-format off */
#define NEWS(X) X(_Znwm) X(_Znam) X(_ZnwmRKSt9nothrow_t) X(_ZnamRKSt9nothrow_t) X(_ZnwmSt11align_val_t) \
    X(_ZnamSt11align_val_t) X(_ZnwmSt11align_val_tRKSt9nothrow_t) X(_ZnamSt11align_val_tRKSt9nothrow_t) \
    X(mallocx)
#define DELETES(X) X(_ZdlPv) X(_ZdaPv) X(_ZdlPvm) X(_ZdaPvm) \
    X(_ZdlPvRKSt9nothrow_t) X(_ZdaPvRKSt9nothrow_t) \
    X(_ZdlPvSt11align_val_t) X(_ZdaPvSt11align_val_t) X(_ZdlPvmSt11align_val_t) X(_ZdaPvmSt11align_val_t) \
    X(_ZdlPvSt11align_val_tRKSt9nothrow_t) X(_ZdaPvSt11align_val_tRKSt9nothrow_t) \
    X(dallocx) X(sdallocx) X(free_sized) X(free_aligned_sized)
#define WITH_A_NAME(X) X(malloc) X(calloc) X(realloc) X(reallocarray) X(aligned_alloc) X(memalign) \
    X(valloc) X(posix_memalign) X(free) X(mmap) X(mmap64) X(munmap) X(mremap) X(madvise) X(shmdt) \
    X(syscall) X(dlopen) X(dlsym)
/* clang-format on */

#define INDEX(name) INDEX_OF_##name,
enum {
    WITH_A_NAME(INDEX) NEWS(INDEX) DELETES(INDEX) INDEX(ffi_call) INDEX(report_to_torch) INDEX(register_frame)
};

#define NEW(name) \
    static void *hook_##name(size_t size, uintptr_t second, uintptr_t third) { \
        void *(*original)(size_t, uintptr_t, uintptr_t) = hooks[INDEX_OF_##name].original; \
        requesting(size); \
        return allocated(original(size, second, third), size, HERE, NULL); \
    }
#define DELETE(name) \
    static void hook_##name(void *address, uintptr_t second, uintptr_t third) { \
        void (*original)(void *, uintptr_t, uintptr_t) = hooks[INDEX_OF_##name].original; \
        Block removed; \
        freeing(address, &removed); \
        original(address, second, third); \
    }
NEWS(NEW)
DELETES(DELETE)

/* ctypes calls the addresses that dlsym gave it, and so passes every slot. */
static void hook_ffi_call(void *signature, void *function, void *result, void **arguments) {
    void (*original)(void *, void *, void *, void **) = hooks[INDEX_OF_ffi_call].original;
    for (const Hook *hook = hooks; hook->name != NULL; hook++)
        if (function == hook->original && hook->hook != NULL && hook->binding == STANDARD)
            function = hook->hook;
    original(signature, function, result, arguments);
}

/* torch's device allocators call this for every block, with a negative size for a free. */
static void hook_report_to_torch(void *address, int64_t size, size_t allocated, size_t reserved,
                                 uint16_t device) {
    enum { CUDA = 1, HIP = 6 };
    uint8_t type = (uint8_t)device, index = device >> 8;
    void (*original)(void *, int64_t, size_t, size_t, uint16_t) = hooks[INDEX_OF_report_to_torch].original;
    if ((type == CUDA || type == HIP) && size <= 0)
        devices_taken_back((uintptr_t)address);
    else if (type == CUDA || type == HIP)
        devices_handed_out((DeviceBlock){(uintptr_t)address, (uintptr_t)address, (uint64_t)size,
                                         .memory = GPU_MEMORY, .card = index});
    original(address, size, allocated, reserved, device);
}

/* A JIT compiler tells the unwinder of its code. */
static void hook_register_frame(void *table) {
    void (*original)(void *) = hooks[INDEX_OF_register_frame].original;
    following_note_jit();
    original(table);
}

#define STANDARD_HOOK(name) {#name, STANDARD, (void *)hook_##name, NULL, NULL},
#define ALLOCATORS_HOOK(name) {#name, ALLOCATORS, (void *)hook_##name, NULL, NULL},
/* clang-format off */
Hook hooks[] = {
    WITH_A_NAME(STANDARD_HOOK) NEWS(ALLOCATORS_HOOK) DELETES(ALLOCATORS_HOOK)
    {"ffi_call", ON_SIGHT, (void *)hook_ffi_call, NULL, NULL},
    {"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", ON_SIGHT, (void *)hook_report_to_torch, NULL, NULL},
    {"__register_frame", ON_SIGHT, (void *)hook_register_frame, NULL, NULL},
    {"malloc_usable_size", STANDARD, NULL, NULL, NULL},
    {"dl_iterate_phdr", STANDARD, NULL, NULL, NULL},
    {0},
};
/* clang-format on */
