/* The table of live blocks. Hold the table lock, except for `blocks_may_have`. */
#ifndef HOSTMEM_BLOCKS_H
#define HOSTMEM_BLOCKS_H

#include <stdatomic.h>
#include <sys/param.h>

#include "buffer.h"

enum { LARGE = 64 * KiB, MOST_BLOCKS = 1 << 20, FILTER_BITS = 17 };

/* In the order of `BlockKind` in _model/allocations.py. */
typedef enum {
    HEAP,    /* a large block from malloc */
    SAMPLE,  /* a small one, which stands for `weight` bytes */
    OBJECT,  /* the same from Python's allocator for small objects */
    MAPPING, /* anonymous */
    SHARED,  /* with forked children, or through a file that ends with its users */
    ARENA,   /* of Python's allocator; the objects in it stand for it */
    POOL,    /* reserved by a library's own allocator, so whoever mapped it is not who fills it */
} BlockKind;

/* A block whose residency can still rise waits in one of these. */
typedef enum {
    NO_QUEUE,
    YOUNG,   /* a sample that has not outlived the next: most are temporaries, and would only be noise */
    FRESH,   /* never measured */
    PARTIAL, /* of an open window */
    DORMANT, /* of no open window */
    QUEUES,
} Queue;

typedef enum { HOST_MEMORY, GPU_MEMORY, PINNED_MEMORY, MEMORIES } Memory;

/* A block keeps it through realloc. */
typedef struct {
    uint64_t stack;
    uint32_t epoch, slice;
} Birth;

typedef struct {
    uintptr_t address; /* 0 in an unused entry */
    uint64_t size, weight, resident;
    uint64_t filled;    /* so many bytes at the start are known to be resident */
    uint64_t inherited; /* what was resident already when its window resized an older block */
    uint64_t stack;
    Birth birth;
    uint32_t window, row, thread;
    uint32_t position; /* in its queue; in an unused entry, the next unused one */
    uint8_t kind, memory, queue;
    bool is_measured, is_logged, is_reused, is_of_a_file;
    bool is_successor; /* it goes on where a block of the same birth was resized or cut */
} Block;

/* With its memory, as `memory_of` in _model/allocations.py reads it. */
static inline uint32_t whole_kind(const Block *block) { return block->kind + 8u * block->memory; }

static inline bool is_sample(const Block *block) { return block->kind == SAMPLE || block->kind == OBJECT; }
static inline bool is_mapping(const Block *block) { return block->kind >= MAPPING; }

static inline uint64_t overlap(uintptr_t address, uint64_t size, uintptr_t start, uintptr_t end) {
    uintptr_t from = MAX(address, start), to = MIN(address + size, end);
    return to > from ? to - from : 0;
}

/* The part of these resident bytes that the block's own window answers for. */
static inline uint64_t own_share(const Block *block, uint64_t resident) {
    return resident > block->inherited ? resident - block->inherited : 0;
}

/* A filter of bits, so that `free` takes no lock for the blocks that are not in the table. Neighbours share
 * a cache line of it: scattered by a hash, they would cost each `free` a miss. */
extern _Atomic uint64_t blocks_filter[(1 << FILTER_BITS) / 64];
static inline size_t filter_index(uintptr_t address) {
    enum { CLOSEST_BITS = 5, STRETCH_BITS = 16 };
    size_t stretch = ((address >> STRETCH_BITS) * 0x9E3779B97F4A7C15u) >> (64 - FILTER_BITS);
    return (stretch + (address >> CLOSEST_BITS)) % (1 << FILTER_BITS);
}
static inline bool blocks_may_have(uintptr_t address) {
    size_t index = filter_index(address);
    return atomic_load_explicit(&blocks_filter[index / 64], memory_order_relaxed) >> index % 64 & 1;
}

/* Adding moves the blocks. It gives NULL when the table is full. */
Block *blocks_add(Block block);
void blocks_remove(Block *block);
Block *blocks_find(uintptr_t address);                    /* by its start; never a mapping */
Block *blocks_mapping_in(uintptr_t start, uintptr_t end); /* the lowest that overlaps */
Block *blocks_after(Block *block);                        /* all of them, from NULL to NULL */
size_t blocks_count(void);

/* Taking a block out of a queue puts the queue's last one in its position. */
void blocks_enqueue(Block *block, Queue queue);
size_t blocks_queued(Queue queue);
Block *blocks_in_queue(Queue queue, size_t position);

/* `is_intact` is false in a forked child, which must not follow pointers that another thread was changing. */
void blocks_reset(bool is_intact);

#endif
