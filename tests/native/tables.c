/* Seeded random operations on the block table and the ledger, each against a naive model. */
#include <string.h>

#include "check.h"
#include "ledger.h"

enum { SLOTS = 600, STACKS = 5, PAGE = 4096 };

static uint64_t state;
static uint64_t below(uint64_t limit) { return (state = mix(state, 0x5bd1e995)) % limit; }

/* The model: slot n is the block at address_of(n), or nothing. Odd slots are mappings. */
static Block model[SLOTS];
static uintptr_t address_of(size_t slot) { return (slot + 1) * 16 * PAGE; }

static Block *in_table(size_t slot) {
    return slot % 2 ? blocks_mapping_in(address_of(slot), address_of(slot) + 1)
                    : blocks_find(address_of(slot));
}

static void compare_table(void) {
    size_t count = 0, listed = 0, queued[QUEUES] = {0};
    for (size_t slot = 0; slot < SLOTS; slot++) {
        const Block *block = in_table(slot);
        CHECK((block != NULL) == (model[slot].address != 0));
        if (block == NULL)
            continue;
        CHECK(block->address == model[slot].address && block->size == model[slot].size);
        CHECK(is_mapping(block) || blocks_may_have(block->address));
        CHECK(block->queue == model[slot].queue);
        CHECK(block->queue == NO_QUEUE || blocks_in_queue(block->queue, block->position) == block);
        queued[block->queue]++;
        count++;
    }
    for (Block *block = blocks_after(NULL); block != NULL; block = blocks_after(block))
        listed++;
    CHECK(count == blocks_count() && count == listed);
    for (Queue queue = YOUNG; queue < QUEUES; queue++)
        CHECK(queued[queue] == blocks_queued(queue));

    uintptr_t start = below(address_of(SLOTS)), end = start + 1 + below(80 * PAGE), lowest = 0;
    for (size_t slot = 1; slot < SLOTS && lowest == 0; slot += 2)
        if (model[slot].address != 0 && model[slot].address < end &&
            model[slot].address + model[slot].size > start)
            lowest = model[slot].address;
    const Block *found = blocks_mapping_in(start, end);
    CHECK((found == NULL ? 0 : found->address) == lowest);
}

/* The most that each set of stacks held at once. A set is a bit for each stack. */
static void note_highest(const uint64_t *by_stack, uint64_t *highest) {
    for (unsigned set = 0; set < 1u << STACKS; set++) {
        uint64_t total = 0;
        for (unsigned stack = 0; stack < STACKS; stack++)
            total += set >> stack & 1 ? by_stack[stack] : 0;
        highest[set] = total > highest[set] ? total : highest[set];
    }
}

static void compare_ledger(Ledger *ledger, const uint64_t *by_stack, const uint64_t *highest) {
    Buffer keys = {0}, moments = {0};
    CHECK(ledger_export(ledger, &keys, &moments));
    uint64_t *rows = calloc(COUNT(keys, RowKey) + 1, sizeof *rows), held[STACKS] = {0},
             replayed[1 << STACKS] = {0};
    for (RowChange *change = ITEMS(moments, RowChange);
         change < ITEMS(moments, RowChange) + COUNT(moments, RowChange); change++) {
        if (change->row == END_OF_MOMENT) {
            note_highest(held, replayed);
        } else {
            held[ITEMS(keys, RowKey)[change->row].stack - 1] += change->resident - rows[change->row];
            rows[change->row] = change->resident;
        }
    }
    CHECK(memcmp(held, by_stack, sizeof held) == 0);
    CHECK(replayed[(1 << STACKS) - 1] == highest[(1 << STACKS) - 1]); /* the peak is never dropped */
    for (unsigned set = 0; set < 1u << STACKS; set++)
        CHECK(ledger->dropped_moments > 0 ? replayed[set] <= highest[set] : replayed[set] == highest[set]);
    free(rows);
    buffer_release(&keys);
    buffer_release(&moments);
}

static bool run(uint64_t seed, size_t steps) {
    static Ledger ledger;
    uint64_t by_stack[STACKS] = {0}, highest[1 << STACKS] = {0};
    state = seed;
    size_t slots = 2 + below(SLOTS - 2);
    memset(model, 0, sizeof model);
    blocks_reset(true);
    ledger_open(&ledger, (uint32_t)seed, false);
    for (size_t step = 0; step < steps; step++) {
        size_t slot = below(slots);
        Block *block = in_table(slot), *own = &model[slot];
        if (block == NULL) {
            *own = (Block){.address = address_of(slot),
                           .size = (1 + below(16)) * PAGE,
                           .stack = 1 + below(STACKS),
                           .kind = slot % 2 ? MAPPING : HEAP};
            CHECK((block = blocks_add(*own)) != NULL && ledger_add(&ledger, block, false));
        } else if (below(3) == 0) {
            ledger_remove(&ledger, block);
            blocks_remove(block);
            by_stack[own->stack - 1] -= own->resident;
            *own = (Block){0};
        } else {
            uint64_t resident = below(own->size + 1);
            ledger_set_resident(&ledger, block, resident);
            by_stack[own->stack - 1] += resident - own->resident;
            block->resident = own->resident = resident;
            blocks_enqueue(block, own->queue = (uint8_t)below(QUEUES));
        }
        note_highest(by_stack, highest);
        if (step % 97 == 0)
            compare_table();
    }
    compare_ledger(&ledger, by_stack, highest);
    bool has_dropped = ledger.dropped_moments > 0;
    ledger_close(&ledger);
    return has_dropped;
}

__attribute__((visibility("default"))) void check_tables(void) {
    for (uint64_t seed = 1; seed <= 40; seed++)
        CHECK(!run(seed, 1500));
    CHECK(run(41, 80000)); /* so long that the log fills up */
    blocks_reset(true);
}
