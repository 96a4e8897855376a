#include "devices.h"

#include "following.h"
#include "locks.h"
#include "map.h"
#include "origin.h"
#include "poller.h"
#include "pool_blocks.h"
#include "sampler.h"
#include "tracker.h"

enum { SCALAR = 16 }; /* a pinned block this small is a library's slot for `.item()` and the like */

typedef struct {
    Buffer blocks;
    Map by_key; /* to a block's position, from 1 */
} Table;

typedef struct {
    uint64_t address, handle;
} Mapping;

static Table drivers, pools;
static Buffer mappings;
static DeviceLevels own_levels, *levels = &own_levels; /* a followed process has them in a shared file */
static atomic_bool reads_stacks;
static THREAD_LOCAL bool is_aside, has_new_block;

static DeviceBlock *find(const Table *table, uint64_t key) {
    uint32_t position = key == 0 ? 0 : map_get(&table->by_key, key);
    return position == 0 ? NULL : &ITEMS(table->blocks, DeviceBlock)[position - 1];
}

static void note_highest(DeviceLevel *level) {
    level->most_in_use = MAX(level->most_in_use, level->in_use);
    level->most_held = MAX(level->most_held, level->held);
    if (level->pooled > level->most_pooled) {
        level->most_pooled = level->pooled;
        level->rounding_at_most = level->rounding;
    }
}

typedef enum { ADDED, ENDED, RETRACTED } Move;

/* The highest levels are noted only before a fall, so that a block that proves to be a segment leaves none.
 */
static void move_level(DeviceLevel *level, const DeviceBlock *block, bool is_pooled, Move move) {
    int64_t sign = move == ADDED ? 1 : -1, size = sign * (int64_t)block->size;
    if (move == ENDED)
        note_highest(level);
    level->in_use += block->is_segment || block->is_aside ? 0 : size;
    *(is_pooled ? &level->pooled : block->is_aside ? &level->aside : &level->held) += size;
    level->rounding += sign * (int64_t)block->rounding;
}

static void move_levels(const Table *table, const DeviceBlock *block, Move move) {
    bool is_gpu = block->memory == GPU_MEMORY;
    move_level(is_gpu ? &levels->gpu : &levels->pinned, block, table == &pools, move);
    if (is_gpu && block->card < MOST_CARDS)
        move_level(&levels->cards[block->card], block, table == &pools, move);
    levels->charged += (move == ADDED ? 1 : -1) * (int64_t)block->charged;
}

/* The holder search looks for pointers to this. A handle stands for memory that has no address. */
static uint64_t pointer_to(const Table *table, const DeviceBlock *block) {
    return table == &pools && block->address != 0 ? block->address : block->key;
}

static void take_out(Table *table, DeviceBlock *block) {
    if (block == NULL)
        return;
    move_levels(table, block, ENDED);
    if (block->stack != 0 && !block->is_segment)
        pool_blocks_remove(pointer_to(table, block), true);
    map_remove(&table->by_key, block->key);
    table->blocks.used -= sizeof *block;
    DeviceBlock *first = ITEMS(table->blocks, DeviceBlock), *last = first + COUNT(table->blocks, DeviceBlock);
    if (block != last) {
        *block = *last;
        map_put(&table->by_key, block->key, (uint32_t)(block - first) + 1); /* there is room now */
    }
}

/* `weight`: the bytes that it stands for among those with a stack. */
static void put_in(Table *table, DeviceBlock block, uint64_t weight) {
    take_out(table, find(table, block.key)); /* if its free was missed */
    size_t count = COUNT(table->blocks, DeviceBlock);
    if (!map_put(&table->by_key, block.key, (uint32_t)count + 1) ||
        !buffer_append(&table->blocks, &block, sizeof block)) {
        map_remove(&table->by_key, block.key);
        levels->has_unseen_pool = true;
        return;
    }
    move_levels(table, &block, ADDED);
    if (block.stack != 0)
        pool_blocks_add((Block){.address = pointer_to(table, &block),
                                .size = block.address != 0 ? block.size : sizeof(void *),
                                .weight = weight,
                                .stack = block.stack,
                                .kind = block.size < LARGE ? SAMPLE : HEAP,
                                .memory = block.memory});
}

