#include "poller.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "interpose.h"
#include "last_words.h"
#include "locks.h"
#include "origin.h"
#include "tracker.h"

enum { STEP = 256 * KiB, MOST_SAMPLES = 1024, POLLS_AFTER_A_LOAD = 256, CLOSE_RANGE = 436, UNSHARE = 2 };
static const double PERIOD = 0.002, PERIOD_IN_A_CLIMB = 0.00025;

typedef struct {
    const char *path;
    ReadKind kind;
    bool is_done;
    Buffer *into;
    int error;
} ReadRequest;

/* `mutex` covers all of this, and is taken before the table lock. */
static struct Poller {
    pid_t process;
    pthread_mutex_t mutex;
    pthread_cond_t for_thread, from_thread, for_python;
    pthread_t thread;
    long thread_id;
    PollerFiles files;
    bool is_running, is_ready, is_sampling, is_woken, wakes_for_children, wakes_for_spikes;
    int64_t wakes_at, floor, written_at;
    int64_t mark, most_rss,
        faults;       /* the kernel's highest; the hooks' since the latest poll; the count then */
    uint64_t touched; /* at the latest rise */
    double polled_at, climbed_at;
    Reading polled, kept; /* of the latest poll, and of the latest sample */
    ReadRequest *request;
    size_t count;
} poller;

static PollerSample samples[MOST_SAMPLES];
static char text[STATUS_SIZE];
static THREAD_LOCAL volatile bool is_holding;

/* Fails in a signal handler that interrupted the holder of either lock, and in a forked child. */
static bool lock(void) {
    if (is_holding || tables_are_held() || poller.process != locks_owner())
        return false;
    is_holding = true;
    pthread_mutex_lock(&poller.mutex);
    return true;
}

