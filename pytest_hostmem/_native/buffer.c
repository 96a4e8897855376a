#include "buffer.h"

#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { STEP = 64 * KiB }; /* a whole number of pages on every machine */

enum { SPARES = 4 };

static _Atomic int64_t resident;

/* Mapping, filling and unmapping one step takes up to 150 microseconds, and each test needs a few. */
static char *_Atomic spares[SPARES];

static bool take_spare(Buffer *buffer) {
    for (int index = 0; index < SPARES && buffer->bytes == NULL; index++)
        buffer->bytes = atomic_exchange(&spares[index], NULL);
    buffer->capacity = buffer->bytes == NULL ? 0 : STEP;
    return buffer->bytes != NULL;
}

static bool keep_as_spare(char *bytes) {
    for (int index = 0; index < SPARES; index++)
        if (atomic_compare_exchange_strong(&spares[index], &(char *){NULL}, bytes))
            return true;
    return false;
}

/* By system call, since another tracker may have hooked the functions. */
static bool grow(Buffer *buffer, size_t needed) {
    if (buffer->bytes == NULL && needed <= STEP && take_spare(buffer))
        return true;
    size_t capacity = (needed + buffer->capacity / 4 + STEP - 1) / STEP * STEP;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE; /* far cheaper than a fault for each page */
    long address = buffer->bytes == NULL
                       ? syscall(SYS_mmap, NULL, capacity, PROT_READ | PROT_WRITE, flags, -1, 0L)
                       : syscall(SYS_mremap, buffer->bytes, buffer->capacity, capacity, MREMAP_MAYMOVE);
    if (address == -1)
        return false;
    buffer->bytes = (char *)address;
    resident += (int64_t)(capacity - buffer->capacity);
    memset(buffer->bytes + buffer->capacity, 0, capacity - buffer->capacity);
    buffer->capacity = capacity;
    return true;
}

void *buffer_extend(Buffer *buffer, size_t size) {
    if ((buffer->bytes == NULL || buffer->used + size > buffer->capacity) &&
        !grow(buffer, buffer->used + size + 1))
        return NULL;
    buffer->used += size;
    return memset(buffer->bytes + buffer->used - size, 0, size);
}

bool buffer_append(Buffer *buffer, const void *data, size_t size) {
    void *room = buffer_extend(buffer, size);
    if (room != NULL && size > 0)
        memcpy(room, data, size);
    return room != NULL;
}

void buffer_release(Buffer *buffer) {
    if (buffer->bytes != NULL && !(buffer->capacity == STEP && keep_as_spare(buffer->bytes))) {
        syscall(SYS_munmap, buffer->bytes, buffer->capacity);
        resident -= (int64_t)buffer->capacity;
    }
    *buffer = (Buffer){0};
}

int64_t buffers_resident(void) { return resident; }