static bool is_left_out(const DeviceBlock *block) {
    return block->key == 0 || block->size == 0 ||
           (block->memory == PINNED_MEMORY && block->size - block->rounding <= SCALAR);
}

/* 0 if it gets no stack. Reading one for each small block would slow a loop of small kernels. */
static uint64_t weight_of(uint64_t size) {
    static _Atomic uint64_t small_bytes; /* of all threads, or each one's first block would be a sample */
    if (!tracker_is_on && !reads_stacks)
        return 0;
    uint64_t interval = (uint64_t)sampler_finest_interval(); /* a small budget makes it finer */
    if (size >= interval)
        return size;
    uint64_t start = atomic_fetch_add(&small_bytes, size), weight = 0;
    /* One byte of each stretch is chosen, out of step with a loop. */
    for (uint64_t stretch = start / interval; stretch * interval < start + size; stretch++)
        weight += stretch * interval + mix(mix(1, stretch), 1) % interval - start < size ? interval : 0;
    return weight;
}

void devices_allocated(DeviceBlock block, CallSite site) {
    following_keep_up();
    if (is_left_out(&block))
        return;
    uint64_t weight = is_aside ? 0 : weight_of(block.size);
    NativeStack native = {0};
    if (weight > 0 && !following_is_on) /* the test's process could not name a child's functions */
        native_frames_unwind(site, false, &native);
    if (!tables_lock())
        return;
    block.is_aside = is_aside;
    block.stack = weight > 0 ? origin_of_caller(&native, true) : 0;
    put_in(&drivers, block, weight);
    has_new_block = true;
    tables_unlock();
    if (block.charged >= MiB || (block.memory == PINNED_MEMORY && block.size >= MiB))
        poller_wake(); /* for the timeline */
}

static void end_reference(uint64_t key) {
    DeviceBlock *block = find(&drivers, key);
    if (block != NULL && block->references > 0)
        block->references--;
    else
        take_out(&drivers, block);
}

void devices_freed(uint64_t key) {
    if (!tables_lock())
        return;
    int64_t before = levels->charged + levels->pinned.held;
    end_reference(key);
    bool has_fallen = before - levels->charged - levels->pinned.held >= MiB;
    tables_unlock();
    if (has_fallen)
        poller_wake();
}

void devices_retained(uint64_t handle) {
    if (!tables_lock())
        return;
    DeviceBlock *block = find(&drivers, handle);
    if (block != NULL)
        block->references++;
    tables_unlock();
}

void devices_mapped(uint64_t handle, uint64_t address) {
    if (!tables_lock())
        return;
    DeviceBlock *block = find(&drivers, handle); /* another process's is not there */
    if (block != NULL && buffer_append(&mappings, &(Mapping){address, handle}, sizeof(Mapping))) {
        block->references++;
        block->address = address;
    }
    tables_unlock();
}

/* One call can cover several mappings. */
void devices_unmapped(uint64_t start, uint64_t size) {
    if (!tables_lock())
        return;
    for (size_t index = COUNT(mappings, Mapping); index-- > 0;) {
        Mapping *mapping = &ITEMS(mappings, Mapping)[index];
        if (mapping->address - start < size) {
            end_reference(mapping->handle);
            mappings.used -= sizeof *mapping;
            *mapping = ITEMS(mappings, Mapping)[COUNT(mappings, Mapping)];
        }
    }
    tables_unlock();
}

void devices_context_ended(uint64_t context) {
    if (context == 0 || !tables_lock())
        return;
    for (size_t index = COUNT(drivers.blocks, DeviceBlock); index-- > 0;)
        if (ITEMS(drivers.blocks, DeviceBlock)[index].context == context)
            take_out(&drivers, &ITEMS(drivers.blocks, DeviceBlock)[index]);
    tables_unlock();
}

