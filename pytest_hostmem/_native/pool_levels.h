/* The running totals that torch's allocator reports with each block, for each device. They need no lock. */
#ifndef HOSTMEM_POOL_LEVELS_H
#define HOSTMEM_POOL_LEVELS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint64_t live, reserved;
    uint64_t peak; /* the most that was live since the level was last taken */
} PoolLevel;

void pool_levels_note(uint8_t device, uint64_t live, uint64_t reserved);
bool pool_levels_take(uint8_t device, PoolLevel *level); /* false if nothing was noted since the last time */

#endif
