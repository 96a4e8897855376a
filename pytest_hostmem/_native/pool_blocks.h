/* The blocks of GPU and pinned memory that are in use and have a stack. devices.c chooses them.
 *
 * They have windows and ledgers of their own, like the host's, and join the host's cohorts.
 */
#ifndef HOSTMEM_POOL_BLOCKS_H
#define HOSTMEM_POOL_BLOCKS_H

#include "ledger.h"

/* Each of these takes the table lock. */
uint32_t pool_blocks_open(void); /* 0 if too many are open */
uint32_t pool_blocks_windows_so_far(void);
void pool_blocks_switch(uint32_t window);
void pool_blocks_close(uint32_t window);

/* Hold the table lock for these. */
void pool_blocks_add(Block block);
void pool_blocks_remove(uintptr_t address, bool was_in_use); /* else it leaves no moment */
Ledger *pool_blocks_ledger(uint32_t window, Memory memory);
const Block *pool_blocks_all(size_t *count);
void pool_blocks_forget(void); /* in a forked child, where the tables may be half changed */

#endif