/* The next after `block` that has a part of that range. Begin with NULL. */
static DeviceBlock *beneath(DeviceBlock *block, uint64_t start, uint64_t size) {
    for (size_t index = block == NULL ? 0 : (size_t)(block - ITEMS(drivers.blocks, DeviceBlock)) + 1;
         index < COUNT(drivers.blocks, DeviceBlock); index++) {
        block = &ITEMS(drivers.blocks, DeviceBlock)[index];
        if (block->address != 0 && overlap(block->address, block->size, start, start + size) > 0)
            return block;
    }
    return NULL;
}

/* A pool takes a segment in the thread that needs it, and hands out a part at once. */
static void find_segments(const DeviceBlock *pooled) {
    for (DeviceBlock *block = NULL; (block = beneath(block, pooled->address, pooled->size)) != NULL;) {
        if (block->is_segment)
            continue;
        move_levels(&drivers, block, RETRACTED);
        if (block->stack != 0)
            pool_blocks_remove(block->key, false);
        block->is_segment = true;
        levels->segments++;
        move_levels(&drivers, block, ADDED);
    }
}

void devices_handed_out(DeviceBlock block) {
    following_keep_up();
    bool is_counted = !is_aside && !is_left_out(&block);
    uint64_t weight = is_counted ? weight_of(block.size) : 0;
    if (!tables_lock())
        return;
    if (has_new_block)
        find_segments(&block);
    has_new_block = false;
    block.stack = weight > 0 ? origin_of_caller(NULL, false) : 0;
    if (is_counted)
        put_in(&pools, block, weight);
    tables_unlock();
}

void devices_reserved_by(uint64_t key, uint64_t within, uint64_t size) {
    if (!tables_lock())
        return;
    const DeviceBlock *segment = beneath(NULL, within, 1);
    if (segment != NULL && size > 0)
        put_in(&pools,
               (DeviceBlock){key, .size = size, .stack = segment->stack, .memory = segment->memory,
                             .card = segment->card},
               size);
    tables_unlock();
}

void devices_taken_back(uint64_t key) {
    if (tables_lock()) {
        take_out(&pools, find(&pools, key));
        tables_unlock();
    }
}

DeviceBlock devices_block_at(uint64_t address) {
    if (!tables_lock())
        return (DeviceBlock){0};
    const DeviceBlock *found = find(&drivers, address);
    DeviceBlock block = found == NULL ? (DeviceBlock){0} : *found;
    tables_unlock();
    return block;
}

bool devices_set_aside(bool is_wanted) {
    bool was_aside = is_aside;
    is_aside = is_wanted;
    return was_aside;
}

void devices_note_start(void) {
    if (!tables_lock())
        return;
    levels->has_driver_events = true;
    DeviceLevels *shared =
        following_is_on && levels == &own_levels ? following_share(".card", levels, sizeof *levels) : NULL;
    levels = shared == NULL ? levels : shared;
    tables_unlock();
}

void devices_note_unseen_pool(void) {
    if (tables_lock()) {
        levels->has_unseen_pool = true;
        tables_unlock();
    }
}

void devices_read_stacks(bool is_wanted) { reads_stacks = is_wanted; }

static void restart(DeviceLevel *level) {
    level->most_in_use = level->in_use;
    level->most_held = level->held;
    level->most_pooled = level->pooled;
    level->rounding_at_most = level->rounding;
}

bool devices_read(DeviceLevels *into, bool restarts) {
    if (!tables_lock())
        return false;
    *into = *levels;
    DeviceLevel *copies[] = {&into->gpu, &into->pinned}, *originals[] = {&levels->gpu, &levels->pinned};
    for (size_t index = 0; index < 2 + MOST_CARDS; index++) {
        note_highest(index < 2 ? copies[index] : &into->cards[index - 2]);
        if (restarts)
            restart(index < 2 ? originals[index] : &levels->cards[index - 2]);
    }
    tables_unlock();
    return true;
}

void devices_forget(void) {
    drivers = pools = (Table){0};
    mappings = (Buffer){0};
    own_levels = (DeviceLevels){.has_unseen_pool = levels->has_unseen_pool};
    levels = &own_levels;
}
