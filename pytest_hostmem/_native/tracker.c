#include "tracker.h"

#include <pthread.h>
#include <sys/param.h>

#include "cohorts.h"
#include "devices.h"
#include "following.h"
#include "hooks.h"
#include "last_words.h"
#include "locks.h"
#include "origin.h"
#include "piles.h"
#include "pool_blocks.h"
#include "residency.h"
#include "reuse.h"
#include "windows.h"

atomic_bool tracker_is_on;

static uint64_t missed_frees, dropped;
static bool was_on_at_fork;
static THREAD_LOCAL uintptr_t youngest; /* this thread's latest sample */

static THREAD_LOCAL bool is_aside, is_freeing;

bool tracker_is_freeing(void) { return is_freeing; }
bool tracker_is_aside(void) { return is_aside; }

bool tracker_stand_aside(bool is_wanted) {
    bool was_aside = is_aside;
    is_aside = is_wanted;
    return was_aside;
}

static bool enter(void) {
    if (!tracker_is_on || !tables_lock())
        return false;
    if (tracker_is_on)
        return true;
    tables_unlock();
    return false;
}

static void take_out(Block *block) {
    if (following_is_on)
        following_note_falling(block);
    Ledger *running = windows_ledger(windows_current());
    upkeep_remove(block);
    if (running != NULL && block->window != windows_current())
        ledger_note_older_freed(running, block);
    last_words_note_freed(block);
    Block gone = *block;
    blocks_remove(block);
    if (following_is_on)
        following_note_fallen(&gone);
}

/* Its first `filled` bytes are resident already. */
static bool put_in(Block block, bool is_resized) {
    block.resident = 0;
    block.is_successor = block.birth.epoch != 0 && block.birth.epoch != windows_epoch();
    block.is_measured = block.is_logged = false;
    if (!block.is_successor)
        block.birth = (Birth){block.stack, windows_epoch(), piles_slice()};
    Block *added = blocks_add(block);
    if (added == NULL) {
        dropped++;
    } else if (is_sample(added)) {
        Block *older = youngest == added->address ? NULL : blocks_find(youngest);
        blocks_enqueue(added, YOUNG);
        youngest = added->address;
        if (older != NULL && older->queue == YOUNG)
            upkeep_add(older, false);
        if (added->queue != YOUNG) /* the queue had no room */
            upkeep_add(added, false);
    } else {
        upkeep_add(added, is_resized);
    }
    return added != NULL;
}

static Block part_of(Block block, uintptr_t start, uintptr_t end) {
    block.filled = overlap(block.address, block.filled, start, end);
    block.inherited = overlap(block.address, block.inherited, start, end);
    block.address = start;
    block.size = block.weight = end - start;
    return block;
}

