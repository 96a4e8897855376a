/* The tracker, its stacks and their symbols, for Python. */
#include "module.h"

#include <sys/param.h>

#include "interpose.h"
#include "locks.h"
#include "origin.h"
#include "peek.h"
#include "pool_blocks.h"
#include "sampler.h"
#include "symbols.h"
#include "tracker.h"
#include "traits.h"
#include "windows.h"

PyObject *as_bytes(Buffer *buffer, bool is_whole) {
    PyObject *bytes =
        is_whole ? PyBytes_FromStringAndSize(buffer->bytes, (Py_ssize_t)buffer->used) : PyErr_NoMemory();
    buffer_release(buffer);
    return bytes;
}

PyObject *without_tables(void) {
    return PyErr_Format(PyExc_RuntimeError, "the tables are another process's");
}

/* The tracker */

FUNCTION(reset) {
    int pagemap;
    return PyArg_ParseTuple(arguments, "i", &pagemap) ? PyBool_FromLong(tracker_reset(pagemap)) : NULL;
}

FUNCTION(start) {
    const char *obstacle;
    Py_BEGIN_ALLOW_THREADS
    obstacle = interpose_start();
    Py_END_ALLOW_THREADS
    tracker_is_on = obstacle == NULL;
    return Py_BuildValue("z", obstacle);
}

FUNCTION(stop) {
    tracker_stop();
    Py_RETURN_NONE;
}

FUNCTION(is_on) { return PyBool_FromLong(tracker_is_on); }
FUNCTION(is_intact) { return PyBool_FromLong(interpose_is_intact()); }
FUNCTION(has_rival) { return PyBool_FromLong(interpose_has_rival()); }

