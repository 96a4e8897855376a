#include "status.h"

#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "buffer.h"

/* Moves `*text` past the label, or to NULL if this or an earlier label is missing. */
static int64_t number_after(const char **text, const char *label) {
    *text = *text == NULL ? NULL : strstr(*text, label);
    return *text == NULL ? 0 : atoll(*text += strlen(label));
}

bool status_read(int status, char *buffer, Reading *reading) {
    long size = syscall(SYS_pread64, status, buffer, STATUS_SIZE - 1, 0L);
    buffer[size > 0 ? size : 0] = '\0';
    const char *text = buffer;
    reading->locked = number_after(&text, "\nVmLck:") * KiB;
    reading->high = number_after(&text, "\nVmHWM:") * KiB;
    reading->anonymous = number_after(&text, "\nRssAnon:") * KiB;
    reading->file = number_after(&text, "\nRssFile:") * KiB;
    reading->shared = number_after(&text, "\nRssShmem:") * KiB;
    reading->mapped = number_after(&text, "\nVmData:") * KiB - buffers_resident();
    reading->swapped = number_after(&text, "\nVmSwap:") * KiB;
    reading->threads = number_after(&text, "\nThreads:");
    reading->host = reading->anonymous + reading->shared + reading->swapped - buffers_resident();
    reading->rss = reading->anonymous + reading->shared + reading->file;
    return text != NULL;
}

int64_t status_rss(int statm) {
    char buffer[128];
    long size = syscall(SYS_pread64, statm, buffer, sizeof buffer - 1, 0L);
    buffer[size > 0 ? size : 0] = '\0';
    const char *text = buffer;
    return number_after(&text, " ") * getpagesize();
}
