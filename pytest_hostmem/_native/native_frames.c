/* Native stacks. Unwinding takes 5 to 20 microseconds, so a loop's stack is recognised instead. */
#include <errno.h>
#include <stdatomic.h>
#include <unwind.h>

#include "frames.h"
#include "loader.h"
#include "locks.h"

enum { REMEMBERED = 128, MOST_OWN_FRAMES = 8, FARTHEST_SLOT = 512, MOST_ROLES = 32 };
enum { ANY_SIZE = 1 }; /* of a large block; a sample has 0, since its stack may end early */

static struct {
    CallSite site;
    bool is_sample;
    NativeStack stack;
} remembered[REMEMBERED];

static _Atomic uintptr_t greenlet_start, greenlet_end;
static atomic_bool needs_the_loader;

void native_frames_need_the_loader(void) { needs_the_loader = true; }

void native_frames_note_greenlet(uintptr_t start, uintptr_t end) {
    greenlet_start = start;
    greenlet_end = end;
}

bool native_frames_know_greenlet(void) { return greenlet_end != 0; }

/* Only added to, so that unwinding can read it without the lock. */
static struct {
    uintptr_t start, end;
    LibraryRole role;
} roles[MOST_ROLES];
static _Atomic size_t known_roles;

static LibraryRole role_at(uintptr_t address) {
    for (size_t index = known_roles; index-- > 0;)
        if (address >= roles[index].start && address < roles[index].end)
            return roles[index].role;
    return ORDINARY;
}

void native_frames_note_role(uintptr_t start, uintptr_t end, LibraryRole role) {
    if (known_roles < MOST_ROLES && role_at(start) == ORDINARY) {
        roles[known_roles] = (typeof(*roles)){start, end, role};
        known_roles++;
    }
}

typedef struct {
    CallSite site;
    NativeStack *stack;
    bool may_end_early;
    int own_frames;
} Unwinding;

/* x86-64 keeps the return address just below the caller's frame, and aarch64 further down. */
__attribute__((no_sanitize("address", "thread"))) static const uintptr_t *
slot_of(uintptr_t address, uintptr_t top, uintptr_t bottom) {
    const uintptr_t *slot = (const uintptr_t *)top - 1;
    for (int words = 0; words < FARTHEST_SLOT && (uintptr_t)slot >= bottom; words++, slot--)
        if (*slot == address)
            return slot;
    return NULL;
}

static _Unwind_Reason_Code visit(struct _Unwind_Context *context, void *argument) {
    Unwinding *unwinding = argument;
    NativeStack *stack = unwinding->stack;
    int is_signal_frame;
    uintptr_t address = _Unwind_GetIPInfo(context, &is_signal_frame),
              function = _Unwind_GetRegionStart(context);
    if (stack->count == 0 && address != unwinding->site.caller)
        return ++unwinding->own_frames < MOST_OWN_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
    /* Code without unwinding tables ends the stack, and is given the function of the frame before. */
    bool is_unknown =
        function > address || (stack->count > 0 && function == stack->functions[stack->count - 1] &&
                               _Unwind_FindEnclosingFunction((void *)address) == NULL);
    if (address == 0 || is_signal_frame || is_unknown || function == python_eval_function())
        return _URC_END_OF_STACK;
    stack->slots[stack->count] = slot_of(address, _Unwind_GetCFA(context), unwinding->site.frame);
    stack->returns[stack->count] = address;
    stack->functions[stack->count++] = function;
    LibraryRole role = unwinding->may_end_early ? role_at(address) : ORDINARY;
    if (role == TELLS_ALL)
        return _URC_END_OF_STACK;
    unwinding->may_end_early = role == ALLOCATES_FOR_OTHERS;
    bool is_greenlets = address >= greenlet_start && address < greenlet_end;
    return stack->count < MOST_NATIVE_FRAMES && !is_greenlets ? _URC_NO_REASON : _URC_END_OF_STACK;
}

void native_frames_unwind(CallSite site, bool may_end_early, NativeStack *stack) {
    int error = errno;
    stack->count = 0;
    if (site.caller != 0 && gate_enter()) {
        Unwinding unwinding = {site, stack, may_end_early, 0};
        if (!needs_the_loader) {
            _Unwind_Backtrace(visit, &unwinding);
        } else if (loader_lock(false)) {
            _Unwind_Backtrace(visit, &unwinding);
            loader_unlock();
        }
        gate_leave();
    }
    errno = error;
}

static size_t index_of(CallSite site, size_t size) {
    return mix(mix(site.caller, site.frame), size) % REMEMBERED;
}

/* Innermost first: each match shows that the next frame is there to be read. */
__attribute__((no_sanitize("address", "thread"))) static bool is_current(const NativeStack *stack) {
    for (size_t index = 1; index < stack->count; index++)
        if (stack->slots[index] == NULL || *stack->slots[index] != stack->returns[index])
            return false;
    return stack->count > 0;
}

static const NativeStack *recall(CallSite site, size_t size) {
    size_t index = index_of(site, size);
    bool is_same_site = remembered[index].site.caller == site.caller &&
                        remembered[index].site.frame == site.frame &&
                        remembered[index].is_sample == (size == 0);
    return is_same_site && is_current(&remembered[index].stack) ? &remembered[index].stack : NULL;
}

static void remember(CallSite site, size_t size, const NativeStack *stack) {
    remembered[index_of(site, size)].site = site;
    remembered[index_of(site, size)].is_sample = size == 0;
    remembered[index_of(site, size)].stack = *stack;
}

/* The size tells callers apart that take turns. Where it changes each time, the latest stack is the best
 * guess. */
const NativeStack *native_frames_recall(CallSite site, size_t size) {
    const NativeStack *known = recall(site, size);
    return known != NULL || size == 0 ? known : recall(site, ANY_SIZE);
}

void native_frames_remember(CallSite site, size_t size, const NativeStack *stack) {
    remember(site, size, stack);
    if (size != 0)
        remember(site, ANY_SIZE, stack);
}
