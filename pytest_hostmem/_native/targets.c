/* Native memory has no types, so any word that could be a pointer into the heap is taken for one.
 *
 * No pointer into a library's globals is followed: what only they lead to belongs to no object.
 */
#include "targets.h"

#include <string.h>

enum { WORDS_AT_ONCE = 512, UNKNOWN_SIZE = 192, WORK_OF_A_READ = 16, LONGEST_MARKED = 1 << 18 };

/* Memory that was reused is full of stale pointers, and a large block is easily hit by one. An owner points
 * to its block's start, so only such a pointer is believed. SQLite's point to the end of a page. */
enum { EASILY_HIT = 8 * KiB, LONGEST_HEADER = 256 };

/* One stale pointer can lead on to the whole heap. So only so many far blocks are read since the last claim.
 */
enum { FAR = 3, MOST_FAR_BLOCKS = 100000, MOST_AT_ANY_DEPTH = 1000000 };

/* What a tensor or a node owns lies within a few hops, so no stale pointer in them leads far. A graph pays
 * for its own reading, or a long one would use up the work before its saved tensors are reached. */
enum { HOPS_IN_TORCH = 4, HOPS_TO_A_NODE = 2, WORK_OF_A_NODE = 256, MOST_PAID_NODES = 100000 };
enum { SHARED_COUNTS = 16 }; /* the bytes before a node that std::make_shared has made */

static size_t bit_of(uint64_t granule) { return mix(0, granule) % (64 * FILTER_WORDS); }

bool targets_prepare(Targets *targets, const Range *hidden) {
    if (!buffer_append(&targets->ranges, hidden, targets->count * sizeof(Range)))
        return false;
    for (size_t index = 0; index < targets->count; index++) {
        Range *range = &ITEMS(targets->ranges, Range)[index];
        range->address = ~range->address;
        uint64_t first = range->address >> GRANULE_BITS,
                 last = (range->address + range->size) >> GRANULE_BITS;
        for (uint64_t granule = first; granule <= last && granule < first + LONGEST_MARKED; granule++)
            targets->filter[bit_of(granule) / 64] |= 1ull << bit_of(granule) % 64;
    }
    targets->unclaimed = targets->count;
    targets->autograd.heap = &targets->heap;
    return buffer_extend(&targets->claims, targets->count * sizeof(Claim)) != NULL;
}

void targets_release(Targets *targets) {
    buffer_release(&targets->ranges);
    buffer_release(&targets->claims);
    buffer_release(&targets->near.items);
    buffer_release(&targets->far.items);
    buffer_release(&targets->heap.copies);
    map_release(&targets->followed);
    map_release(&targets->autograd.classes);
    map_release(&targets->nodes);
}

Claim *targets_hit(Targets *targets, uintptr_t address) {
    size_t bit = bit_of(address >> GRANULE_BITS);
    const Range *ranges = ITEMS(targets->ranges, Range);
    const Range *range =
        targets->filter[bit / 64] >> bit % 64 & 1 ? range_with(ranges, targets->count, address) : NULL;
    Claim *claim = range == NULL ? NULL : &ITEMS(targets->claims, Claim)[range - ranges];
    return claim != NULL && claim->owner == 0 ? claim : NULL;
}

void targets_claim(Targets *targets, Claim *claim, uint32_t owner, uint32_t hops) {
    *claim = (Claim){owner, hops};
    targets->unclaimed--;
}

/* Neighbours share an entry of `followed`, with a bit for each word, so that the table fits the caches. */
enum { WORDS_AN_ENTRY = 32, ENTRY = WORDS_AN_ENTRY * sizeof(uintptr_t) };

static uint64_t key_of(Pending pending) { return pending.pointer / ENTRY * ENTRY | (pending.buckets != 0); }

static uint32_t word_of(Pending pending) { return 1u << pending.pointer % ENTRY / sizeof(uintptr_t); }

static void append(Targets *targets, Pending pending) {
    Line *line = pending.hops > FAR && pending.reach == 0 ? &targets->far : &targets->near;
    if (!buffer_append(&line->items, &pending, sizeof pending))
        targets->work_left = 0; /* so that the search does not count as finished */
}

