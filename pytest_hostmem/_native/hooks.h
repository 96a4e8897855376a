/* What runs in place of malloc, free, mmap and their kin. */
#ifndef HOSTMEM_HOOKS_H
#define HOSTMEM_HOOKS_H

#include "buffer.h"

/* The bytes of small blocks that were allocated, less those that were freed. */
int64_t hooks_balance(void);
void hooks_restart_sampling(void); /* at the finest interval */

/* For Python's allocator, whose small objects malloc never sees. */
void hooks_object_allocated(void *address, size_t size);
void hooks_object_freed(void *address);
void hooks_mark_arena(bool is_next);        /* this thread's next mapping is an arena */
void hooks_ignore_arenas(bool are_ignored); /* while the objects in them are sampled */

#endif
