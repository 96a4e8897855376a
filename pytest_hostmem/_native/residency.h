/* How much of a range of addresses is memory. Hold the table lock. */
#ifndef HOSTMEM_RESIDENCY_H
#define HOSTMEM_RESIDENCY_H

#include "buffer.h"

enum { PAGEMAP_ON_DEMAND = -2 }; /* in the place of its descriptor, for a process that may keep none */

typedef struct {
    uint64_t resident;
    uint64_t filled; /* the part of `resident` that lies unbroken at the start */
} Residency;

/* Takes a descriptor of /proc/self/pagemap, or -1. Returns whether it tells written pages from the others:
 * mincore alone also counts the page of zeros, which stands in for whatever was only read. */
bool residency_start(int pagemap);

/* `is_shared`: pages count although another process maps them too. */
Residency residency_of(uintptr_t address, uint64_t size, bool is_shared);

#endif