static void queue(Targets *targets, Pending pending) {
    if (pending.pointer % sizeof pending.pointer != 0)
        return;
    uint32_t words = map_get(&targets->followed, key_of(pending));
    if (words & word_of(pending))
        return;
    if (map_put(&targets->followed, key_of(pending), words | word_of(pending)))
        append(targets, pending);
    else
        targets->work_left = 0;
}

static void unqueue(Targets *targets, Pending pending) {
    uint32_t others = map_get(&targets->followed, key_of(pending)) & ~word_of(pending);
    if (others == 0)
        map_remove(&targets->followed, key_of(pending));
    else
        map_put(&targets->followed, key_of(pending), others);
}

void targets_avoid(Targets *targets, const void *block) {
    Pending pending = {.pointer = (uintptr_t)block};
    map_put(&targets->followed, key_of(pending),
            map_get(&targets->followed, key_of(pending)) | word_of(pending));
}

void targets_queue_pointer(Targets *targets, uintptr_t pointer, uint32_t owner, uint32_t hops) {
    if (heap_has(&targets->heap, pointer))
        queue(targets, (Pending){.pointer = pointer, .owner = owner, .hops = hops});
}

/* A table is its pointer and its buckets less one, in the order that Rust's compiler chose. */
void targets_queue_table(Targets *targets, const uintptr_t pair[2], uint32_t owner, uint32_t hops) {
    uintptr_t mask = pair[0] < pair[1] ? pair[0] : pair[1], control = pair[0] ^ pair[1] ^ mask;
    if (targets->is_glibc && mask >= 3 && mask < 1 << 28 && (mask & (mask + 1)) == 0 &&
        heap_has(&targets->heap, control))
        queue(targets, (Pending){control, owner, hops, (uint32_t)mask + 1, 0});
}

static size_t size_behind(Targets *targets, Pending *from) {
    uintptr_t pointer = from->pointer, head[3];
    if (!heap_read(&targets->heap, head, pointer, sizeof head))
        return 0;
    size_t size = targets->size_as_object(targets->context, from, head);
    if (size != SIZE_MAX) {
        from->reach += from->reach != 0; /* Python's objects have no stale pointers */
        return size;
    }
    size_t prefix = pointer % 16; /* SQLite and others put a word of their own first */
    if (map_get(&targets->nodes, pointer) != 0 && heap_glibc_size(&targets->heap, pointer) == 0)
        prefix = SHARED_COUNTS;
    if (targets->is_glibc && (size = heap_glibc_size(&targets->heap, pointer - prefix)) > prefix)
        return size - prefix;
    if (targets->is_glibc && from->hops > CLOSE)
        return 0;
    /* Past the end of one of Python's small blocks lie other objects, and dead ones. */
    Range block = heap_python_block(&targets->heap, pointer);
    return block.size == 0 ? UNKNOWN_SIZE : block.address == pointer ? block.size : 0;
}

bool targets_is_believed(Targets *targets, const Claim *claim, uintptr_t pointer) {
    const Range *range = &ITEMS(targets->ranges, Range)[claim - ITEMS(targets->claims, Claim)];
    return pointer % sizeof pointer == 0 &&
           (range->size < EASILY_HIT || pointer - range->address <= LONGEST_HEADER);
}

/* Any word can pass for the header of a huge block, and the same pages would be read from each such word. */
static bool is_new_page(Targets *targets, uintptr_t address) {
    uint64_t key = address | 4095; /* neither a pointer nor a table has such a key */
    return map_get(&targets->followed, key) == 0 && map_put(&targets->followed, key, 1);
}

