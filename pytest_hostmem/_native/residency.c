#include "residency.h"

#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CHUNK = 2048, WORTH_SKIPPING = 512 }; /* pages */
static const uint64_t PRESENT = 1ull << 63, SWAPPED = 1ull << 62, EXCLUSIVE = 1ull << 56;

static int pagemap = -1;
static bool opens_on_demand;
static uint64_t page;
static uint64_t entries[CHUNK];
static unsigned char present[CHUNK];

static bool ask_mincore(uintptr_t first, size_t pages) {
    return syscall(SYS_mincore, first, pages * page, present) == 0;
}

/* Sets `present` for each page. pread is called by number, since the function is a cancellation point. */
static void look_at(uintptr_t first, size_t pages, bool is_shared) {
    long size = (long)(pages * sizeof *entries);
    if (pagemap < 0 || syscall(SYS_pread64, pagemap, entries, size, first / page * sizeof *entries) != size) {
        if (!ask_mincore(first, pages))
            memset(present, 0, pages);
        return;
    }
    uint64_t wanted = is_shared ? PRESENT : PRESENT | EXCLUSIVE;
    for (size_t index = 0; index < pages; index++)
        present[index] = (entries[index] & wanted) == wanted || (entries[index] & SWAPPED);
}

/* mincore is ten times faster than pagemap over a reservation that nobody has touched. */
static bool is_untouched(uintptr_t first, size_t pages) {
    return ask_mincore(first, pages) && present[0] == 0 && memcmp(present, present + 1, pages - 1) == 0;
}

static Residency look_through(uintptr_t address, uint64_t size, bool is_shared) {
    Residency found = {0};
    uintptr_t end = address + size;
    for (uintptr_t first = address / page * page; first < end; first += CHUNK * page) {
        size_t pages = (end - first + page - 1) / page;
        pages = pages < CHUNK ? pages : CHUNK;
        bool follows_a_gap = first > address && found.filled < first - address;
        if (follows_a_gap && pages >= WORTH_SKIPPING && is_untouched(first, pages))
            continue;
        look_at(first, pages, is_shared);
        for (uintptr_t index = 0, from = first; index < pages; index++, from += page) {
            if (!(present[index] & 1))
                continue;
            uintptr_t low = from < address ? address : from, high = from + page > end ? end : from + page;
            found.resident += high - low;
            if (address + found.filled == low)
                found.filled += high - low;
        }
    }
    return found;
}

static int open_pagemap(void) {
    return (int)syscall(SYS_openat, AT_FDCWD, "/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
}

/* mincore counts pages that were only read, which for a small block is not worth a descriptor. */
Residency residency_of(uintptr_t address, uint64_t size, bool is_shared) {
    if (!opens_on_demand || size < WORTH_SKIPPING * page)
        return look_through(address, size, is_shared);
    pagemap = open_pagemap();
    Residency found = look_through(address, size, is_shared);
    if (pagemap >= 0)
        syscall(SYS_close, pagemap);
    pagemap = -1;
    return found;
}

static bool is_exact_with(int descriptor) {
    static volatile char written;
    page = (uint64_t)sysconf(_SC_PAGESIZE);
    pagemap = descriptor;
    written = 1;
    entries[0] = 0;
    look_at((uintptr_t)&written / page * page, 1, false);
    if (!(entries[0] & EXCLUSIVE))
        pagemap = -1;
    return pagemap >= 0;
}

bool residency_start(int descriptor) {
    opens_on_demand = false;
    if (descriptor != PAGEMAP_ON_DEMAND)
        return is_exact_with(descriptor);
    descriptor = open_pagemap();
    opens_on_demand = is_exact_with(descriptor);
    if (descriptor >= 0)
        syscall(SYS_close, descriptor);
    pagemap = -1;
    return opens_on_demand;
}
