/* The births and deaths of blocks, summed by stack and epoch until Python takes them. Hold the table lock. */
#ifndef HOSTMEM_COHORTS_H
#define HOSTMEM_COHORTS_H

#include "blocks.h"

/* What happened in the epoch `at` to the blocks that one stack made in the epoch `born`. The layout is read
 * by _host/tracker.py. */
typedef struct {
    uint64_t stack;
    uint32_t born, at, slice; /* the slice is that of their birth, or 0 once its epoch is over */
    uint32_t kind;
    int64_t made;   /* how many blocks were allocated or resized */
    int64_t blocks; /* less those that were freed */
    int64_t bytes;  /* resident */
} Change;

void cohorts_note_birth(const Block *block, uint64_t resident); /* once it has been measured */
void cohorts_note_change(const Block *block, int64_t resident);
void cohorts_note_death(const Block *block);

/* Moves those that did not cancel out to `changes`. False if it had no room, and then nothing is lost. */
bool cohorts_take(Buffer *changes);
uint64_t cohorts_dropped(void);     /* the births and deaths for which there was no room */
void cohorts_keep_stacks(void);     /* as `stacks_collect` asks */
void cohorts_reset(bool is_intact); /* as `blocks_reset` */

#endif
