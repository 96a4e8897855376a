/* The one ledger of GPU and pinned memory: what the driver has given, and what pools have handed out of that.
 *
 * A block of the driver's is in use until a pool hands out a part of it. From then on it is a segment, and
 * only the pool's blocks are in use. Those that are in use also go to pool_blocks.h, for their stacks.
 * Each function takes the table lock itself.
 */
#ifndef HOSTMEM_DEVICES_H
#define HOSTMEM_DEVICES_H

#include "blocks.h"
#include "frames.h"

enum { MOST_CARDS = 16 };

typedef struct {
    uint64_t key;     /* what its free will name: its address, a handle, or an object that owns it */
    uint64_t address; /* 0 while it has none */
    uint64_t size;
    uint64_t rounding; /* the part of the size that nobody asked for */
    uint64_t charged;  /* what NVML counts for it */
    uint64_t context;  /* it ends with this one; 0 if it outlives any */
    uint64_t stack;
    uint32_t references; /* beyond the first, of a handle */
    uint8_t memory, card;
    bool is_segment, is_aside;
} DeviceBlock;

/* The next two layouts are read by _host/device_levels.py. */
typedef struct {
    int64_t in_use, pooled, rounding; /* each is a part of the one before */
    int64_t held;                     /* of the driver's, with the pools' free cache */
    int64_t aside;                    /* of the driver's too, and taken ahead of any use */
    int64_t most_in_use, most_held, most_pooled, rounding_at_most;
} DeviceLevel;

typedef struct {
    int64_t has_driver_events; /* the driver was started through our wrappers */
    int64_t has_unseen_pool;
    int64_t charged;
    int64_t segments; /* how many there have ever been */
    DeviceLevel gpu, pinned, cards[MOST_CARDS];
} DeviceLevels;

void devices_allocated(DeviceBlock block, CallSite site);
void devices_freed(uint64_t key); /* or one reference to it has ended */
void devices_retained(uint64_t handle);
void devices_mapped(uint64_t handle, uint64_t address);
void devices_unmapped(uint64_t start, uint64_t size);
void devices_context_ended(uint64_t context);

void devices_handed_out(DeviceBlock block); /* by a pool */
void devices_taken_back(uint64_t key);
/* Free bytes of a pool that cannot go back while the object at `key` lives. They get the stack of the segment
 * at `within`. */
void devices_reserved_by(uint64_t key, uint64_t within, uint64_t size);
DeviceBlock devices_block_at(uint64_t address); /* the driver's that starts there, or all zeros */

/* Meanwhile this thread takes a library's scratch space, or a pool's reserve. Returns the state before. */
bool devices_set_aside(bool is_wanted);
static inline void devices_restore_aside(const bool *before) { devices_set_aside(*before); }
/* A C++ exception ends it too. */
#define SET_ASIDE_UNTIL_RETURN \
    __attribute__((cleanup(devices_restore_aside), unused)) bool was_aside = devices_set_aside(true)

void devices_note_start(void);
void devices_note_unseen_pool(void);
void devices_read_stacks(bool is_wanted); /* also while the tracker is off */

/* `restarts` the highest levels from the present ones. False in a forked child. */
bool devices_read(DeviceLevels *into, bool restarts);

void devices_forget(void); /* in a forked child, with the table lock */

#endif
