/* Python's allocator for small objects takes arenas from the kernel, so malloc sees none of them.
 *
 * We wrap that allocator and sample the objects. The arenas are tracked only for what they add to RSS.
 */
#include "module.h"

#include "blocks.h"
#include "hooks.h"
#include "sampler.h"
#include "tracker.h"

enum { ALIGNMENT = 16, LARGEST_OBJECT = 512 };

static size_t largest_object =
    LARGEST_OBJECT; /* larger ones come from malloc, unless mimalloc has them all */

static PyObjectArenaAllocator arenas;
static struct Domain {
    PyMemAllocatorEx inner; /* first, since it is the wrappers' context */
    PyMemAllocatorDomain name;
    atomic_bool saw_calloc;
} domains[] = {{.name = PYMEM_DOMAIN_OBJ}, {.name = PYMEM_DOMAIN_MEM}};
static bool is_sampling;

static void *map_arena(void *context, size_t size) {
    hooks_mark_arena(true);
    void *address = arenas.alloc(context, size);
    hooks_mark_arena(false);
    return address;
}

FUNCTION(mark_arenas) {
    const size_t address_space = 1ull << 48; /* a larger request fails, and would overflow the sampler */
    largest_object = arguments == Py_True ? address_space : LARGEST_OBJECT;
    if (arenas.alloc == NULL) {
        PyObject_GetArenaAllocator(&arenas);
        PyObject_SetArenaAllocator(&(PyObjectArenaAllocator){arenas.ctx, map_arena, arenas.free});
    }
    Py_RETURN_NONE;
}

