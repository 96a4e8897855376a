/* Growing memory that comes straight from the kernel, so that it can be used inside malloc. */
#ifndef HOSTMEM_BUFFER_H
#define HOSTMEM_BUFFER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { KiB = 1024, MiB = 1024 * KiB };

typedef struct {
    char *bytes;
    size_t used, capacity;
} Buffer;

#define ITEMS(buffer, type) ((type *)(void *)(buffer).bytes)
#define COUNT(buffer, type) ((buffer).used / sizeof(type))

/* Adds `size` zeroed bytes, which may move the others. NULL if the kernel has none. */
void *buffer_extend(Buffer *buffer, size_t size);
bool buffer_append(Buffer *buffer, const void *data, size_t size);
void buffer_release(Buffer *buffer);

/* All buffers together. Every byte is resident, so readings of the process can leave them out exactly. */
int64_t buffers_resident(void);

static inline uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9E3779B97F4A7C15u;
    return hash ^ (hash >> 29);
}

#endif
