/* What runs in place of malloc, free, mmap and their kin. */
#ifndef HOSTMEM_HOOKS_H
#define HOSTMEM_HOOKS_H

#include "buffer.h"

/* The bytes of small blocks that were allocated, less those that were freed. */
int64_t hooks_balance(void);

/* For Python's allocator, whose small objects malloc never sees. */
void hooks_sample_object(void *address, size_t size); /* once it has counted down past 0 */
uint32_t hooks_resized(void);                         /* counts this thread's calls of realloc */
void hooks_mark_arena(bool is_next);                  /* this thread's next mapping is an arena */

#endif
