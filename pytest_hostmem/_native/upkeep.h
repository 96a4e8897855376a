/* Decides when to look at a block's pages, and tells its window's ledger. Hold the table lock. */
#ifndef HOSTMEM_UPKEEP_H
#define HOSTMEM_UPKEEP_H

#include "blocks.h"

typedef enum {
    AFFORDABLE, /* as much as the page faults since the last time pay for */
    SPARE,      /* the same, but it leaves half for the falls, at which peaks are decided */
    OPEN_WINDOWS,
    EVERYTHING, /* older blocks too, and the current window's from scratch */
} Effort;

void upkeep_measure(Effort effort);

void upkeep_add(Block *block, bool is_resized);
void upkeep_before_a_rise(const Block *block);
void upkeep_before_a_fall(Block *block);
void upkeep_remove(const Block *block);
void upkeep_discard(Block *block, uintptr_t start, uintptr_t end); /* it rests until `upkeep_requeue` */
void upkeep_requeue(Block *block);

/* As in the tracker's `Totals`. */
int64_t upkeep_in_table(void);
uint64_t upkeep_touched(void);

void upkeep_renew_credit(void);
void upkeep_reset(void);

#endif
