/* What one window's blocks held, and when. Hold the table lock.
 *
 * Blocks of one stack and size share a row. A moment is logged just before the total falls, as the rows that
 * changed since the moment before, so every peak of every set of rows is among the moments. A loop repeats
 * its moments, and they are logged once.
 */
#ifndef HOSTMEM_LEDGER_H
#define HOSTMEM_LEDGER_H

#include "blocks.h"
#include "map.h"

/* The next three layouts are read by _host/tracker.py. */
typedef struct {
    uint64_t stack;
    uint64_t size; /* 0 for samples, and for a stack's blocks past its first few sizes */
    uint64_t kind;
} RowKey;

enum { END_OF_MOMENT = UINT32_MAX };
typedef struct {
    uint32_t row, count;
    uint64_t resident;
} RowChange;

typedef enum { ALLOCATED, RESIZED, FREED, OLDER_FREED, MEASURED } EventKind;
typedef struct {
    uint64_t kind, address, size, stack;
} BlockEvent;

typedef struct {
    uint32_t number;
    bool logs_every_block; /* else only those that are their stack's largest so far, which show regrowth */
    Buffer rows, changed, moments, events;
    Map by_key;
    uint64_t total, peak, lowest; /* the last since the latest moment */
    uint64_t exported;            /* the total, as far as it has been exported */
    uint64_t state;               /* a hash of all rows */
    bool has_risen;
    uint64_t dropped_moments, dropped_events, dropped_blocks;
} Ledger;

void ledger_open(Ledger *ledger, uint32_t number, bool logs_every_block);
bool ledger_add(Ledger *ledger, Block *block, bool is_resized); /* with nothing resident yet */
void ledger_set_resident(Ledger *ledger, const Block *block, uint64_t resident);
void ledger_remove(Ledger *ledger, const Block *block);
void ledger_retract(Ledger *ledger, const Block *block); /* as if it had never been there */
void ledger_note_older_freed(Ledger *ledger, const Block *block);

/* Appends the rows' keys to one buffer and the moments to the other. The last moment is the present. */
bool ledger_export(Ledger *ledger, Buffer *keys, Buffer *moments);
/* Gives a row's present state if it holds less than when it was last exported, by either function. */
bool ledger_export_fall(Ledger *ledger, uint32_t index, RowChange *change);
void ledger_close(Ledger *ledger);

#endif
