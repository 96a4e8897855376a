/* All is read through the kernel, since other threads may unmap it meanwhile. A system call costs far more
 * than the copy of a page, and neighbours are mostly read together, so the latest pages are kept. */
#include "heap_reader.h"

#include <string.h>

#include "peek.h"

enum { PAGE = 4 * KiB, PAGES_KEPT = 256 };

typedef struct {
    uintptr_t addresses[PAGES_KEPT];
    char pages[PAGES_KEPT][PAGE];
} Copies;

const Range *range_with(const Range *ranges, size_t count, uintptr_t address) {
    if (count == 0 || address < ranges[0].address ||
        address >= ranges[count - 1].address + ranges[count - 1].size)
        return NULL;
    for (size_t half; (half = count / 2) > 0; count -= half)
        ranges += ranges[half].address <= address ? half : 0;
    return address - ranges->address < ranges->size ? ranges : NULL;
}

static const char *copy_of(HeapReader *reader, uintptr_t page) {
    if (reader->copies.used == 0 && buffer_extend(&reader->copies, sizeof(Copies)) == NULL)
        return NULL;
    Copies *copies = ITEMS(reader->copies, Copies);
    size_t slot = mix(0, page / PAGE) % PAGES_KEPT;
    if (copies->addresses[slot] != page)
        copies->addresses[slot] = peek(copies->pages[slot], page, PAGE) ? page : 0;
    return copies->addresses[slot] != 0 ? copies->pages[slot] : NULL;
}

bool heap_read(HeapReader *reader, void *to, uintptr_t from, size_t size) {
    for (size_t done = 0, part; done < size; done += part) {
        size_t offset = (from + done) % PAGE;
        const char *copy = copy_of(reader, from + done - offset);
        if (copy == NULL)
            return false;
        part = size - done < PAGE - offset ? size - done : PAGE - offset;
        memcpy((char *)to + done, copy + offset, part);
    }
    return true;
}

/* pymalloc's pools are aligned, and begin with the size of their blocks, twice over. */
Range heap_python_block(HeapReader *reader, uintptr_t address) {
    enum { POOL = 16 * KiB, GRAIN = 16, SIZES = 32 };
    struct {
        uintptr_t links[4];
        uint32_t arena, size_index, next_offset, last_offset;
    } header;
    uintptr_t pool = address - address % POOL, first = pool + sizeof header;
    if (address < first || !heap_read(reader, &header, pool, sizeof header) || header.size_index >= SIZES)
        return (Range){0};
    size_t size = (header.size_index + 1) * GRAIN;
    return header.last_offset == POOL - size ? (Range){address - (address - first) % size, size} : (Range){0};
}

/* glibc keeps a block's size before it, and whether it is in use in the next block's. */
size_t heap_glibc_size(HeapReader *reader, uintptr_t start) {
    enum { PREVIOUS_IN_USE = 1, IS_MAPPED = 2, FLAGS = 15, SMALLEST = 32 };
    const Range *heap = range_with(reader->heaps, reader->count, start);
    uintptr_t header, next;
    if (heap == NULL || !heap_read(reader, &header, start - 8, sizeof header))
        return 0;
    uintptr_t size = header & ~(uintptr_t)FLAGS;
    if (header & 8 || size < SMALLEST || size > heap->address + heap->size - start + 16)
        return 0;
    if (header & IS_MAPPED) /* since glibc 2.43 the size leaves out the mapping's last 16 bytes */
        return (start + size) % PAGE <= 16 ? size - (start + size) % PAGE : 0;
    bool is_in_use = heap_read(reader, &next, start + size - 8, sizeof next) &&
                     (next & (PREVIOUS_IN_USE | IS_MAPPED | 8)) == PREVIOUS_IN_USE;
    return is_in_use && next >= SMALLEST && !(next >> 40) ? size - 8 : 0;
}

#ifdef __x86_64__
enum { GROUP_WIDTH = 16 };
#else
enum { GROUP_WIDTH = 8 };
#endif

/* The control bytes fill at least one group, with empty ones, and end with a copy of their first. */
static bool are_control_bytes(HeapReader *reader, uintptr_t control, size_t buckets) {
    enum { EMPTY = 0xFF };
    uint8_t first[GROUP_WIDTH], copy[GROUP_WIDTH];
    bool is_padded = buckets < GROUP_WIDTH;
    size_t count = buckets < 8 ? buckets : 8;
    return heap_read(reader, first, control, GROUP_WIDTH) && (!is_padded || first[buckets] == EMPTY) &&
           heap_read(reader, copy, control + (is_padded ? GROUP_WIDTH : buckets), count) &&
           memcmp(first, copy, count) == 0;
}

size_t heap_table_entry_size(HeapReader *reader, uintptr_t control, size_t buckets) {
    enum { LARGEST_ENTRY = 512, GROUP = 8, ROUNDING = 32 };
    if (!are_control_bytes(reader, control, buckets))
        return 0;
    for (size_t entry = 8; entry <= LARGEST_ENTRY && entry * buckets < control; entry += 8) {
        size_t needed = entry * buckets + buckets + GROUP;
        size_t size = heap_glibc_size(reader, control - entry * buckets);
        if (size >= needed && size - needed < (size % 16 == 0 ? PAGE : 0) + ROUNDING) /* mapped, or not */
            return entry;
    }
    return 0;
}