/* Returns whether any of the words points into a heap. */
static bool read_words(Targets *targets, Pending from, size_t count, uint32_t most_hops) {
    uintptr_t words[WORDS_AT_ONCE];
    bool has_pointers = false;
    most_hops = from.reach != 0 ? from.reach : most_hops;
    targets->work_left -= (int64_t)(WORK_OF_A_READ + count / 8);
    if (!heap_read(&targets->heap, words, from.pointer, count * sizeof *words))
        return false;
    for (size_t index = 0; index < count; index++) {
        Claim *claim = targets_hit(targets, words[index]); /* shared memory lies outside the heaps */
        if (claim != NULL && targets_is_believed(targets, claim, words[index]))
            targets_claim(targets, claim, from.owner, from.hops);
        if (index > 0 && from.hops < most_hops && from.reach == 0)
            targets_queue_table(targets, &words[index - 1], from.owner, from.hops + 1);
        if (!heap_has(&targets->heap, words[index]))
            continue;
        has_pointers = true;
        if (from.hops < most_hops)
            queue(targets, (Pending){words[index], from.owner, from.hops + 1, 0, from.reach});
    }
    return has_pointers;
}

/* A stale pointer may have queued it already, for another owner. */
static void queue_node(Targets *targets, Pending node) {
    if (autograd_class_of(&targets->autograd, node.pointer) != AUTOGRAD_NODE ||
        map_get(&targets->nodes, node.pointer) != 0)
        return;
    Claim *claim = targets_hit(targets, node.pointer);
    if (claim != NULL)
        targets_claim(targets, claim, node.owner, node.hops);
    targets_avoid(targets, (const void *)node.pointer);
    targets->work_left +=
        targets->work_left > 0 && targets->nodes.count < MOST_PAID_NODES ? WORK_OF_A_NODE : 0;
    if (map_put(&targets->nodes, node.pointer, 1))
        append(targets, node);
    else
        targets->work_left = 0;
}

/* All nodes are equally near, so the far end of a long graph is its owner's before any stale pointer's. */
static void queue_graph(Targets *targets, Pending from, uintptr_t top) {
    Pending node = {top, from.owner, from.hops + HOPS_TO_A_NODE, 0,
                    from.hops + HOPS_TO_A_NODE + HOPS_IN_TORCH};
    size_t next = COUNT(targets->near.items, Pending);
    queue_node(targets, node);
    for (; next < COUNT(targets->near.items, Pending) && targets->work_left > 0; next++) {
        Range edges =
            autograd_edges_of(&targets->autograd, ITEMS(targets->near.items, Pending)[next].pointer);
        for (size_t offset = 0; offset < edges.size && --targets->work_left > 0; offset += sizeof top)
            if (heap_read(&targets->heap, &node.pointer, edges.address + offset, sizeof top))
                queue_node(targets, node);
    }
}

/* Only a tensor owns a graph, or the Python object of its top node. One that another tensor or a node points
 * to is on that one's graph, or the pointer is stale. Gives the reach from here. */
static uint32_t enter_torch(Targets *targets, Pending from) {
    Autograd *autograd = &targets->autograd;
    TorchClass kind = from.reach == 0 ? autograd_class_of(autograd, from.pointer) : NOT_OF_TORCH;
    if (kind == TENSOR_IMPL) {
        queue_graph(targets, from, autograd_node_of(autograd, from.pointer));
        queue_graph(targets, from, autograd_node_of(autograd, autograd_gradient_of(autograd, from.pointer)));
    } else if (kind == AUTOGRAD_NODE && from.hops == 1) {
        queue_graph(targets, from, from.pointer);
    }
    return kind == NOT_OF_TORCH ? from.reach : from.hops + HOPS_IN_TORCH;
}

static void follow_block(Targets *targets, Pending from, uint32_t most_hops) {
    from.reach = enter_torch(targets, from);
    size_t left = size_behind(targets, &from) / sizeof(uintptr_t);
    targets->work_left -= WORK_OF_A_READ;
    /* A stretch without a pointer is data, as in a tensor. */
    for (bool has_pointers = true; has_pointers && left > 0 && targets->work_left > 0;) {
        size_t count = left < WORDS_AT_ONCE ? left : WORDS_AT_ONCE;
        has_pointers = read_words(targets, from, count, most_hops);
        from.pointer += count * sizeof(uintptr_t);
        left -= count;
        has_pointers = has_pointers && (left == 0 || is_new_page(targets, from.pointer));
    }
}

