/* The blocks that frameworks hand out of their pools of device memory, most of which never reach the driver.
 *
 * They have windows and ledgers of their own, like the host's. Each function takes the table lock itself.
 */
#ifndef HOSTMEM_POOL_BLOCKS_H
#define HOSTMEM_POOL_BLOCKS_H

#include "ledger.h"

void pool_blocks_allocated(uintptr_t address, size_t size);
void pool_blocks_freed(uintptr_t address);

uint32_t pool_blocks_open(void); /* 0 if too many are open */
uint32_t pool_blocks_windows_so_far(void);
void pool_blocks_switch(uint32_t window);
void pool_blocks_close(uint32_t window);

/* Hold the table lock for these. */
Ledger *pool_blocks_ledger(uint32_t window);
const Block *pool_blocks_all(size_t *count);
void pool_blocks_forget(void); /* in a forked child, where the tables may be half changed */

#endif
