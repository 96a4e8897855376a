#include "blocks.h"

#include <string.h>

#include "map.h"

_Atomic uint64_t blocks_filter[(1 << FILTER_BITS) / 64];
static uint8_t filter_counts[1 << FILTER_BITS]; /* of the blocks behind each bit */

/* Blocks are numbered from 1. */
static struct Table {
    Buffer blocks;
    uint32_t first_unused;
    Map by_address;
    Buffer
        mappings; /* numbers in the order of their addresses, since any part of a mapping can be unmapped */
    Buffer queues[QUEUES];
} table;

static Block *numbered(uint32_t number) {
    return number == 0 ? NULL : &ITEMS(table.blocks, Block)[number - 1];
}
static uint32_t number_of(const Block *block) { return (uint32_t)(block - ITEMS(table.blocks, Block)) + 1; }

/* A counter that has reached its top stays there. */
static void count_in_filter(uintptr_t address, int change) {
    size_t index = filter_index(address);
    if (filter_counts[index] != UINT8_MAX)
        filter_counts[index] = (uint8_t)(filter_counts[index] + change);
    _Atomic uint64_t *word = &blocks_filter[index / 64];
    uint64_t bit = 1ull << index % 64, others = atomic_load_explicit(word, memory_order_relaxed) & ~bit;
    atomic_store_explicit(word, filter_counts[index] != 0 ? others | bit : others, memory_order_relaxed);
}

/* The position of the first mapping that ends after the address. */
static size_t mapping_position(uintptr_t address) {
    size_t low = 0, high = COUNT(table.mappings, uint32_t);
    while (low < high) {
        size_t middle = (low + high) / 2;
        const Block *block = numbered(ITEMS(table.mappings, uint32_t)[middle]);
        if (block->address + block->size > address)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static bool index_block(const Block *block, uint32_t number) {
    if (!is_mapping(block)) {
        if (!map_put(&table.by_address, block->address, number))
            return false;
        count_in_filter(block->address, 1);
        return true;
    }
    size_t position = mapping_position(block->address), later = COUNT(table.mappings, uint32_t) - position;
    if (buffer_extend(&table.mappings, sizeof number) == NULL)
        return false;
    uint32_t *place = ITEMS(table.mappings, uint32_t) + position;
    memmove(place + 1, place, later * sizeof number);
    *place = number;
    return true;
}

Block *blocks_add(Block block) {
    if (table.first_unused == 0) {
        if (COUNT(table.blocks, Block) == MOST_BLOCKS || buffer_extend(&table.blocks, sizeof block) == NULL)
            return NULL;
        table.first_unused = (uint32_t)COUNT(table.blocks, Block);
    }
    if (!index_block(&block, table.first_unused))
        return NULL;
    Block *entry = numbered(table.first_unused);
    table.first_unused = entry->position;
    *entry = block;
    entry->queue = NO_QUEUE;
    return entry;
}

void blocks_remove(Block *block) {
    blocks_enqueue(block, NO_QUEUE);
    if (is_mapping(block)) {
        size_t position = mapping_position(block->address);
        uint32_t *place = ITEMS(table.mappings, uint32_t) + position;
        table.mappings.used -= sizeof *place;
        memmove(place, place + 1, table.mappings.used - position * sizeof *place);
    } else {
        map_remove(&table.by_address, block->address);
        count_in_filter(block->address, -1);
    }
    *block = (Block){.position = table.first_unused};
    table.first_unused = number_of(block);
}

Block *blocks_find(uintptr_t address) { return numbered(map_get(&table.by_address, address)); }

Block *blocks_mapping_in(uintptr_t start, uintptr_t end) {
    size_t position = mapping_position(start);
    if (position == COUNT(table.mappings, uint32_t))
        return NULL;
    Block *block = numbered(ITEMS(table.mappings, uint32_t)[position]);
    return block->address < end ? block : NULL;
}

Block *blocks_after(Block *block) {
    for (uint32_t number = block == NULL ? 1 : number_of(block) + 1; number <= COUNT(table.blocks, Block);
         number++)
        if (numbered(number)->address != 0)
            return numbered(number);
    return NULL;
}

size_t blocks_count(void) { return table.by_address.count + COUNT(table.mappings, uint32_t); }

void blocks_enqueue(Block *block, Queue queue) {
    if (block->queue == queue)
        return;
    if (block->queue != NO_QUEUE) {
        Block *last = blocks_in_queue(block->queue, blocks_queued(block->queue) - 1);
        ITEMS(table.queues[block->queue], uint32_t)[block->position] = number_of(last);
        last->position = block->position;
        table.queues[block->queue].used -= sizeof(uint32_t);
    }
    uint32_t number = number_of(block);
    block->position = (uint32_t)blocks_queued(queue);
    bool is_queued = queue != NO_QUEUE && buffer_append(&table.queues[queue], &number, sizeof number);
    block->queue = is_queued ? queue : NO_QUEUE;
}

size_t blocks_queued(Queue queue) { return COUNT(table.queues[queue], uint32_t); }

Block *blocks_in_queue(Queue queue, size_t position) {
    return numbered(ITEMS(table.queues[queue], uint32_t)[position]);
}

void blocks_reset(bool is_intact) {
    if (is_intact) {
        buffer_release(&table.blocks);
        buffer_release(&table.mappings);
        map_release(&table.by_address);
        for (Queue queue = 0; queue < QUEUES; queue++)
            buffer_release(&table.queues[queue]);
    }
    table = (struct Table){0};
    /* A forked child keeps the parent's counts, which only cost a look-up, and saves copying their pages. */
    if (!is_intact)
        return;
    memset(filter_counts, 0, sizeof filter_counts);
    for (size_t index = 0; index < sizeof blocks_filter / sizeof *blocks_filter; index++)
        atomic_store_explicit(&blocks_filter[index], 0, memory_order_relaxed);
}