/* Only the entries that are in use, since the others have stale pointers. */
static void follow_table(Targets *targets, Pending from, uint32_t most_hops) {
    enum { IS_UNUSED = 0x80 };
    size_t size = heap_table_entry_size(&targets->heap, from.pointer, from.buckets);
    Claim *claim = size == 0 ? NULL : targets_hit(targets, from.pointer);
    if (claim != NULL)
        targets_claim(targets, claim, from.owner, from.hops);
    targets->work_left -= WORK_OF_A_READ + (size == 0 ? 0 : from.buckets / 8);
    for (size_t index = 0; size != 0 && index < from.buckets && targets->work_left > 0; index++) {
        uint8_t control;
        Pending entry = {from.pointer - (index + 1) * size, from.owner, from.hops, 0, 0};
        if (heap_read(&targets->heap, &control, from.pointer + index, 1) && !(control & IS_UNUSED))
            read_words(targets, entry, size / sizeof(uintptr_t), most_hops);
    }
}

void targets_read_range(Targets *targets, Range range, uint32_t owner) {
    const size_t word = sizeof(uintptr_t), step = WORDS_AT_ONCE * word;
    uintptr_t end = (range.address + range.size) / word * word;
    for (uintptr_t at = (range.address + word - 1) / word * word; at < end && targets->work_left > 0;
         at += step)
        read_words(targets, (Pending){.pointer = at, .owner = owner},
                   (end - at < step ? end - at : step) / word, UINT32_MAX);
}

/* Drops those that are done, and puts the others together by where they point, so that fewer pages are read
 * twice. */
static void gather(Buffer *pending, size_t done) {
    enum { STRETCH = 64 * KiB, STRETCHES = 1024 };
    pending->used -= done * sizeof(Pending);
    memmove(pending->bytes, ITEMS(*pending, Pending) + done, pending->used);
    size_t count = COUNT(*pending, Pending);
    Buffer gathered = {0};
    if (count < STRETCHES || buffer_extend(&gathered, pending->used) == NULL)
        return;
    const Pending *items = ITEMS(*pending, Pending);
    uint32_t starts[STRETCHES + 1] = {0};
    for (size_t index = 0; index < count; index++)
        starts[items[index].pointer / STRETCH % STRETCHES + 1]++;
    for (size_t index = 0; index < STRETCHES; index++)
        starts[index + 1] += starts[index];
    for (size_t index = 0; index < count; index++)
        ITEMS(gathered, Pending)[starts[items[index].pointer / STRETCH % STRETCHES]++] = items[index];
    buffer_release(pending);
    *pending = gathered;
}

static bool is_empty(const Line *line) { return line->next == COUNT(line->items, Pending); }

/* With one owner, the order among those that are equally far decides nothing. */
static Pending take_next(Line *line, bool has_one_owner) {
    if (has_one_owner && line->next == line->end_of_round) {
        gather(&line->items, line->next);
        line->next = 0;
        line->end_of_round = COUNT(line->items, Pending);
    }
    return ITEMS(line->items, Pending)[line->next++];
}

/* A later tier may follow those that are left. */
static void give_up(Targets *targets, Line *line) {
    while (!is_empty(line))
        unqueue(targets, take_next(line, false));
    line->items.used = line->next = line->end_of_round = 0;
}

bool targets_follow_pointers(Targets *targets, uint32_t most_hops) {
    Line *near = &targets->near, *far = &targets->far;
    size_t most_far = most_hops == UINT32_MAX ? MOST_AT_ANY_DEPTH : MOST_FAR_BLOCKS, in_vain = 0;
    while (targets->unclaimed > 0 && targets->work_left > 0 && in_vain < most_far) {
        Line *line = is_empty(near) ? far : near;
        if (is_empty(line))
            break;
        Pending from = take_next(line, most_hops == UINT32_MAX);
        size_t unclaimed = targets->unclaimed;
        (from.buckets != 0 ? follow_table : follow_block)(targets, from, most_hops);
        in_vain = targets->unclaimed < unclaimed ? 0 : in_vain + (line == far);
    }
    bool is_finished = is_empty(near) && is_empty(far) && targets->work_left > 0;
    give_up(targets, near);
    give_up(targets, far);
    return is_finished;
}
