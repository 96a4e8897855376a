#include "ledger.h"

/* These bound a window's memory, and the time that its analysis takes. */
enum {
    MOST_ROWS = 16384,
    MOST_SIZES = 48,
    MOST_CHANGES = 32768,
    MOST_EVENTS = 8192,
    MOST_OF_EVERY_BLOCK = 1 << 20
};
enum { RECENT_STATES = 1024, LEAST_RISE_OF_SAMPLES = 4 * LARGE, KEPT_FOR_THE_NEXT = 256 * KiB };

typedef struct {
    RowKey key;
    uint32_t count, logged_count;
    uint64_t resident, logged_resident, exported_resident;
    bool has_changed;
    /* Only in a stack's row of size 0. */
    uint32_t sizes;
    uint64_t largest;
} Row;

static uint64_t recent_states[RECENT_STATES];

static Row *row_at(const Ledger *ledger, uint32_t index) { return &ITEMS(ledger->rows, Row)[index]; }

void ledger_open(Ledger *ledger, uint32_t number, bool logs_every_block) {
    *ledger = (Ledger){number,          logs_every_block, ledger->rows,   ledger->changed,
                       ledger->moments, ledger->events,   ledger->by_key, .state = mix(1, number)};
}

static Row *row_for(Ledger *ledger, RowKey key, bool may_add) {
    uint64_t hash = mix(mix(key.stack, key.size), key.kind) | 1;
    uint32_t number = map_get(&ledger->by_key, hash);
    if (number == 0) {
        if (!may_add || !buffer_append(&ledger->rows, &(Row){.key = key}, sizeof(Row)))
            return NULL;
        number = (uint32_t)COUNT(ledger->rows, Row);
        map_put(&ledger->by_key, hash, number);
    }
    return row_at(ledger, number - 1);
}

static bool log_event(Ledger *ledger, EventKind kind, const Block *block, uint64_t size) {
    BlockEvent event = {kind, block->address, size, block->stack};
    size_t most = ledger->logs_every_block ? MOST_OF_EVERY_BLOCK : MOST_EVENTS;
    if (COUNT(ledger->events, BlockEvent) < most && buffer_append(&ledger->events, &event, sizeof event))
        return true;
    ledger->dropped_events += kind != OLDER_FREED;
    return false;
}

static void change_row(Ledger *ledger, uint32_t index, int blocks, int64_t bytes) {
    Row *row = row_at(ledger, index);
    row->count += (uint32_t)blocks;
    row->resident += (uint64_t)bytes;
    ledger->total += (uint64_t)bytes;
    ledger->state += mix(index + 1u, ledger->number) * (uint64_t)bytes;
    ledger->has_risen |= bytes > 0;
    if (ledger->total < ledger->lowest)
        ledger->lowest = ledger->total;
    if (!row->has_changed)
        row->has_changed = buffer_append(&ledger->changed, &index, sizeof index);
}

static bool is_full(const Ledger *ledger) { return COUNT(ledger->moments, RowChange) >= MOST_CHANGES; }

/* Once the log is full, the rows themselves keep the highest moment. */
static void note_moment(Ledger *ledger, const Block *falling) {
    bool is_peak = ledger->total > ledger->peak, was_full = is_full(ledger);
    bool is_noise = falling->kind != HEAP && !is_mapping(falling) &&
                    ledger->total < ledger->lowest + LEAST_RISE_OF_SAMPLES;
    if (!ledger->has_risen || (is_noise && !is_peak))
        return;
    ledger->has_risen = false;
    ledger->lowest = ledger->total;
    uint64_t *recent = &recent_states[mix(0, ledger->state) % RECENT_STATES];
    if (*recent == ledger->state && !is_peak)
        return;
    *recent = ledger->state;
    ledger->dropped_moments += was_full;
    if (was_full && !is_peak)
        return;
    ledger->peak = is_peak ? ledger->total : ledger->peak;
    for (size_t position = 0; position < COUNT(ledger->changed, uint32_t); position++) {
        uint32_t index = ITEMS(ledger->changed, uint32_t)[position];
        Row *row = row_at(ledger, index);
        if (!was_full && (row->count != row->logged_count || row->resident != row->logged_resident))
            buffer_append(&ledger->moments, &(RowChange){index, row->count, row->resident},
                          sizeof(RowChange));
        row->logged_count = row->count;
        row->logged_resident = row->resident;
        row->has_changed = false;
    }
    ledger->changed.used = 0;
    if (!was_full)
        buffer_append(&ledger->moments, &(RowChange){.row = END_OF_MOMENT}, sizeof(RowChange));
}

