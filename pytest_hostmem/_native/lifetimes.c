/* Births, deaths and the blocks of cohorts, for Python. */
#include "module.h"

#include "cohorts.h"
#include "hooks.h"
#include "locks.h"
#include "pool_blocks.h"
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

static bool add_if_wanted(Buffer *found, const Block *block, const char *stacks, size_t count) {
    uint64_t kind = whole_kind(block);
    uint64_t fields[] = {block->address, block->size,        block->resident,    kind,
                         block->thread,  block->birth.epoch, block->birth.slice, block->birth.stack};
    bool is_wanted = block->resident > 0 && block->kind != ARENA &&
                     bsearch(&block->birth.stack, stacks, count, sizeof(uint64_t), compare_keys) != NULL;
    return !is_wanted || buffer_append(found, fields, sizeof fields);
}

FUNCTION(blocks_born_at) {
    const char *stacks;
    Py_ssize_t size;
    Buffer found = {0};
    bool is_whole = true;
    size_t pooled;
    unsigned one_in;
    if (!PyArg_ParseTuple(arguments, "y#I", &stacks, &size, &one_in))
        return NULL;
    size_t count = (size_t)size / sizeof(uint64_t);
    if (!tables_lock())
        return without_tables();
    for (Block *block = blocks_after(NULL); block != NULL; block = blocks_after(block))
        if (block->size >= LARGE || one_in <= 1 || mix(0, block->address) % one_in == 0)
            is_whole &= add_if_wanted(&found, block, stacks, count);
    for (const Block *block = pool_blocks_all(&pooled); pooled > 0; pooled--)
        is_whole &= add_if_wanted(&found, block++, stacks, count);
    tables_unlock();
    return as_bytes(&found, is_whole);
}

FUNCTION(sample_every) {
    long long bytes = PyLong_AsLongLong(arguments);
    if (PyErr_Occurred())
        return NULL;
    hooks_sample_every(bytes);
    Py_RETURN_NONE;
}

PyMethodDef lifetime_functions[] = {
    METHOD(take_changes, METH_O),
    METHOD(blocks_born_at, METH_VARARGS),
    METHOD(sample_every, METH_O),
    {0},
};
