/* Births, deaths and the blocks of cohorts, for Python. */
#include "module.h"

#include "cohorts.h"
#include "locks.h"
#include "map.h"
#include "pool_blocks.h"
#include "sampler.h"
#include "tracker.h"

FUNCTION(take_changes) {
    static Buffer changes; /* it is kept, since nearly every test asks, and the GIL guards it */
    tracker_totals(arguments == Py_True ? OPEN_WINDOWS
                                        : AFFORDABLE); /* a block is born when it is first measured */
    if (!tables_lock())
        return without_tables();
    changes.used = 0;
    bool is_whole = cohorts_take(&changes);
    tables_unlock();
    return is_whole ? PyBytes_FromStringAndSize(changes.bytes, (Py_ssize_t)changes.used) : PyErr_NoMemory();
}

static int compare_keys(const void *left, const void *right) {
    uint64_t first, second;
    memcpy(&first, left, sizeof first);
    memcpy(&second, right, sizeof second);
    return (first > second) - (first < second);
}

static bool is_wanted(const Block *block, const char *stacks, size_t count) {
    return block->resident > 0 && block->kind != ARENA &&
           bsearch(&block->birth.stack, stacks, count, sizeof(uint64_t), compare_keys) != NULL;
}

/* The address is inverted, so that no search takes it for a pointer. */
static bool add_block(Buffer *found, const Block *block, uint64_t resident) {
    uint64_t fields[] = {~block->address, block->size,        resident,           whole_kind(block),
                         block->thread,   block->birth.epoch, block->birth.slice, block->birth.stack};
    return buffer_append(found, fields, sizeof fields);
}

static uint64_t cohort_of(const Block *block) { return mix(block->birth.stack, block->birth.epoch) | 1; }

/* Under a small budget nearly every small block is tracked, and a Python object for each would take many
 * times their memory. So they are sampled again, each with a chance by its bytes. A small cohort keeps
 * enough. */
static bool add_host_blocks(Buffer *found, const char *stacks, size_t count, uint64_t in_all) {
    enum { IN_A_COHORT = 64 };
    Map cohorts = {0}; /* to the bytes of their small blocks */
    uint64_t small = 0;
    bool is_whole = true;
    for (Block *block = blocks_after(NULL); block != NULL; block = blocks_after(block)) {
        if (block->size >= LARGE || !is_wanted(block, stacks, count))
            continue;
        uint64_t own = map_get(&cohorts, cohort_of(block)) + block->resident;
        map_put(&cohorts, cohort_of(block), (uint32_t)MIN(own, UINT32_MAX));
        small += block->resident;
    }
    for (Block *block = blocks_after(NULL); block != NULL; block = blocks_after(block)) {
        if (!is_wanted(block, stacks, count))
            continue;
        uint64_t own = block->size < LARGE ? map_get(&cohorts, cohort_of(block)) : 0;
        uint64_t weight = MAX(block->resident, MIN(small / MAX(in_all, 1), own / IN_A_COHORT));
        if (mix(mix(1, block->address), 1) % weight < block->resident)
            is_whole &= add_block(found, block, weight);
    }
    map_release(&cohorts);
    return is_whole;
}

FUNCTION(blocks_born_at) {
    const char *stacks;
    Py_ssize_t size;
    Buffer found = {0};
    size_t pooled;
    unsigned samples;
    if (!PyArg_ParseTuple(arguments, "y#I", &stacks, &size, &samples))
        return NULL;
    size_t count = (size_t)size / sizeof(uint64_t);
    if (!tables_lock())
        return without_tables();
    bool is_whole = add_host_blocks(&found, stacks, count, samples);
    for (const Block *block = pool_blocks_all(&pooled); pooled > 0; pooled--, block++)
        is_whole &= !is_wanted(block, stacks, count) || add_block(&found, block, block->resident);
    tables_unlock();
    return as_bytes(&found, is_whole);
}

FUNCTION(sample_every) {
    long long bytes;
    int is_warmup;
    if (!PyArg_ParseTuple(arguments, "Lp", &bytes, &is_warmup))
        return NULL;
    sampler_set_interval(bytes, is_warmup);
    Py_RETURN_NONE;
}

PyMethodDef lifetime_functions[] = {
    METHOD(take_changes, METH_O),
    METHOD(blocks_born_at, METH_VARARGS),
    METHOD(sample_every, METH_VARARGS),
    {0},
};
