#include "pool_blocks.h"

#include <string.h>

#include "cohorts.h"
#include "following.h"
#include "locks.h"
#include "piles.h"
#include "windows.h"

enum { MOST_WINDOWS = 16 };

typedef struct {
    Ledger gpu, pinned; /* an unused window's have the number 0 */
} Window;

static Buffer blocks;
static Map by_address; /* to a block's position, from 1 */
static Window windows[MOST_WINDOWS];
static _Atomic uint32_t current;
static uint32_t windows_so_far;

static Window *numbered(uint32_t number) {
    for (Window *window = windows; window < windows + MOST_WINDOWS; window++)
        if (window->gpu.number == number)
            return window;
    return NULL;
}

Ledger *pool_blocks_ledger(uint32_t number, Memory memory) {
    Window *window = number == 0 ? NULL : numbered(number);
    return window == NULL ? NULL : memory == GPU_MEMORY ? &window->gpu : &window->pinned;
}

const Block *pool_blocks_all(size_t *count) {
    *count = COUNT(blocks, Block);
    return ITEMS(blocks, Block);
}

void pool_blocks_remove(uintptr_t address, bool was_in_use) {
    uint32_t position = map_get(&by_address, address);
    if (position == 0)
        return;
    Block *block = &ITEMS(blocks, Block)[position - 1];
    Ledger *ledger = pool_blocks_ledger(block->window, block->memory);
    if (ledger != NULL)
        (was_in_use ? ledger_remove : ledger_retract)(ledger, block);
    cohorts_note_death(block);
    blocks.used -= sizeof *block;
    *block = ITEMS(blocks, Block)[COUNT(blocks, Block)];
    map_remove(&by_address, address);
    if (block->address != address)
        map_put(&by_address, block->address, position); /* there is room now */
}

void pool_blocks_add(Block block) {
    pool_blocks_remove(block.address, true); /* one pool may take its segments from another */
    block.window = current;
    block.birth = (Birth){block.stack, windows_epoch(), piles_slice()};
    Ledger *ledger = pool_blocks_ledger(block.window, block.memory);
    size_t count = COUNT(blocks, Block);
    if (count >= MOST_BLOCKS || !map_put(&by_address, block.address, (uint32_t)count + 1) ||
        buffer_extend(&blocks, sizeof block) == NULL) {
        map_remove(&by_address, block.address);
        if (ledger != NULL)
            ledger->dropped_blocks++;
        return;
    }
    if (ledger != NULL && ledger_add(ledger, &block, false))
        ledger_set_resident(ledger, &block, block.weight);
    else
        block.window = 0;
    block.resident = block.weight;
    ITEMS(blocks, Block)[count] = block;
    cohorts_note_birth(&block, block.resident);
    if (following_is_on)
        following_note_added(&block);
}

uint32_t pool_blocks_open(void) {
    if (!tables_lock())
        return 0;
    Window *unused = numbered(0);
    uint32_t number = current = unused == NULL ? 0 : ++windows_so_far;
    if (unused != NULL) {
        ledger_open(&unused->gpu, number, false);
        ledger_open(&unused->pinned, number, false);
    }
    tables_unlock();
    return number;
}

uint32_t pool_blocks_windows_so_far(void) { return windows_so_far; }
void pool_blocks_switch(uint32_t window) { current = window; }

void pool_blocks_close(uint32_t number) {
    if (!tables_lock())
        return;
    Window *window = number == 0 ? NULL : numbered(number);
    if (window != NULL) {
        ledger_close(&window->gpu);
        ledger_close(&window->pinned);
    }
    current = current == number ? 0 : current;
    tables_unlock();
}

void pool_blocks_forget(void) {
    blocks = (Buffer){0};
    by_address = (Map){0};
    memset(windows, 0, sizeof windows);
    current = 0;
}
