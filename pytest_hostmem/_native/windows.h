/* The open windows, each with its ledger. 0 is no window. Hold the table lock. */
#ifndef HOSTMEM_WINDOWS_H
#define HOSTMEM_WINDOWS_H

#include "ledger.h"

uint32_t windows_open(bool logs_every_block); /* it becomes the current one; 0 if there is no room */
void windows_switch(uint32_t window);
void windows_close(uint32_t window);
void windows_reset(bool is_intact); /* as `blocks_reset` */

uint32_t windows_current(void);
uint32_t windows_epoch(void); /* twice the current window; while there is none, one more than the last's */
bool windows_are_open(void);
Ledger *windows_ledger(uint32_t window); /* NULL once it is closed */

#endif
