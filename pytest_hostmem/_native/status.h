/* The kernel's counters for this process. */
#ifndef HOSTMEM_STATUS_H
#define HOSTMEM_STATUS_H

#include <stdbool.h>
#include <stdint.h>

enum { STATUS_SIZE = 16384 };

/* The fields of `Reading` in _model/readings.py. */
typedef struct {
    int64_t anonymous, shared, file, swapped, high, locked, mapped, threads, host, rss;
} Reading;

/* `status` is a descriptor of /proc/self/status, and `text` has room for STATUS_SIZE bytes. */
bool status_read(int status, char *text, Reading *reading);

/* Far cheaper than a reading. `statm` is a descriptor of /proc/self/statm. RSS is 0 if that cannot be read.
 */
int64_t status_rss(int statm);

#endif
