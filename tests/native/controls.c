/* What the test program may ask of the core, which is built as a library with nothing else exported. */
#include "controls.h"
#include "cohorts.h"
#include "windows.h"

#include <fcntl.h>

#include "check.h"
#include "hooks.h"
#include "interpose.h"
#include "locks.h"
#include "poller.h"
#include "sampler.h"
#include "tracker.h"

static uint32_t window;

void start_tracking(void) {
    int pagemap = open("/proc/self/pagemap", O_RDONLY);
    int status = open("/proc/self/status", O_RDONLY), statm = open("/proc/self/statm", O_RDONLY);
    tracker_reset(getenv("IS_EMULATED") ? -1 : pagemap); /* qemu's pagemap is the emulator's own */
    CHECK(interpose_start() == NULL);
    tracker_is_on = true;
    CHECK(poller_start((PollerFiles){status, statm, pagemap, -1}) == 0);
    poller_begin((Reading){0}, 0, false);
    window = tracker_open(false);
}

void stop_polling(void) { poller_stop(); }

void stop_tracking(void) {
    poller_stop();
    tracker_stop();
}

Figures figures(void) {
    Totals totals = tracker_totals(EVERYTHING);
    return (Figures){totals.in_table + hooks_balance(), totals.own, totals.own_peak, totals.missed_frees,
                     buffers_resident()};
}

void next_window(void) {
    tracker_close(window);
    sampler_restart();
    window = tracker_open(false);
}

void inner_window(void) { window = tracker_open(false); }

int64_t older_blocks_growth(void) {
    Buffer changes = {0};
    int64_t grown = 0;
    (void)figures();
    CHECK(tables_lock() && cohorts_take(&changes));
    for (size_t index = 0; index < COUNT(changes, Change); index++) {
        const Change *change = &ITEMS(changes, Change)[index];
        grown += change->at == windows_epoch() && change->born != change->at ? change->bytes : 0;
    }
    buffer_release(&changes);
    tables_unlock();
    return grown;
}

bool was_allocated_by(void *address, void *function) {
    CHECK(tables_lock());
    const Block *block = blocks_find((uintptr_t)address);
    const Stack *stack = block == NULL ? NULL : stacks_stack(block->stack, NULL);
    bool is_so =
        stack != NULL && stack->native > 0 && ENTRIES_OF(stack)[stack->python] == (uintptr_t)function;
    tables_unlock();
    return is_so;
}
