/* Reads the heaps for a holder search, and tells where their blocks end. */
#ifndef HOSTMEM_HEAP_READER_H
#define HOSTMEM_HEAP_READER_H

#include "buffer.h"

typedef struct {
    uint64_t address, size;
} Range;

typedef struct {
    const Range *heaps; /* sorted: where malloc and Python keep their blocks */
    size_t count;
    Buffer copies;
} HeapReader;

/* Of sorted ranges. NULL if none has it. */
const Range *range_with(const Range *ranges, size_t count, uintptr_t address);

static inline bool heap_has(const HeapReader *reader, uintptr_t address) {
    return range_with(reader->heaps, reader->count, address) != NULL;
}

bool heap_read(HeapReader *reader, void *to, uintptr_t from, size_t size);

/* The block of Python's allocator that the address lies in. Its size is 0 if there is none. */
Range heap_python_block(HeapReader *reader, uintptr_t address);

/* The size of glibc's block that starts there. 0 if none does, or it is free. */
size_t heap_glibc_size(HeapReader *reader, uintptr_t start);

/* Rust's HashMap points between its entries, which lie before, and their control bytes. Gives the size of an
 * entry if one of glibc's blocks has just that layout, and else 0. */
size_t heap_table_entry_size(HeapReader *reader, uintptr_t control, size_t buckets);

#endif
