#include "tracker.h"

#include <pthread.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "last_words.h"
#include "locks.h"
#include "origin.h"
#include "residency.h"

enum { MOST_WINDOWS = 16, SMALLEST_MEASURED = 8 * KiB };

/* Measuring a block again is paid for by page faults, which alone can have changed it, so a reservation that stays
 * untouched slows nothing. The unit is a byte looked at; a system call costs about as much as the second figure. */
static const int64_t EARNED_BY_A_FAULT = 2 * MiB, COST_OF_A_CALL = 16 * MiB, MOST_CREDIT = 64LL * 1024 * MiB;

atomic_bool tracker_is_on;

static Ledger ledgers[MOST_WINDOWS];
static uint32_t current, windows_so_far;
static Totals totals;
static struct Rescan {
    int64_t credit, faults;
    size_t position, owed; /* in the queue; how many blocks have not been looked at since the last fault */
} rescan;
static THREAD_LOCAL uintptr_t youngest; /* this thread's latest sample */

static bool enter(void) {
    if (!tracker_is_on || !tables_lock())
        return false;
    if (tracker_is_on)
        return true;
    tables_unlock();
    return false;
}

Ledger *tracker_ledger(uint32_t window) {
    for (Ledger *ledger = ledgers; window != 0 && ledger < ledgers + MOST_WINDOWS; ledger++)
        if (ledger->number == window)
            return ledger;
    return NULL;
}

static Ledger *ledger_of(const Block *block) {
    return block->queue == YOUNG || block->kind == POOL ? NULL : tracker_ledger(block->window);
}

/* Python counts its own objects, and the hooks count small blocks as if they were all resident. */
static int64_t share_of_total(const Block *block) {
    if (block->kind == SAMPLE)
        return block->is_measured ? (int64_t)(block->resident - block->weight) : 0;
    return block->kind == OBJECT || block->kind == ARENA ? 0 : (int64_t)block->resident;
}

static void set_resident(Block *block, uint64_t resident) {
    Ledger *ledger = ledger_of(block);
    if (ledger != NULL && resident != block->resident) {
        ledger_set_resident(ledger, block, resident);
        totals.touched += resident > block->resident ? own_share(block, resident) - own_share(block, block->resident) : 0;
    }
    totals.in_table -= share_of_total(block);
    block->resident = resident;
    block->is_measured = true;
    totals.in_table += share_of_total(block);
}

static Queue queue_for_the_rest(const Block *block) {
    if (ledger_of(block) != NULL)
        return PARTIAL;
    return block->kind == SAMPLE || block->kind == ARENA ? NO_QUEUE : DORMANT;
}

/* Never lowers the figure: after a fork, the pages that the child shares look untouched. */
static void measure(Block *block) {
    uint64_t found = block->size;
    if (block->size < SMALLEST_MEASURED && !is_mapping(block)) {
        block->filled = block->size;
    } else if (block->filled < block->size) {
        Residency rest = residency_of(block->address + block->filled, block->size - block->filled, block->kind == SHARED);
        found = block->filled + rest.resident;
        block->filled += rest.filled;
    }
    uint64_t resident = block->weight == block->size ? found : block->weight * found / block->size;
    set_resident(block, resident > block->resident ? resident : block->resident);
    blocks_enqueue(block, block->filled == block->size ? NO_QUEUE : queue_for_the_rest(block));
}

static void measure_queue(Queue queue) {
    for (size_t position = blocks_queued(queue); position-- > 0;)
        measure(blocks_in_queue(queue, position));
}

static void measure_what_is_affordable(void) {
    struct rusage usage;
    if (blocks_queued(PARTIAL) > 0 && getrusage(RUSAGE_SELF, &usage) == 0 && usage.ru_minflt != rescan.faults) {
        rescan.credit += (usage.ru_minflt - rescan.faults) * EARNED_BY_A_FAULT;
        rescan.credit = rescan.credit < MOST_CREDIT ? rescan.credit : MOST_CREDIT;
        rescan.faults = usage.ru_minflt;
        rescan.owed = blocks_queued(PARTIAL);
    }
    for (; rescan.owed > 0 && rescan.credit > 0 && blocks_queued(PARTIAL) > 0; rescan.owed--) {
        if (rescan.position == 0 || rescan.position > blocks_queued(PARTIAL))
            rescan.position = blocks_queued(PARTIAL);
        Block *block = blocks_in_queue(PARTIAL, --rescan.position);
        uint64_t unknown = block->size - block->filled, before = block->resident;
        measure(block);
        /* One fault can fill a huge page, so what was found pays too. */
        rescan.credit += (int64_t)(block->resident - before) * 64 - COST_OF_A_CALL - (int64_t)unknown;
    }
    measure_queue(FRESH);
}

