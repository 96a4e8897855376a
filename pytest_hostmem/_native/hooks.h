/* What runs in place of malloc, free, mmap and their kin. */
#ifndef HOSTMEM_HOOKS_H
#define HOSTMEM_HOOKS_H

#include "buffer.h"

/* The bytes of small blocks that were allocated, less those that were freed. */
int64_t hooks_balance(void);

/* One small block is sampled in each interval of bytes, and stands for them all. */
typedef struct {
    int64_t until_sample, interval;
} Sampler;

void hooks_restart_sampling(void); /* at the finest interval */
/* Up to LARGE, which it is at first. In a warm-up, many samples make it double all the way back to that. */
void hooks_sample_every(int64_t finest, bool is_warmup);
int64_t hooks_finest_interval(void);

/* For Python's allocator, whose small objects malloc never sees. */
extern Sampler hooks_objects;                         /* the GIL guards it */
void hooks_sample_object(void *address, size_t size); /* once it has counted down past 0 */
uint32_t hooks_resized(void);                         /* counts this thread's calls of realloc */
void hooks_mark_arena(bool is_next);                  /* this thread's next mapping is an arena */

#endif
