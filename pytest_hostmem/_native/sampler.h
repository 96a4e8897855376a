/* Chooses the small blocks that are tracked: one in each interval of bytes, which stands for them all. */
#ifndef HOSTMEM_SAMPLER_H
#define HOSTMEM_SAMPLER_H

#include "buffer.h"
#include "locks.h"

typedef struct {
    int64_t until_sample, interval;
} Sampler;

extern THREAD_LOCAL Sampler sampler_of_blocks;
extern Sampler sampler_of_objects; /* for Python's allocator; the GIL guards it */

uint32_t sampler_meet_thread(void); /* before its first sample; gives a random number */

/* The bytes that a block stands for, once it has taken `until_sample` below 0. It may be none. */
uint64_t sampler_weigh(Sampler *sampler, size_t size);

void sampler_restart(void); /* at the finest interval */
/* Up to LARGE, which it is at first. In a warm-up, many samples make it double all the way back to that. */
void sampler_set_interval(int64_t finest, bool is_warmup);
int64_t sampler_finest_interval(void);

#endif
