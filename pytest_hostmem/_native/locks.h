/* The two guards of code that runs inside other people's malloc. */
#ifndef HOSTMEM_LOCKS_H
#define HOSTMEM_LOCKS_H

#include <stdbool.h>
#include <stdint.h>

/* Found at a fixed offset: the general model can call malloc at a thread's first access. */
#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))

/* The table lock covers the blocks, the windows and the stacks. Its holder calls neither malloc nor the
 * loader, runs no Python, and cannot be cancelled. Locking fails where it could deadlock: in a signal handler
 * that interrupted the holder, and in a forked child. `errno` is restored on unlocking. */
bool tables_lock(void);
void tables_unlock(void);
uint32_t locks_holder(void); /* the caller's thread id */
int locks_owner(void);       /* this process's id, mostly without a system call */
void locks_disown(void);     /* in a child, for emulators that only pretend to wipe pages */
bool tables_are_held(void);  /* by this thread */

/* The loader gate. Unwinding and patching take the loader's locks, so they pass this gate, and stay out while
 * it is closed: during a fork, whose child would inherit a held lock. */
bool gate_enter(void);
void gate_leave(void);
void gate_close(void);
void gate_open(void);

/* Makes both this process's. Returns whether they were another's, whose tables may be half changed. */
bool locks_adopt(void);

#endif
