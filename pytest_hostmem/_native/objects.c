/* Python's allocator for small objects takes arenas from the kernel, so malloc sees none of them.
 *
 * The arenas are always tracked, as a coarse sample. The objects themselves are sampled only on request,
 * since that slows object-heavy code by a few percent.
 */
#include "module.h"

#include "hooks.h"
#include "tracker.h"

enum { ALIGNMENT = 16, LARGEST_OBJECT = 512 }; /* larger ones come from malloc */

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
    if (arenas.alloc == NULL) {
        PyObject_GetArenaAllocator(&arenas);
        PyObject_SetArenaAllocator(&(PyObjectArenaAllocator){arenas.ctx, map_arena, arenas.free});
    }
    Py_RETURN_NONE;
}

static void *noted(void *address, size_t size) {
    if (is_sampling && size <= LARGEST_OBJECT)
        hooks_object_allocated(address, (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT);
    return address;
}

static void *object_malloc(void *context, size_t size) {
    const PyMemAllocatorEx *inner = context;
    return noted(inner->malloc(inner->ctx, size), size);
}

static void *object_calloc(void *context, size_t count, size_t size) {
    const PyMemAllocatorEx *inner = context;
    atomic_store_explicit(&((struct Domain *)context)->saw_calloc, true, memory_order_relaxed);
    return noted(inner->calloc(inner->ctx, count, size), count * size);
}

static void *object_realloc(void *context, void *old, size_t size) {
    const PyMemAllocatorEx *inner = context;
    hooks_object_freed(old);
    void *address = inner->realloc(inner->ctx, old, size);
    return old == NULL ? noted(address, size) : address; /* a block that has shrunk can be malloc's */
}

static void object_free(void *context, void *address) {
    const PyMemAllocatorEx *inner = context;
    hooks_object_freed(address);
    inner->free(inner->ctx, address);
}

/* Only a call can tell: tracemalloc hides our wrapper when it starts, and may take it out when it stops. */
static bool is_wrapped(struct Domain *domain, PyMemAllocatorEx top) {
    domain->saw_calloc = false;
    top.free(top.ctx, top.calloc(top.ctx, 1, 1));
    return domain->saw_calloc;
}

/* A wrapper that tracemalloc has put on top of ours cannot be taken out, so ours then stays, and does
 * nothing. */
static void wrap(bool is_wanted) {
    for (struct Domain *domain = domains; domain < domains + Py_ARRAY_LENGTH(domains); domain++) {
        PyMemAllocatorEx top;
        PyMemAllocatorEx wrapper = {&domain->inner, object_malloc, object_calloc, object_realloc,
                                    object_free};
        PyMem_GetAllocator(domain->name, &top);
        if (is_wanted && !is_wrapped(domain, top)) {
            domain->inner = top;
            PyMem_SetAllocator(domain->name, &wrapper);
        } else if (!is_wanted && top.malloc == object_malloc) {
            PyMem_SetAllocator(domain->name, &domain->inner);
        }
    }
}

FUNCTION(sample_objects) {
    is_sampling = arguments == Py_True;
    hooks_ignore_arenas(is_sampling);
    wrap(is_sampling);
    if (!is_sampling)
        tracker_forget_objects();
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
    wrap(false);
    print(stream);
    wrap(is_sampling);
    long size = ftell(stream);
    fclose(stream);
    return PyBytes_FromStringAndSize(text, size > 0 && size < (long)sizeof text ? size : 0);
}

PyMethodDef object_functions[] = {
    METHOD(print_objects, METH_O),
    METHOD(mark_arenas, METH_NOARGS),
    METHOD(sample_objects, METH_O),
    {0},
};