static void enter_in_ledger(Block *block, bool is_resized) {
    blocks_enqueue(block, FRESH);
    Ledger *ledger = ledger_of(block);
    if (ledger != NULL && !ledger_add(ledger, block, is_resized))
        block->window = 0;
    if (block->size < SMALLEST_MEASURED && !is_mapping(block))
        measure(block);
}

static void take_out(Block *block) {
    Ledger *ledger = ledger_of(block), *running = tracker_ledger(current);
    if (ledger != NULL)
        ledger_remove(ledger, block);
    if (running != NULL && block->window != current)
        ledger_note_older_freed(running, block);
    totals.in_table -= share_of_total(block);
    last_words_note_freed(block);
    blocks_remove(block);
}

/* The total may be about to fall from a peak, so what the other blocks hold must be known now. */
static void measure_before_a_fall(Block *block) {
    if (ledger_of(block) == NULL)
        return;
    if (block->queue != NO_QUEUE)
        measure(block);
    measure_what_is_affordable();
}

/* Its first `filled` bytes are resident already. */
static bool put_in(Block block, bool is_resized) {
    block.resident = 0;
    block.is_measured = block.is_logged = false;
    Block *added = blocks_add(block);
    if (added == NULL) {
        totals.dropped++;
    } else if (added->kind == SAMPLE || added->kind == OBJECT) {
        Block *older = youngest == added->address ? NULL : blocks_find(youngest);
        blocks_enqueue(added, YOUNG);
        youngest = added->address;
        if (older != NULL && older->queue == YOUNG)
            enter_in_ledger(older, false);
        if (added->queue != YOUNG) /* the queue had no room */
            enter_in_ledger(added, false);
    } else {
        enter_in_ledger(added, is_resized);
    }
    return added != NULL;
}

static uint64_t overlap(uintptr_t address, uint64_t size, uintptr_t start, uintptr_t end) {
    uintptr_t from = MAX(address, start), to = MIN(address + size, end);
    return to > from ? to - from : 0;
}

static Block part_of(Block block, uintptr_t start, uintptr_t end) {
    block.filled = overlap(block.address, block.filled, start, end);
    block.inherited = overlap(block.address, block.inherited, start, end);
    block.grown = 0;
    block.address = start;
    block.size = block.weight = end - start;
    return block;
}

static bool cut_out(uintptr_t start, uintptr_t end, Block *removed) {
    bool is_tracked = false;
    for (Block *block; (block = blocks_mapping_in(start, end)) != NULL; is_tracked = true) {
        measure_before_a_fall(block);
        Block whole = *block;
        uintptr_t last = MIN(end, whole.address + whole.size);
        if (removed != NULL && !is_tracked)
            *removed = part_of(whole, MAX(start, whole.address), last);
        else if (removed != NULL)
            removed->size = removed->weight = last - removed->address;
        take_out(block);
        if (whole.address < start)
            put_in(part_of(whole, whole.address, start), false);
        if (whole.address + whole.size > end)
            put_in(part_of(whole, end, whole.address + whole.size), false);
    }
    return is_tracked;
}

/* Unwinding can wait for the loader, so it is done without the lock. */
static bool enter_with_stack(CallSite site, size_t size, bool is_exact, uint64_t *stack) {
    if (!enter())
        return false;
    const NativeStack *known = site.caller == 0 ? NULL : native_frames_recall(site, size);
    NativeStack unwound;
    if (known == NULL && site.caller != 0) {
        tables_unlock();
        native_frames_unwind(site, &unwound);
        if (!enter())
            return false;
        native_frames_remember(site, size, &unwound);
        known = &unwound;
    }
    *stack = origin_of_caller(known, is_exact);
    return true;
}

