#include "buffer.h"

#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { STEP = 64 * KiB }; /* a whole number of pages on every machine */

static _Atomic int64_t resident;

/* By system call, since another tracker may have hooked the functions. */
static bool grow(Buffer *buffer, size_t needed) {
    size_t capacity = (needed + buffer->capacity / 4 + STEP - 1) / STEP * STEP;
    long address =
        buffer->bytes == NULL
            ? syscall(SYS_mmap, NULL, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0L)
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
    if (buffer->bytes != NULL)
        syscall(SYS_munmap, buffer->bytes, buffer->capacity);
    resident -= (int64_t)buffer->capacity;
    *buffer = (Buffer){0};
}

int64_t buffers_resident(void) { return resident; }
