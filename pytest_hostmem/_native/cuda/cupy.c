/* CuPy has an object for each block of any of its pools, and makes a pointer object as soon as that is filled
 * in.
 *
 * Its own memory hooks would serve one thread only, and not the pinned pools. The GIL guards all here.
 */
#include "../module.h"

#include "../devices.h"
#include "frameworks.h"

typedef struct {
    const char *module, *block_name, *pointer_name;
    Memory memory;
    PyTypeObject *block, *pointer;
    allocfunc make_block, make_pointer;
    freefunc free_block;
    PyObject *newest; /* not yet told to the ledger; borrowed */
} Pools;

static Pools on_card = {"cupy.cuda.memory", "PooledMemory", "MemoryPointer", .memory = GPU_MEMORY};
static Pools pinned = {"cupy.cuda.pinned_memory", "PooledPinnedMemory", "PinnedMemoryPointer",
                       .memory = PINNED_MEMORY};
static PyObject *ptr_name, *size_name, *device_name;

static uint64_t number_in(PyObject *block, PyObject *name) {
    PyObject *value = PyObject_GetAttr(block, name);
    uint64_t number = value == NULL ? 0 : PyLong_AsUnsignedLongLongMask(value);
    Py_XDECREF(value);
    if (!PyErr_Occurred())
        return number;
    PyErr_Clear();
    return 0;
}

static PyObject *make_block(Pools *pools, PyTypeObject *type, Py_ssize_t items) {
    return pools->newest = pools->make_block(type, items);
}

static PyObject *make_pointer(Pools *pools, PyTypeObject *type, Py_ssize_t items) {
    PyObject *block = pools->newest;
    uint64_t size =
        block == NULL || Py_REFCNT(block) == 0 || PyErr_Occurred() ? 0 : number_in(block, size_name);
    if (size > 0) {
        pools->newest = NULL;
        uint64_t card = pools->memory == GPU_MEMORY ? number_in(block, device_name) : 0;
        devices_handed_out((DeviceBlock){(uintptr_t)block, number_in(block, ptr_name), size,
                                         .memory = pools->memory, .card = (uint8_t)card});
    }
    return pools->make_pointer(type, items);
}

static void free_block(Pools *pools, void *block) {
    pools->newest = pools->newest == block ? NULL : pools->newest;
    devices_taken_back((uintptr_t)block);
    pools->free_block(block);
}

#define SLOTS_FOR(pools) \
    static PyObject *pools##_block(PyTypeObject *type, Py_ssize_t items) { \
        return make_block(&pools, type, items); \
    } \
    static PyObject *pools##_pointer(PyTypeObject *type, Py_ssize_t items) { \
        return make_pointer(&pools, type, items); \
    } \
    static void pools##_free(void *block) { free_block(&pools, block); }
SLOTS_FOR(on_card)
SLOTS_FOR(pinned)

static PyTypeObject *type_in(PyObject *module, const char *name) {
    PyObject *found = PyDict_GetItemString(PyModule_GetDict(module), name);
    return found != NULL && PyType_Check(found) ? (PyTypeObject *)found : NULL;
}

static void hook(Pools *pools, allocfunc for_block, allocfunc for_pointer, freefunc for_free) {
    PyObject *module =
        pools->block != NULL ? NULL : PyDict_GetItemString(PyImport_GetModuleDict(), pools->module);
    if (module == NULL || !PyModule_Check(module))
        return;
    PyTypeObject *block = type_in(module, pools->block_name), *pointer = type_in(module, pools->pointer_name);
    if (block == NULL || pointer == NULL) /* it is still being imported */
        return;
    if (ptr_name == NULL) {
        size_name = PyUnicode_InternFromString("size");
        device_name = PyUnicode_InternFromString("device_id");
        ptr_name = size_name == NULL || device_name == NULL ? NULL : PyUnicode_InternFromString("ptr");
    }
    if (ptr_name == NULL) {
        PyErr_Clear();
        return;
    }
    pools->block = (PyTypeObject *)Py_NewRef(block);
    pools->pointer = (PyTypeObject *)Py_NewRef(pointer);
    pools->make_block = block->tp_alloc;
    pools->make_pointer = pointer->tp_alloc;
    pools->free_block = block->tp_free;
    block->tp_free = for_free;
    block->tp_alloc = for_block;
    pointer->tp_alloc = for_pointer;
}

void frameworks_hook_cupy(void) {
#ifdef Py_GIL_DISABLED
    (void)hook, (void)on_card_block, (void)on_card_pointer, (void)on_card_free;
    (void)pinned_block, (void)pinned_pointer, (void)pinned_free;
    if (PyDict_GetItemString(PyImport_GetModuleDict(), on_card.module) != NULL)
        devices_note_unseen_pool();
#else
    hook(&on_card, on_card_block, on_card_pointer, on_card_free);
    hook(&pinned, pinned_block, pinned_pointer, pinned_free);
#endif
}
