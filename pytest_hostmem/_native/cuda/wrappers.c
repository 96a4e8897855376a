#include "wrappers.h"

#include <string.h>

#include "../following.h"
#include "../interpose.h"
#include "../locks.h"
#include "driver.h"
#include "frameworks.h"

/* A child has no native stacks, by which to tell that what these take for themselves is warm-up. */
static const char *const VENDORS[] = {"/libcublas",   "/libcudnn",    "/libcufft",
                                      "/libcusolver", "/libcusparse", "/libcurand",
                                      "/libcutensor", "/libnccl",     NULL};
static const char *const THE_DRIVERS_OWN[] = {"/libcupti", "/libcuda.so", NULL};

/* None takes more than five arguments, and all pass them in registers for integers. */
typedef uintptr_t Function(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);

static struct Slot {
    Function *_Atomic original;
    _Atomic Shape shape;
} slots[112];

static THREAD_LOCAL bool is_inside;

bool wrappers_are_running(void) { return is_inside; }

static void *wrapper_of(void *function, Shape shape);

/* A version that we do not know may take other arguments, and is left alone. */
static void wrap_answer(Function *look_up, const char *name, void **answer, uintptr_t flags) {
    for (const DriverFunction *known = driver_functions; known->name != NULL; known++) {
        void *ours = NULL;
        if (strcmp(known->name, name) == 0 &&
            (int)look_up((uintptr_t)name, (uintptr_t)&ours, known->version, flags, 0) == 0 &&
            ours == *answer) {
            *answer = wrapper_of(ours, known->shape);
            return;
        }
    }
}

static uintptr_t pass_on(const struct Slot *slot, const uint64_t *given) {
    return slot->original(given[0], given[1], given[2], given[3], given[4]);
}

static uintptr_t call(const struct Slot *slot, const uint64_t *given, CallSite site) {
    Shape shape = slot->shape;
    if (shape == MAKE_WORKSPACE) {
        SET_ASIDE_UNTIL_RETURN;
        return pass_on(slot, given);
    }
    if (is_inside) /* a library's stub for the driver's function has been wrapped too */
        return pass_on(slot, given);
    is_inside = shape != LOOK_UP && shape != INIT;
    driver_before(shape, given);
    uintptr_t result = pass_on(slot, given);
    is_inside = false;
    if ((int)result != 0)
        return result;
    if (shape == INIT) {
        driver_find();
        devices_note_start();
    } else if (shape == LOOK_UP) {
        wrap_answer(slot->original, (const char *)given[0], (void **)given[1], given[3]);
    } else {
        driver_after(shape, given, site);
    }
    return result;
}

/* C has no closures, so each slot has a function of its own. They are numbered in octal. */
/* clang-format off */
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define EACH_SLOT(X) \
    EIGHT(X, 00) EIGHT(X, 01) EIGHT(X, 02) EIGHT(X, 03) EIGHT(X, 04) EIGHT(X, 05) EIGHT(X, 06) EIGHT(X, 07) \
    EIGHT(X, 010) EIGHT(X, 011) EIGHT(X, 012) EIGHT(X, 013) EIGHT(X, 014) EIGHT(X, 015)
#define WRAPPER(n) \
    static uintptr_t wrapper_##n(uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e) { \
        return call(&slots[n], (uint64_t[]){a, b, c, d, e}, HERE); \
    }
#define LISTED(n) wrapper_##n,
EACH_SLOT(WRAPPER)
static Function *const WRAPPERS[] = {EACH_SLOT(LISTED)};
/* clang-format on */

static void *wrapper_of(void *function, Shape shape) {
    for (size_t index = 0; function != NULL && index < sizeof slots / sizeof *slots; index++) {
        Function *found = NULL;
        if (function == (void *)WRAPPERS[index])
            return function;
        if (atomic_compare_exchange_strong(&slots[index].original, &found, (Function *)function) ||
            found == (Function *)function) {
            slots[index].shape = shape;
            return (void *)WRAPPERS[index];
        }
    }
    if (function != NULL)
        devices_note_unseen_pool();
    return function;
}

static bool is_among(const char *path, const char *const *names) {
    while (*names != NULL && strstr(path, *names) == NULL)
        names++;
    return *names != NULL;
}

static void *choose(const char *name, void *function, const char *asker) {
    for (const DriverFunction *known = driver_functions; known->name != NULL; known++) {
        size_t length = strlen(known->name);
        if (strncmp(name, known->name, length) == 0 && strcmp(name + length, known->suffix) == 0)
            return is_among(asker, THE_DRIVERS_OWN) || (following_is_on && is_among(asker, VENDORS))
                       ? function
                       : wrapper_of(function, known->shape);
    }
    return function;
}

void wrappers_start(void) { interpose_wrap(choose, frameworks_note_found); }
