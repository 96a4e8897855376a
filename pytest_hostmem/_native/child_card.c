#include "child_card.h"

#include "following.h"
#include "locks.h"
#include "origin.h"

enum { SCALAR = 16 }; /* a pinned block this small is a library's slot for `.item()` and the like */

/* The layout is read by _children/files.py. */
typedef struct {
    int64_t is_incomplete, tensors, others, pinned; /* `others`: on the card, outside torch's pools */
} Levels;

typedef struct {
    Block block;
    CardSide side;
    bool is_torchs; /* a segment of its pool */
} DriverBlock;

static struct Card {
    Levels *levels;
    bool is_incomplete;
    uint64_t on_the_card;
    Buffer blocks;
    Map by_address; /* to a block's position, from 1 */
    Map workspaces;
    Ledger ledgers[SIDES];
} card;

static THREAD_LOCAL bool expects_workspace, has_new_block;

static bool enter(void) {
    if (!following_is_on || !tables_lock())
        return false;
    if (card.levels == NULL)
        tables_unlock();
    return card.levels != NULL;
}

void child_card_start(void) {
    if (following_is_on && tables_lock()) {
        if (card.levels == NULL)
            card.levels =
                following_share(".card", &(Levels){.is_incomplete = card.is_incomplete}, sizeof(Levels));
        tables_unlock();
    }
}

static void give_up(void) {
    card.is_incomplete = true;
    if (card.levels != NULL)
        card.levels->is_incomplete = true;
}

void child_card_give_up(void) {
    if (following_is_on && tables_lock()) {
        give_up();
        tables_unlock();
    }
}

static void count(const DriverBlock *own, int64_t size) {
    if (own->side == PINNED_ON_THE_HOST) {
        card.levels->pinned += size;
    } else {
        card.on_the_card += (uint64_t)size;
        card.levels->others += own->is_torchs ? 0 : size;
    }
}

static void take_out(uint32_t position) {
    if (position == 0)
        return;
    DriverBlock *own = &ITEMS(card.blocks, DriverBlock)[position - 1];
    if (own->block.window == card.ledgers[own->side].number)
        ledger_remove(&card.ledgers[own->side], &own->block);
    count(own, -(int64_t)own->block.size);
    map_remove(&card.by_address, own->block.address);
    card.blocks.used -= sizeof *own;
    if (position <= COUNT(card.blocks, DriverBlock)) {
        *own = ITEMS(card.blocks, DriverBlock)[COUNT(card.blocks, DriverBlock)];
        map_put(&card.by_address, own->block.address, position);
    }
}

void child_card_allocated(CardSide side, uintptr_t address, size_t size) {
    following_keep_up();
    if (address == 0 || (side == PINNED_ON_THE_HOST && size <= SCALAR) || !enter())
        return;
    take_out(map_get(&card.by_address, address)); /* if its free was missed */
    DriverBlock *own = buffer_extend(&card.blocks, sizeof *own);
    if (own == NULL || !map_put(&card.by_address, address, (uint32_t)COUNT(card.blocks, DriverBlock))) {
        card.blocks.used -= own == NULL ? 0 : sizeof *own;
        give_up();
    } else {
        Ledger *ledger = &card.ledgers[side];
        *own = (DriverBlock){.block = {address, size, size, .stack = origin_of_caller(NULL, true)},
                             .side = side};
        count(own, (int64_t)size);
        has_new_block = true;
        if (!expects_workspace && ledger_add(ledger, &own->block, false)) {
            ledger_set_resident(ledger, &own->block, size);
            own->block.resident = size;
            own->block.window = ledger->number;
            following_note_on_card(side, own->block.stack);
        }
    }
    tables_unlock();
}

void child_card_freed(uintptr_t address) {
    if (address != 0 && enter()) {
        take_out(map_get(&card.by_address, address));
        tables_unlock();
    }
}

void child_card_unmapped(uintptr_t start, size_t size) {
    if (!enter())
        return;
    for (size_t position = COUNT(card.blocks, DriverBlock); position > 0; position--)
        if (ITEMS(card.blocks, DriverBlock)[position - 1].block.address - start < size)
            take_out((uint32_t)position);
    tables_unlock();
}

static void find_segments(uintptr_t start, uintptr_t end) {
    for (size_t index = 0; index < COUNT(card.blocks, DriverBlock); index++) {
        DriverBlock *own = &ITEMS(card.blocks, DriverBlock)[index];
        if (!own->is_torchs && overlap(own->block.address, own->block.size, start, end) > 0) {
            count(own, -(int64_t)own->block.size);
            own->is_torchs = true;
            count(own, (int64_t)own->block.size);
        }
    }
}

bool child_card_note_tensor(uintptr_t address, int64_t size, size_t reserved) {
    if (address == 0 || !enter())
        return true;
    bool is_workspace = size > 0 ? expects_workspace : map_get(&card.workspaces, address) != 0;
    if (!is_workspace)
        card.levels->tensors += size;
    else if (size > 0)
        map_put(&card.workspaces, address, 1);
    else
        map_remove(&card.workspaces, address);
    if (size > 0) {
        if (has_new_block)
            find_segments(address, address + (uint64_t)size);
        if (reserved > card.on_the_card) /* torch reaches the driver by a way that is not wrapped */
            give_up();
        expects_workspace = has_new_block = false;
    }
    tables_unlock();
    return !is_workspace;
}

void child_card_expect_workspace(bool is_next) { expects_workspace = is_next; }

const Ledger *child_card_ledger(CardSide side) { return &card.ledgers[side]; }

void child_card_begin_turn(uint32_t turn) {
    for (Ledger *ledger = card.ledgers; ledger < card.ledgers + SIDES; ledger++) {
        ledger_close(ledger);
        ledger_open(ledger, turn, false);
    }
}

void child_card_forget(bool is_own) {
    if (is_own)
        give_up();
    card = (struct Card){0};
}
