#include "pool_blocks.h"

#include "cohorts.h"
#include "following.h"
#include "locks.h"
#include "origin.h"
#include "piles.h"
#include "windows.h"

enum { MOST_WINDOWS = 16, SAMPLED_EVERY = LARGE };

static Buffer blocks;
static Map by_address; /* to a block's position, from 1 */
static Ledger ledgers[MOST_WINDOWS];
static _Atomic uint32_t current;
static uint32_t windows_so_far;
static THREAD_LOCAL int32_t until_sample;
static THREAD_LOCAL uint64_t samples;

Ledger *pool_blocks_ledger(uint32_t window) {
    for (Ledger *ledger = ledgers; window != 0 && ledger < ledgers + MOST_WINDOWS; ledger++)
        if (ledger->number == window)
            return ledger;
    return NULL;
}

const Block *pool_blocks_all(size_t *count) {
    *count = COUNT(blocks, Block);
    return ITEMS(blocks, Block);
}

static void take_out(uintptr_t address) {
    uint32_t position = map_get(&by_address, address);
    if (position == 0)
        return;
    Block *block = &ITEMS(blocks, Block)[position - 1];
    Ledger *ledger = pool_blocks_ledger(block->window);
    if (ledger != NULL)
        ledger_remove(ledger, block);
    cohorts_note_death(block);
    blocks.used -= sizeof *block;
    *block = ITEMS(blocks, Block)[COUNT(blocks, Block)];
    map_remove(&by_address, address);
    if (block->address != address)
        map_put(&by_address, block->address, position); /* there is room now */
}

void pool_blocks_allocated(uintptr_t address, size_t size) {
    following_keep_up();
    Block block = {.address = address, .size = size, .weight = size, .kind = HEAP, .window = current};
    if (size < LARGE) { /* reading a stack for each would slow a loop of small kernels */
        if ((until_sample -= (int32_t)size) >= 0)
            return;
        for (block.weight = 0; until_sample < 0; block.weight += SAMPLED_EVERY) /* out of step with a loop */
            until_sample += SAMPLED_EVERY / 2 + (int32_t)(mix(1, ++samples) % SAMPLED_EVERY);
        block.kind = SAMPLE;
    }
    if (address == 0 || !tables_lock())
        return;
    take_out(address); /* if its free was missed */
    block.stack = origin_of_caller(NULL, false);
    block.birth = (Birth){block.stack, windows_epoch(), piles_slice()};
    block.is_on_device = true;
    Ledger *ledger = pool_blocks_ledger(block.window);
    size_t count = COUNT(blocks, Block);
    if (count < MOST_BLOCKS && map_put(&by_address, address, (uint32_t)count + 1) &&
        buffer_extend(&blocks, sizeof block) != NULL) {
        if (ledger != NULL && ledger_add(ledger, &block, false))
            ledger_set_resident(ledger, &block, block.weight);
        else
            block.window = 0;
        block.resident = block.weight;
        ITEMS(blocks, Block)[count] = block;
        cohorts_note_birth(&block, block.resident);
        if (following_is_on)
            following_note_added(&block);
    } else {
        map_remove(&by_address, address);
        if (ledger != NULL)
            ledger->dropped_blocks++;
    }
    tables_unlock();
}

void pool_blocks_freed(uintptr_t address) {
    if (address != 0 && tables_lock()) {
        take_out(address);
        tables_unlock();
    }
}

uint32_t pool_blocks_open(void) {
    if (!tables_lock())
        return 0;
    current = 0;
    for (Ledger *ledger = ledgers; current == 0 && ledger < ledgers + MOST_WINDOWS; ledger++)
        if (ledger->number == 0)
            ledger_open(ledger, current = ++windows_so_far, false);
    tables_unlock();
    return current;
}

uint32_t pool_blocks_windows_so_far(void) { return windows_so_far; }
void pool_blocks_switch(uint32_t window) { current = window; }

void pool_blocks_close(uint32_t window) {
    if (!tables_lock())
        return;
    Ledger *ledger = pool_blocks_ledger(window);
    if (ledger != NULL)
        ledger_close(ledger);
    current = current == window ? 0 : current;
    tables_unlock();
}

void pool_blocks_forget(void) {
    blocks = (Buffer){0};
    by_address = (Map){0};
    for (Ledger *ledger = ledgers; ledger < ledgers + MOST_WINDOWS; ledger++)
        *ledger = (Ledger){0};
    current = 0;
}