bool tracker_add(Block block, CallSite site, const Block *resized) {
    if (!enter_with_stack(site, block.size, block.size >= LARGE, &block.stack))
        return false;
    Block *stale = is_mapping(&block) ? NULL : blocks_find(block.address);
    if (stale != NULL) {
        totals.missed_frees += stale->kind != OBJECT;
        take_out(stale);
    } else if (is_mapping(&block)) {
        cut_out(block.address, block.address + block.size, NULL);
    }
    block.window = current;
    block.thread = (uint32_t)syscall(SYS_gettid);
    if (resized != NULL) {
        block.filled = MIN(resized->filled, block.size);
        block.inherited = MIN(resized->window == current ? resized->inherited : resized->resident, block.size);
    }
    totals.dropped += block.stack == 0;
    bool is_added = put_in(block, resized != NULL);
    tables_unlock();
    return is_added;
}

bool tracker_remove(uintptr_t address, bool is_object, Block *removed) {
    if (!enter())
        return false;
    Block *block = blocks_find(address);
    bool is_tracked = block != NULL && (block->kind == OBJECT) == is_object;
    if (is_tracked) {
        measure_before_a_fall(block);
        *removed = *block;
        take_out(block);
    }
    tables_unlock();
    return is_tracked;
}

void tracker_restore(Block removed) {
    if (!enter())
        return;
    if (is_mapping(&removed)) /* the table cannot hold two that overlap */
        cut_out(removed.address, removed.address + removed.size, NULL);
    put_in(removed, false);
    tables_unlock();
}

bool tracker_unmap(uintptr_t start, size_t size, Block *removed) {
    if (!enter())
        return false;
    bool is_tracked = cut_out(start, start + size, removed);
    tables_unlock();
    return is_tracked;
}

static void note_growth(Block *block, uint64_t before) {
    if (block->resident != before) {
        block->grown = (block->grown_in == current ? block->grown : 0) + (int64_t)(block->resident - before);
        block->grown_in = current;
    }
}

static Block *next_mapping(const Block *block, uintptr_t end) {
    uintptr_t start = block->address + block->size;
    return start < end ? blocks_mapping_in(start, end) : NULL;
}

/* It looks at the dropped pages only: an allocator drops a few at a time from a large mapping. */
static void discard(Block *block, uintptr_t start, uintptr_t end) {
    uintptr_t from = MAX(start, block->address);
    uint64_t before = block->resident, size = overlap(block->address, block->size, start, end);
    block->filled = MIN(block->filled, from - block->address);
    set_resident(block, before - MIN(before, residency_of(from, size, block->kind == SHARED).resident));
    note_growth(block, before);
    blocks_enqueue(block, NO_QUEUE); /* or another thread would count the pages again before they are gone */
}

bool tracker_begin_discard(uintptr_t start, size_t size) {
    if (!enter())
        return false;
    Block *first = blocks_mapping_in(start, start + size);
    if (first != NULL)
        measure_what_is_affordable();
    for (Block *block = first; block != NULL; block = next_mapping(block, start + size))
        discard(block, start, start + size);
    tables_unlock();
    return first != NULL;
}

void tracker_end_discard(uintptr_t start, size_t size) {
    if (!enter())
        return;
    uintptr_t end = start + size;
    for (Block *block = blocks_mapping_in(start, end); block != NULL; block = next_mapping(block, end))
        blocks_enqueue(block, queue_for_the_rest(block));
    tables_unlock();
}

void tracker_forget_objects(void) {
    if (!enter())
        return;
    for (Block *block = blocks_after(NULL); block != NULL; block = blocks_after(block))
        if (block->kind == OBJECT)
            take_out(block);
    tables_unlock();
}

void tracker_announce(size_t size) {
    if (!enter())
        return;
    bool is_new = current != 0 && last_words_note_request(origin_of_caller(NULL, true), size);
    if (is_new) {
        measure_what_is_affordable();
        last_words_write(size);
    }
    tables_unlock();
}