static void unlock(void) {
    pthread_mutex_unlock(&poller.mutex);
    is_holding = false;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static bool wait_until(pthread_cond_t *condition, double deadline) {
    struct timespec time = {(time_t)deadline, (long)((deadline - (double)(time_t)deadline) * 1e9)};
    return pthread_cond_timedwait(condition, &poller.mutex, &time) == 0;
}

static void wake(void) {
    poller.is_woken = true;
    pthread_cond_signal(&poller.for_python);
}

static void keep(PollerSample sample) {
    if (poller.count ==
        MOST_SAMPLES) { /* Python has been kept out for long: the last place holds the highest */
        if (sample.reading.host >= samples[MOST_SAMPLES - 1].reading.host)
            samples[MOST_SAMPLES - 1] = sample;
    } else {
        samples[poller.count++] = sample;
    }
    poller.kept = sample.reading;
}

static void note_rise(PollerSample *sample) {
    int64_t height = sample->reading.host - poller.floor, unwritten = height - poller.written_at;
    sample->touched = tracker_totals(SPARE).touched;
    /* Memory that no block explains may go back unseen, so only polls can find its top below the mark. */
    if (sample->reading.host - poller.kept.host > 2 * (int64_t)(sample->touched - poller.touched) &&
        sample->reading.high - sample->reading.rss >= STEP)
        poller.climbed_at = sample->time;
    poller.touched = sample->touched;
    if (!tables_lock())
        return;
    sample->stack = origin_of_test();
    if (tracker_is_on && unwritten >= NOTABLE_REQUEST && unwritten >= height / 10) {
        poller.written_at = height;
        last_words_note_rise(sample->stack, (size_t)height);
        last_words_write((size_t)height);
    }
    tables_unlock();
}

/* RSS includes file pages. They are taken to have been at their most since the poll before. */
static int64_t take_spike(const Reading *reading) {
    int64_t most = MAX(poller.most_rss, reading->high > poller.mark ? reading->high : 0);
    poller.most_rss = 0;
    poller.mark = MAX(poller.mark, reading->high);
    return MAX(most - reading->rss - MAX(poller.polled.file - reading->file, 0), 0);
}

static int64_t take_faulted(void) {
    struct rusage usage;
    int64_t before = poller.faults;
    poller.faults = !tracker_is_on && getrusage(RUSAGE_SELF, &usage) == 0 ? usage.ru_minflt : 0;
    return before > 0 && poller.faults > 0 ? (poller.faults - before) * getpagesize() : 0;
}

static bool poll_once(Reading *reading) {
    PollerSample sample = {.time = now(), .still_until = poller.polled_at};
    const Reading *kept = &poller.kept;
    if (!status_read(poller.files.status, text, reading))
        return false;
    sample.spike = take_spike(reading);
    sample.faulted = take_faulted();
    sample.reading = poller.polled = *reading;
    poller.polled_at = sample.time;
    bool has_spiked = MIN(sample.spike, reading->host + sample.spike - kept->host) >= STEP;
    if (has_spiked || reading->host - kept->host >= STEP)
        note_rise(&sample);
    else if (kept->host - reading->host < STEP && llabs(reading->file - kept->file) < STEP &&
             reading->locked == kept->locked && sample.faulted < MiB)
        return true;
    keep(sample);
    if (poller.count >= MOST_SAMPLES / 2 || (has_spiked && poller.wakes_for_spikes))
        wake();
    return true;
}

void poller_sample(void) {
    int error = errno;
    Reading reading;
    if (lock()) {
        if (poller.is_sampling)
            poll_once(&reading);
        unlock();
    }
    errno = error;
}

void poller_before_a_fall(void) {
    int error = errno;
    if (lock()) {
        int64_t rss = poller.is_sampling ? status_rss(poller.files.statm) : 0;
        poller.most_rss = MAX(poller.most_rss, rss);
        unlock();
    }
    errno = error;
}

void poller_begin(Reading reading, int64_t floor, bool is_fresh) {
    if (!lock())
        return;
    /* The caller's reading can be older than a spike that is not this window's. */
    if (is_fresh || !status_read(poller.files.status, text, &poller.polled))
        poller.polled = reading;
    take_spike(&poller.polled);
    take_faulted();
    poller.kept = reading;
    poller.floor = floor;
    poller.written_at = 0;
    poller.count = 0;
    poller.polled_at = now();
    poller.is_sampling = true;
    if (tables_lock()) {
        last_words_set_floor(floor);
        tables_unlock();
    }
    unlock();
}

bool poller_end(Reading *reading) {
    if (!lock())
        return false;
    bool is_read = poll_once(reading);
    poller.is_sampling = false;
    unlock();
    return is_read;
}

bool poller_end_if_within(int64_t step, Reading *reading) {
    if (!lock())
        return false;
    bool is_quiet = poller.count == 0 && poll_once(reading) && poller.count == 0 &&
                    llabs(reading->host - poller.floor) < step;
    if (is_quiet)
        poller.is_sampling = false;
    unlock();
    return is_quiet;
}

void poller_take_samples(Buffer *into) {
    if (!lock())
        return;
    if (poller.count > 0 && buffer_append(into, samples, poller.count * sizeof *samples))
        poller.count = 0;
    unlock();
}

bool poller_wait(double seconds) {
    if (!lock())
        return true;
    for (double deadline = now() + seconds; !poller.is_woken && wait_until(&poller.for_python, deadline);) {
    }
    bool is_woken = poller.is_woken;
    poller.is_woken = false;
    unlock();
    return is_woken;
}

void poller_wake(void) {
    if (lock()) {
        wake();
        unlock();
    }
}

void poller_wake_at(int64_t level, bool for_children, bool for_spikes) {
    if (!lock())
        return;
    poller.wakes_at = level;
    poller.wakes_for_children = for_children;
    poller.wakes_for_spikes = for_spikes;
    unlock();
}

bool poller_sees_children(void) {
    siginfo_t unused;
    return waitid(P_ALL, 0, &unused, WEXITED | WNOHANG | WNOWAIT) == 0; /* reaps nobody */
}

static int read_whole(const ReadRequest *request) {
    enum { CHUNK = 16 * KiB };
    int descriptor = open(request->path, O_RDONLY | O_CLOEXEC);
    long size = descriptor < 0 ? -1 : CHUNK;
    while (size > 0) {
        void *room = buffer_extend(request->into, CHUNK);
        size = room == NULL
                   ? -1
                   : syscall(request->kind == A_FOLDER ? SYS_getdents64 : SYS_read, descriptor, room, CHUNK);
        request->into->used -= room == NULL ? 0 : (size_t)(CHUNK - (size > 0 ? size : 0));
    }
    int error = size < 0 ? errno : 0;
    if (descriptor >= 0)
        close(descriptor);
    return error;
}

static int read_several(ReadRequest each) {
    for (; each.path[0] != '\0'; each.path += strlen(each.path) + 1) {
        size_t start = each.into->used;
        if (read_whole(&each) != 0)
            each.into->used = start;
        if (buffer_extend(each.into, 1) == NULL)
            return ENOMEM;
    }
    return 0;
}

int poller_read(const char *path, ReadKind kind, Buffer *into) {
    ReadRequest request = {path, kind, false, into, ECANCELED};
    if (!lock())
        return ECANCELED;
    while (poller.request != NULL)
        pthread_cond_wait(&poller.from_thread, &poller.mutex);
    if (poller.is_running) {
        poller.request = &request;
        pthread_cond_signal(&poller.for_thread);
        while (!request.is_done)
            pthread_cond_wait(&poller.from_thread, &poller.mutex);
    }
    unlock();
    return request.error;
}

static void serve_request(void) {
    ReadRequest *request = poller.request;
    unlock();
    int error = request->kind == SEVERAL_FILES ? read_several(*request) : read_whole(request);
    lock();
    request->error = error;
    request->is_done = true;
    poller.request = NULL;
    pthread_cond_broadcast(&poller.from_thread);
}

/* A copy of the test's descriptors would keep its pipes open, so only ours are kept. */
static void leave_the_shared_descriptors(void) {
    PollerFiles files = poller.files;
    int kept[] = {files.status, files.statm, files.pagemap, files.last_words}, highest = 0;
    for (size_t index = 0; index < sizeof kept / sizeof *kept; index++)
        highest = kept[index] > highest ? kept[index] : highest;
    if (syscall(CLOSE_RANGE, highest + 1, ~0u, UNSHARE) != 0) { /* before Linux 5.9 */
        enum { MOST_CLOSED = 1 << 16 };
        if (unshare(CLONE_FILES) != 0)
            return;
        highest = getdtablesize() < MOST_CLOSED ? getdtablesize() : MOST_CLOSED;
    }
    for (int number = 0; number <= highest; number++)
        if (number != kept[0] && number != kept[1] && number != kept[2] && number != kept[3])
            syscall(SYS_close, number);
}

/* dlopen is counted before it has loaded anything, so one look is not enough. */
static void patch_new_libraries(void) {
    static uint32_t seen, polls_left;
    if (seen != interpose_loads()) {
        seen = interpose_loads();
        polls_left = POLLS_AFTER_A_LOAD;
    }
    if (polls_left > 0 && tracker_is_on) {
        unlock();
        polls_left -= interpose_update(false);
        lock();
    }
}

static void *run(void *unused) {
    Reading reading;
    leave_the_shared_descriptors();
    lock();
    poller.thread_id = syscall(SYS_gettid);
    poller.is_ready = true;
    pthread_cond_broadcast(&poller.from_thread);
    for (double due = now(); poller.is_running || poller.request != NULL;) {
        if (poller.request != NULL)
            serve_request();
        else if (wait_until(&poller.for_thread, due))
            continue;
        if (now() < due)
            continue;
        if (poller.is_sampling && poll_once(&reading)) {
            if (reading.host >= poller.wakes_at) {
                poller.wakes_at = INT64_MAX;
                if (reading.host != poller.kept.host)
                    keep((PollerSample){.time = now(), .still_until = poller.polled_at, .reading = reading});
                wake();
            }
            if (poller.wakes_for_children && poller_sees_children())
                wake();
        }
        patch_new_libraries();
        due = now() + (now() - poller.climbed_at < PERIOD ? PERIOD_IN_A_CLIMB : PERIOD);
    }
    unlock();
    return unused;
}

static void adopt_process(void) {
    pthread_condattr_t monotonic;
    poller = (struct Poller){.mutex = PTHREAD_MUTEX_INITIALIZER, .wakes_at = INT64_MAX};
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&poller.for_thread, &monotonic);
    pthread_cond_init(&poller.from_thread, &monotonic);
    pthread_cond_init(&poller.for_python, &monotonic);
    poller.process = getpid();
}

int poller_start(PollerFiles files) {
    if (poller.process != getpid())
        adopt_process();
    if (!lock())
        return EBUSY;
    int error = EBUSY;
    if (!poller.is_running) {
        sigset_t all, before;
        poller.files = files;
        poller.is_ready = false;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before); /* a new thread inherits the mask */
        error = pthread_create(&poller.thread, NULL, run, NULL);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        poller.is_running = error == 0;
        while (poller.is_running && !poller.is_ready)
            pthread_cond_wait(&poller.from_thread, &poller.mutex);
        if (tables_lock()) {
            last_words_use(files.last_words, files.status);
            tables_unlock();
        }
    }
    unlock();
    return error;
}

void poller_stop(void) {
    if (!lock())
        return;
    bool was_running = poller.is_running;
    poller.is_running = false;
    pthread_cond_signal(&poller.for_thread);
    unlock();
    if (!was_running)
        return;
    pthread_join(poller.thread, NULL);
    while (syscall(SYS_tgkill, getpid(), poller.thread_id, 0) == 0) /* the kernel counts it a moment longer */
        sched_yield();
}
