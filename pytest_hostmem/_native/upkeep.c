#include "upkeep.h"

#include <sys/param.h>
#include <sys/resource.h>

#include "cohorts.h"
#include "residency.h"
#include "reuse.h"
#include "windows.h"

enum { SMALLEST_MEASURED = 8 * KiB, MOST_UNMEASURED = 2 };
/* Times the new block's size, so that a scan costs about as much as that block's own measurement. */
enum { MOST_RESCANNED = 4 };

/* Measuring a block again is paid for by page faults, which alone can have changed it, so a reservation that
 * stays untouched slows nothing. The unit is a byte looked at; a system call costs about as much as the
 * second figure. */
static const int64_t EARNED_BY_A_FAULT = 2 * MiB, COST_OF_A_CALL = 16 * MiB, MOST_CREDIT = 64LL * 1024 * MiB;

static struct Sums {
    int64_t in_table;
    uint64_t touched;
} totals;

static struct Rescan {
    int64_t credit, faults;
    size_t position, owed; /* in the queue; how many blocks have not been looked at since the last fault */
} rescan;

static Ledger *ledger_of(const Block *block) {
    bool holds_others = block->kind == POOL || block->kind == ARENA;
    return block->queue == YOUNG || holds_others ? NULL : windows_ledger(block->window);
}

/* Python's objects count by their arenas, and the hooks count small blocks as if they were all resident. */
static int64_t share_of_total(const Block *block) {
    if (block->kind == SAMPLE)
        return block->is_measured ? (int64_t)(block->resident - block->weight) : 0;
    return block->kind == OBJECT ? 0 : (int64_t)block->resident;
}

static void set_resident(Block *block, uint64_t resident) {
    Ledger *ledger = ledger_of(block);
    if (ledger != NULL && resident != block->resident) {
        ledger_set_resident(ledger, block, resident);
        totals.touched +=
            resident > block->resident ? own_share(block, resident) - own_share(block, block->resident) : 0;
    }
    if (!block->is_measured)
        cohorts_note_birth(block, resident);
    else if (resident != block->resident)
        cohorts_note_change(block, (int64_t)(resident - block->resident));
    totals.in_table -= share_of_total(block);
    block->resident = resident;
    block->is_measured = true;
    totals.in_table += share_of_total(block);
}

static Queue queue_for_the_rest(const Block *block) {
    if (ledger_of(block) != NULL)
        return PARTIAL;
    /* A later window that reads a file's pages has not made them. */
    return block->kind == SAMPLE || block->is_of_a_file ? NO_QUEUE : DORMANT;
}

/* Looking at these would cost more than it tells. Python soon fills an arena. */
static bool counts_as_full(const Block *block) {
    return block->kind == ARENA || (block->size < SMALLEST_MEASURED && !is_mapping(block));
}

/* Never lowers the figure: after a fork, the pages that the child shares look untouched. */
static void measure(Block *block) {
    uint64_t found = block->size;
    if (counts_as_full(block)) {
        block->filled = block->size;
    } else if (block->filled < block->size) {
        Residency rest =
            residency_of(block->address + block->filled, block->size - block->filled, block->kind == SHARED);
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

static void measure_what_is_affordable(int64_t reserve) {
    struct rusage usage;
    if (blocks_queued(PARTIAL) > 0 && getrusage(RUSAGE_SELF, &usage) == 0 &&
        usage.ru_minflt != rescan.faults) {
        rescan.credit += (usage.ru_minflt - rescan.faults) * EARNED_BY_A_FAULT;
        rescan.credit = rescan.credit < MOST_CREDIT ? rescan.credit : MOST_CREDIT;
        rescan.faults = usage.ru_minflt;
        rescan.owed = blocks_queued(PARTIAL);
    }
    for (; rescan.owed > 0 && rescan.credit > reserve && blocks_queued(PARTIAL) > 0; rescan.owed--) {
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

void upkeep_add(Block *block, bool is_resized) {
    blocks_enqueue(block, FRESH);
    Ledger *ledger = ledger_of(block);
    if (ledger != NULL && !ledger_add(ledger, block, is_resized))
        block->window = 0;
    if (counts_as_full(block) || block->is_successor)
        measure(block); /* a successor at once, or its cohort would seem to have died meanwhile */
}

void upkeep_remove(const Block *block) {
    Ledger *ledger = ledger_of(block);
    if (ledger != NULL)
        ledger_remove(ledger, block);
    if (block->is_measured)
        cohorts_note_death(block);
    totals.in_table -= share_of_total(block);
}

void upkeep_requeue(Block *block) { blocks_enqueue(block, queue_for_the_rest(block)); }

/* A loop that frees nothing would otherwise leave its births to the poller, and so to the clock. */
void upkeep_before_a_rise(const Block *block) {
    if (blocks_queued(FRESH) >= MOST_UNMEASURED)
        measure_queue(FRESH);
    /* The same stack's last block is of an earlier turn, and has been filled by now. A much larger one may be
     * a reservation, which each turn would scan again. */
    const Queue queues[] = {PARTIAL, FRESH};
    for (size_t index = 0; index < sizeof queues / sizeof *queues && block->size >= LARGE; index++) {
        size_t count = blocks_queued(queues[index]);
        Block *last = count == 0 ? NULL : blocks_in_queue(queues[index], count - 1);
        if (last != NULL && last->stack == block->stack &&
            last->size - last->filled <= MOST_RESCANNED * block->size)
            measure(last);
    }
}

/* The total may be about to fall from a peak, so what the other blocks hold must be known now. */
void upkeep_before_a_fall(Block *block) {
    if (ledger_of(block) == NULL)
        return;
    if (block->queue != NO_QUEUE)
        measure(block);
    if (block->is_reused && (blocks_queued(PARTIAL) == 0 || !reuse_has_faulted()))
        measure_queue(FRESH); /* what other threads fill meanwhile, the poller sees */
    else
        measure_what_is_affordable(0);
}

/* It looks at the dropped pages only: an allocator drops a few at a time from a large mapping. */
void upkeep_discard(Block *block, uintptr_t start, uintptr_t end) {
    uintptr_t from = MAX(start, block->address);
    uint64_t before = block->resident, size = overlap(block->address, block->size, start, end);
    block->filled = MIN(block->filled, from - block->address);
    set_resident(block, before - MIN(before, residency_of(from, size, block->kind == SHARED).resident));
    blocks_enqueue(block, NO_QUEUE); /* or another thread would count the pages again before they are gone */
}

static void measure_from_scratch(void) {
    for (Block *block = blocks_after(NULL); block != NULL; block = blocks_after(block)) {
        /* Its free may have been missed, or its owner may have dropped its pages. */
        bool may_shrink = block->kind == HEAP || block->is_of_a_file;
        if (block->window == windows_current() && may_shrink && block->resident > 0) {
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
        upkeep_add(blocks_in_queue(YOUNG, 0), false);
    measure_queue(PARTIAL);
    measure_queue(FRESH);
}

void upkeep_measure(Effort effort) {
    if (effort == SPARE || effort == AFFORDABLE)
        measure_what_is_affordable(effort == SPARE ? MOST_CREDIT / 2 : 0);
    else
        measure_open_windows();
    if (effort == EVERYTHING) {
        measure_queue(DORMANT);
        measure_from_scratch();
    }
}

int64_t upkeep_in_table(void) { return totals.in_table; }
uint64_t upkeep_touched(void) { return totals.touched; }
void upkeep_renew_credit(void) { rescan.credit = MOST_CREDIT; }

void upkeep_reset(void) {
    totals = (struct Sums){0};
    rescan = (struct Rescan){0};
}