static void measure_older_blocks(void) {
    for (size_t position = blocks_queued(DORMANT); position-- > 0;) {
        Block *block = blocks_in_queue(DORMANT, position);
        uint64_t before = block->resident;
        measure(block);
        note_growth(block, before);
    }
}

static void measure_from_scratch(void) {
    for (Block *block = blocks_after(NULL); block != NULL; block = blocks_after(block)) {
        /* Its free may have been missed, or its owner may have dropped its pages. */
        if (block->window == current && block->kind == HEAP && block->resident > 0) {
            Residency found = residency_of(block->address, block->size, true);
            if (found.resident < block->resident) {
                block->filled = found.filled;
                set_resident(block, found.resident);
                blocks_enqueue(block, PARTIAL);
            }
        }
    }
}

static void measure_open_windows(void) {
    while (blocks_queued(YOUNG) > 0)
        enter_in_ledger(blocks_in_queue(YOUNG, 0), false);
    measure_queue(PARTIAL);
    measure_queue(FRESH);
}

Totals tracker_totals(Effort effort) {
    if (!enter())
        return (Totals){0};
    if (effort == AFFORDABLE)
        measure_what_is_affordable();
    else
        measure_open_windows();
    if (effort == EVERYTHING) {
        measure_older_blocks();
        measure_from_scratch();
    }
    Totals now = totals;
    const Ledger *ledger = tracker_ledger(current);
    if (ledger != NULL) {
        now.own = ledger->total;
        now.own_peak = ledger->total > ledger->peak ? ledger->total : ledger->peak;
    }
    tables_unlock();
    return now;
}

static void keep_live_stacks(void) {
    for (Block *block = blocks_after(NULL); block != NULL; block = blocks_after(block))
        stacks_keep(block->stack);
}

uint32_t tracker_open(bool logs_every_block) {
    if (!tables_lock())
        return 0;
    Ledger *unused = NULL;
    size_t open = 0;
    for (Ledger *ledger = ledgers + MOST_WINDOWS; ledger-- > ledgers;) {
        unused = ledger->number == 0 ? ledger : unused;
        open += ledger->number != 0;
    }
    if (open == 0)
        stacks_collect(keep_live_stacks);
    origin_adopt_thread();
    last_words_forget();
    rescan.credit = MOST_CREDIT;
    uint32_t window = current = unused == NULL ? 0 : ++windows_so_far;
    if (unused != NULL)
        ledger_open(unused, window, logs_every_block);
    tables_unlock();
    return window;
}

void tracker_switch(uint32_t window) {
    if (tables_lock()) {
        current = window;
        tables_unlock();
    }
}

void tracker_close(uint32_t window) {
    if (!tables_lock())
        return;
    Ledger *ledger = tracker_ledger(window);
    if (ledger != NULL)
        ledger_close(ledger);
    current = current == window ? 0 : current;
    for (size_t position = blocks_queued(PARTIAL); position-- > 0;)
        blocks_enqueue(blocks_in_queue(PARTIAL, position), queue_for_the_rest(blocks_in_queue(PARTIAL, position)));
    tables_unlock();
}

static void before_fork(void) {
    if (enter()) {
        measure_what_is_affordable(); /* afterwards the child shares the pages */
        tables_unlock();
    }
    gate_close();
}

static void in_child(void) { tracker_is_on = false; }
static void watch_forks(void) { pthread_atfork(before_fork, gate_open, in_child); }

bool tracker_reset(int pagemap) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    tracker_is_on = false;
    bool is_child = locks_adopt();
    if (!tables_lock())
        return false;
    blocks_reset(!is_child);
    if (is_child) {
        stacks_forget_all();
        for (Ledger *ledger = ledgers; ledger < ledgers + MOST_WINDOWS; ledger++)
            *ledger = (Ledger){0};
    }
    for (Ledger *ledger = ledgers; ledger < ledgers + MOST_WINDOWS; ledger++)
        ledger_close(ledger);
    current = 0;
    totals = (Totals){0};
    rescan = (struct Rescan){0};
    origin_adopt_thread();
    bool is_exact = residency_start(pagemap);
    tables_unlock();
    return is_exact;
}

void tracker_stop(void) {
    tracker_is_on = false;
    if (tables_lock())
        tables_unlock();
}
