#include "locks.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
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

/* The lock is not held across a fork: other libraries' fork handlers wait for threads that allocate. */
bool tables_lock(void) {
    if (is_holding || getpid() != owner)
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
    owner = getpid();
    return earlier != 0;
}
