#include "locks.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* A thread inside the gate may itself be waiting for the one that closes it. */
enum { PAUSE_NS = 50000, MOST_PAUSES = 2000 };

static pthread_mutex_t mutex = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
static _Atomic pid_t owner;
static atomic_int inside, closers;
static THREAD_LOCAL volatile bool is_holding, is_inside;
static THREAD_LOCAL int saved_errno;

/* getpid is a system call. A page that the kernel wipes in a child tells the same for nothing. */
static _Atomic bool *_Atomic unless_forked;

static bool is_owner(void) { return unless_forked != NULL ? *unless_forked : getpid() == owner; }

static void mark_owner(void) {
    if (unless_forked == NULL) {
        void *page =
            (void *)syscall(SYS_mmap, NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (page != MAP_FAILED && syscall(SYS_madvise, page, 1, MADV_WIPEONFORK) == 0)
            unless_forked = page;
    }
    if (unless_forked != NULL)
        *unless_forked = true;
    owner = getpid();
}

void locks_disown(void) {
    if (unless_forked != NULL)
        *unless_forked = false;
}

int locks_owner(void) { return is_owner() ? owner : getpid(); }

uint32_t locks_holder(void) {
    static THREAD_LOCAL pid_t process, thread;
    if (process != owner) {
        process = owner;
        thread = (pid_t)syscall(SYS_gettid);
    }
    return (uint32_t)thread;
}

/* The lock is not held across a fork: other libraries' fork handlers wait for threads that allocate. */
bool tables_lock(void) {
    if (is_holding || !is_owner())
        return false;
    is_holding = true;
    saved_errno = errno;
    pthread_mutex_lock(&mutex);
    return true;
}

void tables_unlock(void) {
    pthread_mutex_unlock(&mutex);
    errno = saved_errno;
    is_holding = false;
}

bool tables_are_held(void) { return is_holding; }

bool gate_enter(void) {
    if (is_inside)
        return false;
    is_inside = true;
    inside++;
    if (closers > 0)
        gate_leave();
    return is_inside;
}

void gate_leave(void) {
    inside--;
    is_inside = false;
}

void gate_close(void) {
    int error = errno;
    closers++;
    for (int pauses = 0; inside > is_inside && pauses < MOST_PAUSES; pauses++)
        syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = PAUSE_NS}, NULL);
    errno = error;
}

void gate_open(void) { closers--; }

bool locks_adopt(void) {
    pid_t earlier = owner;
    if (earlier == getpid())
        return false;
    mutex = (pthread_mutex_t)PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
    inside = closers = 0;
    mark_owner();
    return earlier != 0;
}
