/* Native memory has no types, so any word that could be a pointer into the heap is taken for one.
 *
 * Libraries' own globals are never entered: what only they lead to is native. All is read through the kernel,
 * since other threads may free it meanwhile.
 */
#include "targets.h"

#include "peek.h"

enum { WORDS_AT_ONCE = 512, UNKNOWN_SIZE = 192, WORK_OF_A_READ = 16, LONGEST_MARKED = 1 << 18 };

/* Memory that was reused is full of stale pointers, and a large block is easily hit by one. An owner points
 * to its block's start, so only such a pointer is believed. SQLite's point to the end of a page. */
enum { EASILY_HIT = 8 * KiB, LONGEST_HEADER = 256 };

/* This near to an object, a pointer into the middle of a block is followed too: protobuf's lead into its
 * arenas. */
enum { CLOSE = 2 };

/* One stale pointer can lead on to the whole heap. An autograd graph has a few blocks for each operation. */
enum { FAR = 3, MOST_FAR_BLOCKS = 100000 };

typedef struct {
    uintptr_t pointer;
    uint32_t owner, hops;
} Pending;

static size_t bit_of(uint64_t granule) { return mix(0, granule) % (64 * FILTER_WORDS); }

bool targets_prepare(Targets *targets) {
    for (const Range *range = targets->ranges; range < targets->ranges + targets->count; range++) {
        uint64_t first = range->address >> GRANULE_BITS,
                 last = (range->address + range->size) >> GRANULE_BITS;
        for (uint64_t granule = first; granule <= last && granule < first + LONGEST_MARKED; granule++)
            targets->filter[bit_of(granule) / 64] |= 1ull << bit_of(granule) % 64;
    }
    targets->unclaimed = targets->count;
    return buffer_extend(&targets->claims, targets->count * sizeof(Claim)) != NULL;
}

void targets_release(Targets *targets) {
    buffer_release(&targets->claims);
    buffer_release(&targets->pending);
    map_release(&targets->followed);
}

static const Range *range_with(const Range *ranges, size_t count, uintptr_t address) {
    size_t low = 0;
    for (size_t high = count; low < high;) {
        size_t middle = (low + high) / 2;
        if (ranges[middle].address + ranges[middle].size > address)
            high = middle;
        else
            low = middle + 1;
    }
    return low < count && ranges[low].address <= address ? &ranges[low] : NULL;
}

Claim *targets_hit(Targets *targets, uintptr_t address) {
    size_t bit = bit_of(address >> GRANULE_BITS);
    const Range *range = targets->filter[bit / 64] >> bit % 64 & 1
                             ? range_with(targets->ranges, targets->count, address)
                             : NULL;
    Claim *claim = range == NULL ? NULL : &ITEMS(targets->claims, Claim)[range - targets->ranges];
    return claim != NULL && claim->owner == 0 ? claim : NULL;
}

void targets_claim(Targets *targets, Claim *claim, uint32_t owner, uint32_t hops) {
    *claim = (Claim){owner, hops};
    targets->unclaimed--;
}

void targets_queue_pointer(Targets *targets, uintptr_t pointer, uint32_t owner, uint32_t hops) {
    if (pointer % sizeof pointer != 0 || range_with(targets->heaps, targets->heap_count, pointer) == NULL ||
        map_get(&targets->followed, pointer) != 0)
        return;
    if (!map_put(&targets->followed, pointer, 1) ||
        !buffer_append(&targets->pending, &(Pending){pointer, owner, hops}, sizeof(Pending)))
        targets->work_left = 0; /* so that the search does not count as finished */
}

/* glibc keeps a block's size before it, and whether it is in use in the next block's. 0 if it is no block's
 * start. */
