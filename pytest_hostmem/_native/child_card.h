/* What a followed process holds on a card, and pins. cuda/wrappers.c tells it of the driver's blocks.
 *
 * The blocks of each turn go into ledgers. The levels are in a page that the test's process can read at any
 * time, since an idle worker runs no hook when its test ends.
 */
#ifndef HOSTMEM_CHILD_CARD_H
#define HOSTMEM_CHILD_CARD_H

#include "ledger.h"

typedef enum { ON_THE_CARD, PINNED_ON_THE_HOST, SIDES } CardSide;

/* Each of these takes the table lock. */
void child_card_start(void);   /* as the driver is initialised */
void child_card_give_up(void); /* some library's memory cannot be seen */
void child_card_allocated(CardSide side, uintptr_t address, size_t size);
void child_card_freed(uintptr_t address);
void child_card_unmapped(uintptr_t start, size_t size);

/* torch's report of a block, whose size is negative for a free. Returns false for a workspace. */
bool child_card_note_tensor(uintptr_t address, int64_t size, size_t reserved);
void child_card_expect_workspace(bool is_next); /* in this thread */

/* Hold the table lock for these. */
const Ledger *child_card_ledger(CardSide side);
void child_card_begin_turn(uint32_t turn);
void child_card_forget(bool is_own); /* it is the parent's in a forked child */

#endif
