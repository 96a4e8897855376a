/* Keeps the block table and the windows' ledgers up to date. Each function takes the table lock itself. */
#ifndef HOSTMEM_TRACKER_H
#define HOSTMEM_TRACKER_H

#include "frames.h"
#include "upkeep.h"

extern atomic_bool tracker_is_on;

/* Empties the tables, and leaves the tracker off. Returns whether residency is exact. */
bool tracker_reset(int pagemap);
void tracker_stop(void); /* when it returns, no thread reads Python's frames any more */
bool tracker_was_on_at_fork(void);

/* What the hooks report. `block` needs its address, size, weight and kind. Returns whether it is in the
 * table. */
bool tracker_add(Block block, CallSite site, const Block *resized);

/* While a thread stands aside, its new blocks are not recorded. Returns whether it did before. */
bool tracker_stand_aside(bool is_wanted);
bool tracker_is_aside(void);

bool tracker_is_importing(void); /* this thread */

/* Call these before the memory is given back, or another thread could be given the address first. */
bool tracker_remove(uintptr_t address, bool is_object, Block *removed);
bool tracker_unmap(uintptr_t start, size_t size, Block *removed); /* false if no tracked mapping is there */
void tracker_restore(Block removed);                              /* if that has failed */
bool tracker_is_freeing(void);                                    /* this thread is in `tracker_remove` */

/* Around a call that drops pages. The first is false if no tracked mapping is there. */
bool tracker_begin_discard(uintptr_t start, size_t size);
void tracker_end_discard(uintptr_t start, size_t size);

void tracker_forget_objects(void);                      /* whose frees will not be seen */
void tracker_hand_over(uintptr_t address, size_t size); /* to the caller, if it is the first to fill it */
void tracker_announce(size_t size);                     /* before a notable request */

/* Windows nest, and new blocks belong to the current one. 0 is none. */
uint32_t tracker_open(bool logs_every_block);
void tracker_switch(uint32_t window);
void tracker_close(uint32_t window);

/* The layout is read by _host/tracker.py. */
typedef struct {
    int64_t in_table;       /* what the table adds to the hooks' balance of small blocks */
    int64_t small;          /* that balance */
    uint64_t touched;       /* all that blocks have ever made resident */
    uint64_t missed_frees;  /* addresses that were handed out again while they were in the table */
    uint64_t dropped;       /* blocks for which the table had no room */
    uint64_t own, own_peak; /* the current window's resident bytes */
} Totals;

/* Brings residency up to date first. */
Totals tracker_totals(Effort effort);

#endif