static size_t size_in_glibc(Targets *targets, uintptr_t start, uintptr_t header) {
    enum { PREVIOUS_IN_USE = 1, IS_MAPPED = 2, FLAGS = 15, SMALLEST = 32 };
    const Range *heap = range_with(targets->heaps, targets->heap_count, start);
    uintptr_t size = header & ~(uintptr_t)FLAGS,
              room = heap == NULL ? 0 : heap->address + heap->size - start + 16, next = 0;
    if (header & 8 || size < SMALLEST || size > room)
        return 0;
    if (header & IS_MAPPED)
        return (start - 16 + size) % 4096 == 0 ? size - 16 : 0;
    bool is_in_use = peek(&next, start + size - 8, sizeof next) &&
                     (next & (PREVIOUS_IN_USE | IS_MAPPED | 8)) == PREVIOUS_IN_USE;
    return is_in_use && next >= SMALLEST && !(next >> 40) ? size - 8 : 0;
}

static size_t size_behind(Targets *targets, uintptr_t pointer, bool is_close) {
    uintptr_t words[5]; /* two before it, and an object's head */
    if (!peek(words, pointer - 16, sizeof words))
        return 0;
    size_t size = targets->size_as_object(targets->context, pointer, words + 2, is_close);
    if (size != SIZE_MAX)
        return size;
    if (!targets->is_glibc)
        return UNKNOWN_SIZE;
    size_t prefix = pointer % 16; /* SQLite and others put a word of their own first */
    size = size_in_glibc(targets, pointer - prefix, words[prefix == 0]);
    return size > prefix ? size - prefix : is_close ? UNKNOWN_SIZE : 0;
}

bool targets_is_believed(Targets *targets, const Claim *claim, uintptr_t pointer) {
    const Range *range = &targets->ranges[claim - ITEMS(targets->claims, Claim)];
    return range->size < EASILY_HIT || pointer - range->address <= LONGEST_HEADER;
}

/* Any word can pass for the header of a huge block, and the same pages would be read from each such word. */
static bool is_new_page(Targets *targets, uintptr_t address) {
    uint64_t key = address | 4095; /* no pointer that is followed is odd */
    return map_get(&targets->followed, key) == 0 && map_put(&targets->followed, key, 1);
}

static void follow(Targets *targets, Pending from, uint32_t most_hops) {
    uintptr_t words[WORDS_AT_ONCE];
    size_t left = size_behind(targets, from.pointer, from.hops <= CLOSE) / sizeof *words;
    targets->work_left -= WORK_OF_A_READ;
    /* A stretch without a pointer is data, as in a tensor. */
    for (bool has_pointers = true; has_pointers && left > 0 && targets->work_left > 0;) {
        size_t count = left < WORDS_AT_ONCE ? left : WORDS_AT_ONCE;
        has_pointers = false;
        if (!peek(words, from.pointer, count * sizeof *words))
            return;
        for (size_t index = 0; index < count; index++) {
            if (range_with(targets->heaps, targets->heap_count, words[index]) == NULL)
                continue;
            has_pointers = true;
            Claim *claim = targets_hit(targets, words[index]);
            if (claim != NULL && targets_is_believed(targets, claim, words[index]))
                targets_claim(targets, claim, from.owner, from.hops);
            if (from.hops < most_hops)
                targets_queue_pointer(targets, words[index], from.owner, from.hops + 1);
        }
        targets->work_left -= (int64_t)(WORK_OF_A_READ + count / 8);
        from.pointer += count * sizeof *words;
        left -= count;
        has_pointers = has_pointers && (left == 0 || is_new_page(targets, from.pointer));
    }
}

void targets_follow_pointers(Targets *targets, uint32_t most_hops) {
    for (size_t next = 0, far = 0; next < COUNT(targets->pending, Pending) && far < MOST_FAR_BLOCKS; next++) {
        if (targets->unclaimed == 0 || targets->work_left <= 0)
            break;
        far += ITEMS(targets->pending, Pending)[next].hops > FAR;
        follow(targets, ITEMS(targets->pending, Pending)[next], most_hops);
    }
    targets->pending.used = 0;
}
