#include "origin.h"

#include <stdatomic.h>
#include <time.h>

#include "locks.h"

static const int64_t REUSED_FOR_NS = 2000000; /* as long as the poller sleeps */
/* Reading another thread's stack takes system calls. After so many in one window, large blocks share one too.
 */
enum { MOST_FRESH_READS = 256 };

static const void *_Atomic test_thread;
static _Atomic uint32_t test_region; /* also for threads without one of their own */
static THREAD_LOCAL uint32_t own_region;
static uint64_t frames[MOST_PYTHON_FRAMES];
static uint64_t running;
static int64_t running_at, fresh_reads;
/* Each of our own lines would give another thread's blocks a new stack, and hide that they pile up. */
static atomic_bool is_test_interrupted;

static int64_t nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

bool origin_is_test_thread(void) { return test_thread != NULL && python_thread_state() == test_thread; }

void origin_adopt_thread(void) {
    test_thread = python_thread_state();
    test_region = own_region;
    running_at = fresh_reads = 0;
    is_test_interrupted = false; /* a forked child may have inherited it from another thread */
    python_frames_forget();
}

bool origin_interrupt_test(bool is_interrupted) {
    return origin_is_test_thread() && atomic_exchange(&is_test_interrupted, is_interrupted);
}

void origin_set_region(uint32_t region) {
    own_region = region;
    if (origin_is_test_thread())
        test_region = region;
}

static bool is_running_held(void) { return is_test_interrupted && running_at != 0; }

uint64_t origin_of_test(void) {
    Stack head = {.region = test_region, .python = (uint16_t)python_frames_of(test_thread, frames)};
    uint64_t stack = stacks_add(head, frames, NULL, false);
    if (!is_running_held()) {
        running = stack;
        running_at = nanoseconds();
    }
    return stack;
}

static bool is_running_stale(bool is_exact) {
    if (is_running_held())
        return false;
    return (is_exact && fresh_reads++ < MOST_FRESH_READS) || nanoseconds() - running_at > REUSED_FOR_NS;
}

static uint64_t origin_of(const NativeStack *native, bool is_exact, bool is_sample) {
    Stack head = {.region = own_region != 0 ? own_region : test_region};
    if (!origin_is_test_thread())
        head.running = is_running_stale(is_exact) ? origin_of_test() : running;
    head.python = (uint16_t)python_frames_own(frames);
    head.native = native == NULL ? 0 : (uint16_t)native->count;
    return stacks_add(head, frames, native == NULL ? NULL : native->functions, is_sample);
}

uint64_t origin_of_caller(const NativeStack *native, bool is_exact) {
    return origin_of(native, is_exact, false);
}
uint64_t origin_of_sample(const NativeStack *native) { return origin_of(native, false, true); }
