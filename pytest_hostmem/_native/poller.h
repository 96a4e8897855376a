/* A thread that reads the kernel's counters, and keeps a sample whenever they have moved.
 *
 * It never runs Python, blocks every signal, and has a table of descriptors of its own, so no test can notice
 * it. The kernel's high-water mark is the user's, and is only read. It tells of a spike that is the process's
 * highest so far, and the hooks tell of the others.
 */
#ifndef HOSTMEM_POLLER_H
#define HOSTMEM_POLLER_H

#include "buffer.h"
#include "status.h"

/* The layout is read by _host/poller.py. */
typedef struct {
    double time, still_until; /* the second is of the poll before */
    uint64_t touched;         /* the tracker's total */
    uint64_t stack;           /* where the test was, for a rise */
    int64_t spike;            /* how much higher host memory has been since the poll before */
    int64_t faulted;          /* without the tracker: the least that page faults have brought in since then */
    Reading reading;
} PollerSample;

typedef struct {
    int status, statm, pagemap, last_words;
} PollerFiles;

int poller_start(PollerFiles files); /* 0, or an error number */
void poller_stop(void);

/* Samples are kept between these two. */
void poller_begin(Reading reading, int64_t floor, bool is_fresh);
bool poller_end(Reading *reading);
/* Only if no sample was kept, and host memory is within `step` of the floor. Otherwise sampling goes on. */
bool poller_end_if_within(int64_t step, Reading *reading);

/* From any thread. The second is far cheaper, and only notes RSS for the next poll. */
void poller_sample(void);
void poller_before_a_fall(void);
void poller_take_samples(Buffer *into);

/* For the thread that runs our Python. It is woken when host memory reaches `level`, when samples pile up, by
 * `poller_wake`, and if it asks for that, by a child process or by a spike that no poll saw. */
bool poller_wait(double seconds); /* whether it was woken */
void poller_wake(void);
void poller_wake_at(int64_t level, bool for_children, bool for_spikes);
bool poller_sees_children(void);

/* A folder gives its entries as getdents64 does. Several files are named by paths that end with an empty one.
 * Each one's text is followed by a zero, and is empty if it cannot be read. */
typedef enum { A_FILE, A_FOLDER, SEVERAL_FILES } ReadKind;

/* Has the thread read it. Returns 0, or an error number. */
int poller_read(const char *path, ReadKind kind, Buffer *into);

#endif
