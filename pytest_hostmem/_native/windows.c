#include "windows.h"

enum { MOST_WINDOWS = 16 };

static Ledger ledgers[MOST_WINDOWS]; /* an unused one has the number 0 */
static uint32_t current, opened_so_far;
static uint32_t epoch = 1;

static Ledger *numbered(uint32_t number) {
    for (Ledger *ledger = ledgers; ledger < ledgers + MOST_WINDOWS; ledger++)
        if (ledger->number == number)
            return ledger;
    return NULL;
}

uint32_t windows_open(bool logs_every_block) {
    Ledger *unused = numbered(0);
    windows_switch(unused == NULL ? 0 : ++opened_so_far);
    if (unused != NULL)
        ledger_open(unused, current, logs_every_block);
    return current;
}

void windows_switch(uint32_t window) {
    current = window;
    epoch = window != 0 ? 2 * window : epoch | 1;
}

void windows_close(uint32_t window) {
    Ledger *ledger = windows_ledger(window);
    if (ledger != NULL)
        ledger_close(ledger);
    if (current == window)
        windows_switch(0);
}

void windows_reset(bool is_intact) {
    for (Ledger *ledger = ledgers; ledger < ledgers + MOST_WINDOWS; ledger++) {
        if (!is_intact)
            *ledger = (Ledger){0};
        ledger_close(ledger);
    }
    windows_switch(0);
}

uint32_t windows_current(void) { return current; }

uint32_t windows_epoch(void) { return epoch; }

bool windows_are_open(void) {
    for (const Ledger *ledger = ledgers; ledger < ledgers + MOST_WINDOWS; ledger++)
        if (ledger->number != 0)
            return true;
    return false;
}

Ledger *windows_ledger(uint32_t window) { return window == 0 ? NULL : numbered(window); }
