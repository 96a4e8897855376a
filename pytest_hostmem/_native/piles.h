/* Notices when one stack's blocks pile up inside a window, and asks for that window to be cut into slices.
 *
 * Only what is allocated decides when, so a fast loop and a slow one are cut in the same places. Hold the
 * table lock, except for `piles_are_due` and `piles_is_collecting`.
 */
#ifndef HOSTMEM_PILES_H
#define HOSTMEM_PILES_H

#include "blocks.h"

/* The blocks that one stack has made in one epoch. */
typedef struct {
    uint64_t stack;
    int64_t blocks, bytes, highest, next_rise;
    int64_t collected;       /* the bytes that went while Python's collector ran */
    int64_t deaths, resizes; /* of its large blocks; a resize is one of the deaths */
    uint32_t epoch, rises, falls;
    uint32_t served_until; /* the slice that began at its latest rise */
    bool was_emptied, is_refilled;
    bool is_unheard; /* a slice is due, and the thread that allocates has not been woken */
} Pile;

/* Whether its large blocks have been resized, and none has been freed. */
static inline bool piles_only_grows(const Pile *pile) {
    return pile->resizes > 0 && pile->deaths <= pile->resizes;
}

extern atomic_bool piles_are_due, piles_is_collecting;

/* `wake` is called while a slice is due, and told whether the caller's own stack has just made it so. It must
 * not allocate, and may be NULL. */
void piles_watch(void (*wake)(bool is_own));
/* No slice is due until one stack has piled up so many bytes. That sets it back to 0. Gives the old value. */
int64_t piles_ignore_below(int64_t bytes);
void piles_ask(void); /* wakes Python all the same */
void piles_note(const Block *block, int blocks, int64_t bytes);
void piles_note_new(const Block *block);         /* by the thread that has made it, before it is measured */
Pile piles_find(uint64_t stack, uint32_t epoch); /* all zeros if there is none */

uint32_t piles_slice(void); /* the number of the present one */
void piles_cut(void);

#endif