bool ledger_add(Ledger *ledger, Block *block, bool is_resized) {
    bool has_room = COUNT(ledger->rows, Row) < MOST_ROWS;
    RowKey key = {block->stack, 0, block->kind};
    Row *row = row_for(ledger, key, has_room);
    if (row == NULL) { /* the bytes still count, without their stack */
        ledger->dropped_blocks++;
        row = row_for(ledger, (RowKey){.kind = block->kind}, true);
    } else if (!is_sample(block)) {
        bool is_record = block->size > row->largest && block->size >= LARGE;
        row->largest = is_record ? block->size : row->largest;
        if (is_record || ledger->logs_every_block)
            block->is_logged = log_event(ledger, is_resized ? RESIZED : ALLOCATED, block, block->size);
        uint32_t of_any_size = (uint32_t)(row - row_at(ledger, 0));
        size_t rows = ledger->rows.used;
        Row *sized =
            row_for(ledger, (RowKey){key.stack, block->size, key.kind}, has_room && row->sizes < MOST_SIZES);
        row = row_at(ledger, of_any_size);
        row->sizes += ledger->rows.used > rows;
        row = sized == NULL ? row : sized;
    }
    if (row == NULL)
        return false;
    block->row = (uint32_t)(row - row_at(ledger, 0));
    change_row(ledger, block->row, 1, 0);
    return true;
}

void ledger_set_resident(Ledger *ledger, const Block *block, uint64_t resident) {
    if (resident < block->resident)
        note_moment(ledger, block);
    change_row(ledger, block->row, 0,
               (int64_t)(own_share(block, resident) - own_share(block, block->resident)));
    if (ledger->logs_every_block && block->is_logged)
        log_event(ledger, MEASURED, block, own_share(block, resident));
}

void ledger_remove(Ledger *ledger, const Block *block) {
    if (block->resident > 0)
        note_moment(ledger, block);
    ledger_retract(ledger, block);
}

void ledger_retract(Ledger *ledger, const Block *block) {
    change_row(ledger, block->row, -1, -(int64_t)own_share(block, block->resident));
    if (block->is_logged)
        log_event(ledger, FREED, block, block->size);
}

/* They must leave room for the window's own. */
void ledger_note_older_freed(Ledger *ledger, const Block *block) {
    if (block->size >= LARGE && COUNT(ledger->events, BlockEvent) < MOST_EVENTS / 8)
        log_event(ledger, OLDER_FREED, block, block->size);
}

static bool export_moment(const Ledger *ledger, Buffer *moments, bool is_present) {
    bool is_whole = true;
    for (uint32_t index = 0; index < COUNT(ledger->rows, Row); index++) {
        const Row *row = row_at(ledger, index);
        RowChange change = is_present ? (RowChange){index, row->count, row->resident}
                                      : (RowChange){index, row->logged_count, row->logged_resident};
        if (!is_present || row->has_changed)
            is_whole &= buffer_append(moments, &change, sizeof change);
    }
    return is_whole && buffer_append(moments, &(RowChange){.row = END_OF_MOMENT}, sizeof(RowChange));
}

bool ledger_export(Ledger *ledger, Buffer *keys, Buffer *moments) {
    bool is_whole = buffer_append(moments, ledger->moments.bytes, ledger->moments.used);
    ledger->exported = ledger->total;
    for (uint32_t index = 0; index < COUNT(ledger->rows, Row); index++) {
        Row *row = row_at(ledger, index);
        row->exported_resident = row->resident;
        is_whole &= buffer_append(keys, &row->key, sizeof(RowKey));
    }
    return is_whole && (!is_full(ledger) || export_moment(ledger, moments, false)) &&
           export_moment(ledger, moments, true);
}

bool ledger_export_fall(Ledger *ledger, uint32_t index, RowChange *change) {
    Row *row = row_at(ledger, index);
    if (row->resident >= row->exported_resident)
        return false;
    ledger->exported -= row->exported_resident - row->resident;
    row->exported_resident = row->resident;
    *change = (RowChange){index, row->count, row->resident};
    return true;
}

void ledger_close(Ledger *ledger) {
    map_clear(&ledger->by_key);
    Buffer *buffers[] = {&ledger->rows, &ledger->changed, &ledger->moments, &ledger->events,
                         &ledger->by_key.slots};
    for (size_t index = 0; index < sizeof buffers / sizeof *buffers; index++) {
        buffers[index]->used = 0;
        if (buffers[index]->capacity > KEPT_FOR_THE_NEXT)
            buffer_release(buffers[index]);
    }
    ledger->number = 0;
}