static inline size_t rounded(size_t size) { return (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static inline bool is_due(size_t size) {
    return size <= largest_object && (sampler_of_objects.until_sample -= (int64_t)rounded(size)) < 0;
}

static void *sampled(void *address, size_t size) {
    hooks_sample_object(is_sampling ? address : NULL, rounded(size));
    return address;
}

/* mimalloc maps its arenas by itself, mostly for a large object. */
static inline void mark_next_mapping(size_t size, bool is_next) {
    if (size > LARGEST_OBJECT && size <= largest_object)
        hooks_mark_arena(is_next);
}

/* The rare ways are functions of their own, so that the usual ones need no frame and end in a jump. */
__attribute__((noinline)) static void *malloc_and_sample(const PyMemAllocatorEx *inner, size_t size) {
    mark_next_mapping(size, true);
    void *address = inner->malloc(inner->ctx, size);
    mark_next_mapping(size, false);
    return sampled(address, size);
}

static void forget(void *address) {
    Block removed;
    tracker_remove((uintptr_t)address, true, &removed);
}

__attribute__((noinline)) static void forget_and_free(const PyMemAllocatorEx *inner, void *address) {
    forget(address);
    inner->free(inner->ctx, address);
}

static void *object_malloc(void *context, size_t size) {
    const PyMemAllocatorEx *inner = context;
    return is_due(size) ? malloc_and_sample(inner, size) : inner->malloc(inner->ctx, size);
}

static void object_free(void *context, void *address) {
    const PyMemAllocatorEx *inner = context;
    if (blocks_may_have((uintptr_t)address))
        forget_and_free(inner, address);
    else
        inner->free(inner->ctx, address);
}

static void *object_calloc(void *context, size_t count, size_t size) {
    const PyMemAllocatorEx *inner = context;
    atomic_store_explicit(&((struct Domain *)context)->saw_calloc, true, memory_order_relaxed);
    mark_next_mapping(count * size, true);
    void *address = inner->calloc(inner->ctx, count, size);
    mark_next_mapping(count * size, false);
    return is_due(count * size) ? sampled(address, count * size) : address;
}

static void *object_realloc(void *context, void *old, size_t size) {
    const PyMemAllocatorEx *inner = context;
    if (blocks_may_have((uintptr_t)old))
        forget(old);
    uint32_t before = hooks_resized();
    mark_next_mapping(size, true);
    void *address = inner->realloc(inner->ctx, old, size);
    mark_next_mapping(size, false);
    /* A block that has shrunk stays malloc's, and was counted there. */
    return hooks_resized() == before && is_due(size) ? sampled(address, size) : address;
}

/* Only a call can tell: tracemalloc hides our wrapper when it starts, and may take it out when it stops. */
static bool is_wrapped(struct Domain *domain, PyMemAllocatorEx top) {
    if (top.malloc == object_malloc)
        return true;
    domain->saw_calloc = false;
    top.free(top.ctx, top.calloc(top.ctx, 1, 1));
    return domain->saw_calloc;
}

/* A wrapper that tracemalloc has put on top of ours cannot be taken out, so ours then stays, and does
 * nothing. Returns whether one of ours had to be put in. */
static bool wrap(bool is_wanted) {
    bool was_missing = false;
    for (struct Domain *domain = domains; domain < domains + Py_ARRAY_LENGTH(domains); domain++) {
        PyMemAllocatorEx top;
        PyMemAllocatorEx wrapper = {&domain->inner, object_malloc, object_calloc, object_realloc,
                                    object_free};
        PyMem_GetAllocator(domain->name, &top);
        if (is_wanted && !is_wrapped(domain, top)) {
            was_missing = true;
            domain->inner = top;
            PyMem_SetAllocator(domain->name, &wrapper);
        } else if (!is_wanted && top.malloc == object_malloc) {
            PyMem_SetAllocator(domain->name, &domain->inner);
        }
    }
    return was_missing;
}

void keep_objects_in_sight(void) {
    if (is_sampling && wrap(true))
        tracker_forget_objects();
}

FUNCTION(sample_objects) {
    is_sampling = arguments == Py_True;
    wrap(is_sampling);
    Py_RETURN_NONE;
}

/* Python prints its statistics only while its own allocator is on top. */
FUNCTION(print_objects) {
    int (*print)(FILE *) = PyLong_AsVoidPtr(arguments);
    static char text[16 * KiB];
    if (PyErr_Occurred())
        return NULL;
    FILE *stream = fmemopen(text, sizeof text, "w");
    if (stream == NULL)
        return PyErr_NoMemory();
    keep_objects_in_sight();
    wrap(false);
    print(stream);
    wrap(is_sampling);
    long size = ftell(stream);
    fclose(stream);
    return PyBytes_FromStringAndSize(text, size > 0 && size < (long)sizeof text ? size : 0);
}

/* Python's free lists */

enum { LONGEST_KEPT_TUPLE = 20, MOST_KEPT = 2000, GC_HEADER = 2 * sizeof(void *) };

static PyObject *new_tuple(Py_ssize_t size) {
    PyObject *tuple = PyTuple_New(size);
    for (Py_ssize_t index = 0; tuple != NULL && index < size; index++)
        PyTuple_SET_ITEM(tuple, index, Py_NewRef(Py_None));
    return tuple;
}

static PyObject *new_float(Py_ssize_t Py_UNUSED(size)) { return PyFloat_FromDouble(0); }

static PyObject *new_dict(Py_ssize_t size) {
    PyObject *dict = PyDict_New(), *key = size > 0 ? PyUnicode_FromOrdinal('k') : NULL;
    if (dict != NULL && key != NULL && PyDict_SetItem(dict, key, Py_None) == 0)
        forget(((PyDictObject *)dict)->ma_keys); /* small tables of keys have a list of their own */
    Py_XDECREF(key);
    return dict;
}

/* The list is empty as soon as one more object comes from the allocator. */
static bool take_all(PyObject *taken, PyObject *(*make)(Py_ssize_t), Py_ssize_t size) {
    /* The list of keys can be longer than that of the dicts around them. */
    int64_t around = make == new_dict && size > 0 ? (int64_t)rounded(GC_HEADER + sizeof(PyDictObject)) : 0;
    for (int count = 0; count <= MOST_KEPT; count++) {
        int64_t before = sampler_of_objects.until_sample;
        PyObject *object = make(size);
        bool is_new = before - sampler_of_objects.until_sample > around;
        if (object == NULL || PyErr_Occurred())
            return Py_XDECREF(object), false;
        forget((char *)object - (PyType_IS_GC(Py_TYPE(object)) ? GC_HEADER : 0));
        bool is_taken = PyList_Append(taken, object) == 0;
        Py_DECREF(object);
        if (is_new || !is_taken)
            return is_taken;
    }
    return true;
}

/* An object that waits there for reuse is as good as freed, and its next user would not be seen. */
FUNCTION(take_free_objects) {
    PyObject *taken = PyList_New(0);
    if (taken == NULL || !is_sampling)
        return taken;
    forget((char *)taken - GC_HEADER); /* it may have waited there too */
    int was_enabled = PyGC_Disable();
    Sampler sampler = sampler_of_objects;
    sampler_of_objects.until_sample = INT64_MAX;
    bool is_whole = take_all(taken, new_float, 0) && take_all(taken, PyList_New, 0) &&
                    take_all(taken, new_dict, 1) && take_all(taken, new_dict, 0);
    for (Py_ssize_t size = 1; is_whole && size <= LONGEST_KEPT_TUPLE; size++)
        is_whole = take_all(taken, new_tuple, size);
    sampler_of_objects = sampler;
    if (was_enabled)
        PyGC_Enable();
    return is_whole ? taken : (Py_DECREF(taken), NULL);
}

/* A tuple that is dropped would only go back to its list, so it is made too long for that. */
static bool free_waiting_tuples(Py_ssize_t size) {
    for (int count = 0; count <= MOST_KEPT; count++) {
        int64_t before = sampler_of_objects.until_sample;
        PyObject *tuple = PyTuple_New(size);
        bool is_new = sampler_of_objects.until_sample != before;
        if (tuple == NULL || _PyTuple_Resize(&tuple, LONGEST_KEPT_TUPLE + 1) != 0)
            return false;
        Py_DECREF(tuple);
        if (is_new)
            break;
    }
    return true;
}

/* Two of Python's caches fill so slowly that they would pass for a leak: its lists of free tuples, and the
 * names in its cache of attributes. */
FUNCTION(drop_pythons_caches) {
    PyType_ClearCache();
    int was_enabled = PyGC_Disable();
    Sampler sampler = sampler_of_objects;
    sampler_of_objects.until_sample = INT64_MAX;
    bool is_whole = true;
    for (Py_ssize_t size = 1; is_sampling && is_whole && size <= LONGEST_KEPT_TUPLE; size++)
        is_whole = free_waiting_tuples(size);
    sampler_of_objects = sampler;
    if (was_enabled)
        PyGC_Enable();
    return is_whole ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef object_functions[] = {
    METHOD(drop_pythons_caches, METH_NOARGS),
    METHOD(print_objects, METH_O),
    METHOD(mark_arenas, METH_O),
    METHOD(sample_objects, METH_O),
    METHOD(take_free_objects, METH_NOARGS),
    {0},
};