FUNCTION(stay_on_top) {
    interpose_stay_on_top(arguments == Py_True);
    Py_BEGIN_ALLOW_THREADS
    interpose_update(!interpose_is_intact());
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

uint32_t open_tracked_window(bool logs_every_block) {
    static uint32_t loads;
    if (loads != interpose_loads() && tracker_is_on) {
        loads = interpose_loads();
        Py_BEGIN_ALLOW_THREADS
        interpose_update(false);
        Py_END_ALLOW_THREADS
    }
    keep_objects_in_sight();
    sampler_restart();
    return tracker_open(logs_every_block);
}

FUNCTION(open_window) {
    uint32_t window = open_tracked_window(arguments == Py_True);
    return window == 0 ? PyErr_Format(PyExc_RuntimeError, "no room for another window")
                       : PyLong_FromUnsignedLong(window);
}

static PyObject *with_number(void (*function)(uint32_t), PyObject *argument) {
    unsigned long number = PyLong_AsUnsignedLong(argument);
    if (PyErr_Occurred())
        return NULL;
    function((uint32_t)number);
    Py_RETURN_NONE;
}

FUNCTION(switch_window) { return with_number(tracker_switch, arguments); }
FUNCTION(close_window) { return with_number(tracker_close, arguments); }
FUNCTION(set_region) { return with_number(origin_set_region, arguments); }

FUNCTION(totals) {
    Totals now = tracker_totals(arguments == Py_True ? EVERYTHING : OPEN_WINDOWS);
    return Py_BuildValue("LLKKKKK", now.in_table, now.small, now.touched, now.missed_frees, now.dropped,
                         now.own, now.own_peak);
}

FUNCTION(read_ledger) {
    unsigned window;
    Buffer keys = {0}, moments = {0}, events = {0};
    Ledger copy = {0};
    int memory = HOST_MEMORY;
    if (!PyArg_ParseTuple(arguments, "I|i", &window, &memory))
        return NULL;
    if (!tables_lock())
        return without_tables();
    Ledger *ledger =
        memory == HOST_MEMORY ? windows_ledger(window) : pool_blocks_ledger(window, (Memory)memory);
    bool is_whole = true;
    if (ledger != NULL) {
        copy = *ledger;
        is_whole = ledger_export(ledger, &keys, &moments) &&
                   buffer_append(&events, copy.events.bytes, copy.events.used);
    }
    tables_unlock();
    return Py_BuildValue("NNNKKK", as_bytes(&keys, is_whole), as_bytes(&moments, is_whole),
                         as_bytes(&events, is_whole), copy.dropped_moments, copy.dropped_events,
                         copy.dropped_blocks);
}

FUNCTION(live_blocks) {
    unsigned window;
    Buffer found = {0};
    bool is_whole = true;
    if (!PyArg_ParseTuple(arguments, "I", &window))
        return NULL;
    if (!tables_lock())
        return without_tables();
    for (Block *block = blocks_after(NULL); block != NULL; block = blocks_after(block)) {
        uint64_t fields[] = {block->address, block->size,        block->resident, block->kind,
                             block->thread,  block->birth.epoch, block->stack};
        if (block->window == window && block->resident > 0 && block->kind != ARENA)
            is_whole &= buffer_append(&found, fields, sizeof fields);
    }
    tables_unlock();
    return as_bytes(&found, is_whole);
}

/* The blocks of GPU and pinned memory */

FUNCTION(open_pool_window) { return PyLong_FromUnsignedLong(pool_blocks_open()); }
FUNCTION(pool_windows_so_far) { return PyLong_FromUnsignedLong(pool_blocks_windows_so_far()); }
FUNCTION(switch_pool_window) { return with_number(pool_blocks_switch, arguments); }
FUNCTION(close_pool_window) { return with_number(pool_blocks_close, arguments); }

FUNCTION(live_pool_blocks) {
    Buffer found = {0};
    bool is_whole = true;
    size_t count;
    if (!tables_lock())
        return without_tables();
    for (const Block *block = pool_blocks_all(&count); count > 0; count--, block++) {
        uint64_t fields[] = {block->address, block->size, block->resident, whole_kind(block), 0,
                             block->window,  block->stack};
        is_whole &= buffer_append(&found, fields, sizeof fields);
    }
    tables_unlock();
    return as_bytes(&found, is_whole);
}

/* Stacks */

FUNCTION(interned) {
    char copy[sizeof(Frame) + 9 * KiB];
    size_t size = 0;
    uint64_t key = PyLong_AsUnsignedLongLong(arguments);
    if (PyErr_Occurred())
        return NULL;
    if (!tables_lock())
        return without_tables();
    const void *entry = stacks_stack(key, &size);
    size = entry == NULL || size > sizeof copy ? 0 : size;
    if (size > 0)
        memcpy(copy, entry, size);
    tables_unlock();
    return PyBytes_FromStringAndSize(copy, (Py_ssize_t)size);
}

FUNCTION(can_peek) {
    int original = 1, copy = 0;
    return PyBool_FromLong(peek(&copy, (uintptr_t)&original, sizeof copy) && copy == original);
}

FUNCTION(stack_of_test) {
    if (!tables_lock())
        return without_tables();
    uint64_t key = origin_of_test();
    tables_unlock();
    return PyLong_FromUnsignedLongLong(key);
}

FUNCTION(library_at) {
    LoadedLibrary library;
    bool is_found;
    uintptr_t address = PyLong_AsUnsignedLongLong(arguments);
    if (PyErr_Occurred())
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    is_found = symbols_library_at(address, &library);
    Py_END_ALLOW_THREADS
    return is_found ? Py_BuildValue("KKKy", library.start, library.end, library.base, library.path)
                    : Py_NewRef(Py_None);
}

FUNCTION(note_role) {
    unsigned long long start, end;
    int tells_all;
    if (!PyArg_ParseTuple(arguments, "KKp", &start, &end, &tells_all))
        return NULL;
    if (!tables_lock())
        return without_tables();
    native_frames_note_role(start, end, tells_all ? TELLS_ALL : ALLOCATES_FOR_OTHERS);
    tables_unlock();
    Py_RETURN_NONE;
}

FUNCTION(name_functions) {
    const char *path, *offsets;
    Py_ssize_t size;
    Buffer names = {0};
    if (!PyArg_ParseTuple(arguments, "yy#", &path, &offsets, &size))
        return NULL;
    return as_bytes(&names,
                    symbols_name(path, (const uint64_t *)offsets, (size_t)size / sizeof(uint64_t), &names));
}

static PyMethodDef functions[] = {
    METHOD(reset, METH_VARARGS),
    METHOD(start, METH_NOARGS),
    METHOD(stop, METH_NOARGS),
    METHOD(is_on, METH_NOARGS),
    METHOD(is_intact, METH_NOARGS),
    METHOD(has_rival, METH_NOARGS),
    METHOD(stay_on_top, METH_O),
    METHOD(open_window, METH_O),
    METHOD(switch_window, METH_O),
    METHOD(close_window, METH_O),
    METHOD(set_region, METH_O),
    METHOD(totals, METH_O),
    METHOD(read_ledger, METH_VARARGS),
    METHOD(live_blocks, METH_VARARGS),
    METHOD(open_pool_window, METH_NOARGS),
    METHOD(pool_windows_so_far, METH_NOARGS),
    METHOD(switch_pool_window, METH_O),
    METHOD(close_pool_window, METH_O),
    METHOD(live_pool_blocks, METH_NOARGS),
    METHOD(can_peek, METH_NOARGS),
    METHOD(interned, METH_O),
    METHOD(stack_of_test, METH_NOARGS),
    METHOD(library_at, METH_O),
    METHOD(note_role, METH_VARARGS),
    METHOD(name_functions, METH_VARARGS),
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_core", .m_size = -1,
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit__core(void) {
    PyMethodDef *parts[] = {
        object_functions,   walk_functions,       global_functions,  local_functions,  event_functions,
        quiet_functions,    generation_functions, polling_functions, device_functions, subscription_functions,
        lifetime_functions, following_functions,  slice_functions};
    PyObject *module = traits_prepare() ? PyModule_Create(&definition) : NULL;
    for (size_t index = 0; module != NULL && index < Py_ARRAY_LENGTH(parts); index++)
        if (PyModule_AddFunctions(module, parts[index]) < 0)
            Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module != NULL)
        PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    locks_adopt();
    return module;
}