static bool cut_out(uintptr_t start, uintptr_t end, Block *removed) {
    bool is_tracked = false;
    for (Block *block; (block = blocks_mapping_in(start, end)) != NULL; is_tracked = true) {
        upkeep_before_a_fall(block);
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

bool tracker_is_importing(void) {
    if (!enter())
        return false;
    bool is_importing = python_frames_are_importing(false);
    tables_unlock();
    return is_importing;
}

/* Unwinding can take the loader's lock, so it is done without the lock. */
static bool enter_with_stack(CallSite site, size_t size, bool is_exact, uint64_t *stack) {
    if (!enter())
        return false;
    /* The native callers of importlib's own small blocks tell nothing. */
    if (!is_exact && site.caller != 0 && python_frames_are_importing(true))
        site = (CallSite){0};
    size = is_exact ? size : 0; /* a sample's is a matter of chance, and tells no caller from another */
    const NativeStack *known = site.caller == 0 ? NULL : native_frames_recall(site, size);
    NativeStack unwound;
    if (known == NULL && site.caller != 0) {
        tables_unlock();
        native_frames_unwind(site, !is_exact, &unwound);
        if (!enter())
            return false;
        native_frames_remember(site, size, &unwound);
        known = &unwound;
    }
    *stack = is_exact ? origin_of_caller(known, true) : origin_of_sample(known);
    return true;
}

bool tracker_add(Block block, CallSite site, const Block *resized) {
    following_keep_up();
    if (following_is_on && !following_unwinds)
        site = (CallSite){0};
    bool is_ours = is_aside && block.kind != ARENA; /* the test fills an arena, whoever needed it first */
    if (is_ours || !enter_with_stack(site, block.size, block.size >= LARGE, &block.stack))
        return false;
    Block *stale = is_mapping(&block) ? NULL : blocks_find(block.address);
    if (stale != NULL) {
        missed_frees += stale->kind != OBJECT;
        take_out(stale);
    } else if (is_mapping(&block)) {
        cut_out(block.address, block.address + block.size, NULL);
    }
    upkeep_before_a_rise(&block);
    block.window = windows_current();
    block.thread = locks_holder();
    if (resized != NULL) {
        block.birth = resized->birth;
        block.filled = MIN(resized->filled, block.size);
        block.inherited =
            MIN(resized->window == windows_current() ? resized->inherited : resized->resident, block.size);
    } else if (reuse_covers(&block)) {
        block.filled = block.size;
        block.is_reused = true;
    }
    dropped += block.stack == 0;
    if (block.kind == ARENA && !is_aside)
        last_words_note_arena(&block);
    piles_note_new(&block);
    bool is_added = put_in(block, resized != NULL);
    if (is_added && following_is_on)
        following_note_added(&block);
    tables_unlock();
    return is_added;
}

bool tracker_remove(uintptr_t address, bool is_object, Block *removed) {
    if (!enter())
        return false;
    Block *block = blocks_find(address);
    bool is_tracked = block != NULL && (block->kind == OBJECT) == is_object;
    if (is_tracked) {
        is_freeing = true;
        upkeep_before_a_fall(block);
        *removed = *block;
        if (block->window == windows_current())
            reuse_note_freed(block);
        take_out(block);
        is_freeing = false;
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

static Block *next_mapping(const Block *block, uintptr_t end) {
    uintptr_t start = block->address + block->size;
    return start < end ? blocks_mapping_in(start, end) : NULL;
}

bool tracker_begin_discard(uintptr_t start, size_t size) {
    if (!enter())
        return false;
    Block *first = blocks_mapping_in(start, start + size);
    if (first != NULL)
        upkeep_measure(AFFORDABLE);
    for (Block *block = first; block != NULL; block = next_mapping(block, start + size))
        upkeep_discard(block, start, start + size);
    tables_unlock();
    return first != NULL;
}

void tracker_end_discard(uintptr_t start, size_t size) {
    if (!enter())
        return;
    uintptr_t end = start + size;
    for (Block *block = blocks_mapping_in(start, end); block != NULL; block = next_mapping(block, end))
        upkeep_requeue(block);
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

void tracker_hand_over(uintptr_t address, size_t size) {
    if (size < LARGE || !enter())
        return;
    Block *block = blocks_find(address);
    bool is_own =
        block != NULL && block->kind == HEAP && block->window == windows_current() && 2 * size >= block->size;
    if (is_own)
        upkeep_before_a_fall(block); /* which measures it */
    uint64_t stack = is_own && block->resident < block->size / 2 ? origin_of_caller(NULL, true) : 0;
    if (stack != 0) {
        Block moved = *block;
        moved.stack = stack;
        upkeep_remove(block);
        blocks_remove(block);
        put_in(moved, false);
    }
    tables_unlock();
}

void tracker_announce(size_t size) {
    if (!enter())
        return;
    bool is_new = windows_current() != 0 && last_words_note_request(origin_of_caller(NULL, true), size);
    if (is_new) {
        upkeep_measure(AFFORDABLE);
        last_words_write(size);
    }
    tables_unlock();
}

Totals tracker_totals(Effort effort) {
    if (!enter())
        return (Totals){0};
    upkeep_measure(effort);
    Totals now = {.in_table = upkeep_in_table(),
                  .small = hooks_balance(),
                  .touched = upkeep_touched(),
                  .missed_frees = missed_frees,
                  .dropped = dropped + cohorts_dropped()};
    const Ledger *ledger = windows_ledger(windows_current());
    if (ledger != NULL) {
        now.own = ledger->total;
        now.own_peak = ledger->total > ledger->peak ? ledger->total : ledger->peak;
    }
    tables_unlock();
    return now;
}

static void keep_live_stacks(void) {
    for (Block *block = blocks_after(NULL); block != NULL; block = blocks_after(block)) {
        stacks_keep(block->stack);
        stacks_keep(block->birth.stack);
    }
    cohorts_keep_stacks();
    size_t count;
    for (const Block *block = pool_blocks_all(&count); count > 0; count--)
        stacks_keep(block++->stack);
}

uint32_t tracker_open(bool logs_every_block) {
    if (!tables_lock())
        return 0;
    if (!windows_are_open())
        stacks_collect(keep_live_stacks);
    origin_adopt_thread();
    last_words_forget();
    upkeep_renew_credit();
    uint32_t window = windows_open(logs_every_block);
    tables_unlock();
    return window;
}

void tracker_switch(uint32_t window) {
    if (tables_lock()) {
        windows_switch(window);
        tables_unlock();
    }
}

void tracker_close(uint32_t window) {
    if (!tables_lock())
        return;
    windows_close(window);
    for (size_t position = blocks_queued(PARTIAL); position-- > 0;)
        upkeep_requeue(blocks_in_queue(PARTIAL, position));
    tables_unlock();
}

static void before_fork(void) {
    if (enter()) {
        upkeep_measure(AFFORDABLE); /* afterwards the child shares the pages */
        tables_unlock();
    }
    gate_close();
}

static void in_child(void) {
    was_on_at_fork = tracker_is_on;
    tracker_is_on = following_is_on = false;
    locks_disown();
}

bool tracker_was_on_at_fork(void) { return was_on_at_fork; }

static void watch_forks(void) { pthread_atfork(before_fork, gate_open, in_child); }

bool tracker_reset(int pagemap) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    tracker_is_on = false;
    bool is_child = locks_adopt();
    if (!tables_lock())
        return false;
    following_forget(!is_child);
    blocks_reset(!is_child);
    cohorts_reset(!is_child);
    if (is_child) {
        stacks_forget_all();
        pool_blocks_forget();
        devices_forget();
    }
    windows_reset(!is_child);
    upkeep_reset();
    missed_frees = dropped = 0;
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
