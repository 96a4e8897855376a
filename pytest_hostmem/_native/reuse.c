#include "reuse.h"

#include <string.h>
#include <sys/resource.h>

#include "locks.h"

/* Asking about a larger block costs little beside filling it, and other allocators give those back at once.
 */
enum { RANGES = 4, LARGEST = 2 * MiB };

static THREAD_LOCAL struct {
    uintptr_t starts[RANGES];
    uint32_t sizes[RANGES];
    uint32_t faults, window, next;
} freed;

static void forget(void) { memset(freed.sizes, 0, sizeof freed.sizes); }

static bool is_known(const Block *block) {
    if (block->window != freed.window) { /* the heap may have been trimmed in between */
        freed.window = block->window;
        forget();
    }
    for (int index = 0; index < RANGES; index++)
        if (block->address >= freed.starts[index] &&
            block->address + block->size <= freed.starts[index] + freed.sizes[index])
            return true;
    return false;
}

void reuse_note_freed(const Block *block) {
    if (block->kind == HEAP && block->size <= LARGEST && block->filled == block->size && !is_known(block)) {
        uint32_t index = freed.next++ % RANGES;
        freed.starts[index] = block->address;
        freed.sizes[index] = (uint32_t)block->size;
    }
}

bool reuse_covers(const Block *block) {
    return block->kind == HEAP && block->window != 0 && is_known(block) && !reuse_has_faulted();
}

bool reuse_has_faulted(void) {
    struct rusage usage;
    if (getrusage(RUSAGE_THREAD, &usage) != 0)
        usage.ru_minflt = 0;
    bool has_faulted = usage.ru_minflt == 0 || (uint32_t)usage.ru_minflt != freed.faults; /* 0: not counted */
    freed.faults = (uint32_t)usage.ru_minflt;
    if (has_faulted)
        forget();
    return has_faulted;
}
