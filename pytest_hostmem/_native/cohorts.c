#include "cohorts.h"

#include "map.h"
#include "piles.h"
#include "stacks.h"
#include "windows.h"

/* A change whose blocks have all gone again makes way, so only survivors and older blocks can fill it. */
enum { MOST_CHANGES = 1 << 18 };

static struct Table {
    Buffer changes;
    Map positions; /* from 1 */
    uint64_t dropped;
} table;

static uint64_t key_of(const Change *change) {
    return mix(mix(change->stack, (uint64_t)change->born << 32 | change->at),
               (uint64_t)change->slice << 32 | change->kind) |
           1;
}

static void remove_change(Change *change) {
    map_remove(&table.positions, key_of(change));
    table.changes.used -= sizeof *change;
    Change *last = ITEMS(table.changes, Change) + COUNT(table.changes, Change);
    if (change != last) {
        *change = *last;
        map_put(&table.positions, key_of(change), (uint32_t)(change - ITEMS(table.changes, Change)) + 1);
    }
}

static void note(const Block *block, uint32_t at, int blocks, int64_t bytes) {
    if (block->kind == ARENA) /* the objects in it are sampled */
        return;
    piles_note(block, blocks, bytes);
    Change new = {
        block->birth.stack, block->birth.epoch, at, at == block->birth.epoch ? block->birth.slice : 0,
        whole_kind(block),  .made = 0};
    size_t count = COUNT(table.changes, Change);
    uint32_t position = map_get(&table.positions, key_of(&new));
    if (position == 0 && count < MOST_CHANGES &&
        map_put(&table.positions, key_of(&new), (uint32_t)count + 1)) {
        if (buffer_append(&table.changes, &new, sizeof new))
            position = (uint32_t)count + 1;
        else
            map_remove(&table.positions, key_of(&new));
    }
    if (position == 0) {
        table.dropped++;
        return;
    }
    Change *change = &ITEMS(table.changes, Change)[position - 1];
    change->made += blocks > 0;
    change->blocks += blocks;
    change->bytes += bytes;
    bool is_resized = change->made > 0 && change->born != at; /* it may be filled in a moment */
    if (change->blocks == 0 && change->bytes == 0 && !is_resized)
        remove_change(change);
}

/* Measuring can come an epoch late. A resized block keeps its birth, so what it gains is of the present. */
void cohorts_note_birth(const Block *block, uint64_t resident) {
    note(block, block->is_successor ? windows_epoch() : block->birth.epoch, 1, (int64_t)resident);
}

void cohorts_note_change(const Block *block, int64_t resident) { note(block, windows_epoch(), 0, resident); }

void cohorts_note_death(const Block *block) { note(block, windows_epoch(), -1, -(int64_t)block->resident); }

bool cohorts_take(Buffer *changes) {
    if (table.changes.used > 0 && !buffer_append(changes, table.changes.bytes, table.changes.used))
        return false;
    while (table.changes.used > 0)
        remove_change(ITEMS(table.changes, Change) + COUNT(table.changes, Change) - 1);
    return true;
}

uint64_t cohorts_dropped(void) { return table.dropped; }

void cohorts_keep_stacks(void) {
    for (size_t index = 0; index < COUNT(table.changes, Change); index++)
        stacks_keep(ITEMS(table.changes, Change)[index].stack);
}

void cohorts_reset(bool is_intact) {
    if (is_intact) {
        buffer_release(&table.changes);
        map_release(&table.positions);
    }
    table = (struct Table){0};
}
