/* The parts of the Python module. _core.pyi describes their functions. */
#ifndef HOSTMEM_MODULE_H
#define HOSTMEM_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "buffer.h"

#define FUNCTION(name) \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *arguments __attribute__((unused)))
#define METHOD(name, flags) {#name, name, flags, NULL}

#define READING "LLLLLLLLLL"
#define FIELDS_OF(of) \
    of anonymous, of shared, of file, of swapped, of high, of locked, of mapped, of threads, of host, of rss

extern PyMethodDef object_functions[], walk_functions[], global_functions[], event_functions[],
    local_functions[], quiet_functions[], generation_functions[], polling_functions[], device_functions[],
    subscription_functions[], lifetime_functions[], following_functions[], slice_functions[];

/* Returns its number, or 0 if there is no room. It gives up the GIL if a library has to be patched. */
uint32_t open_tracked_window(bool logs_every_block);

void keep_objects_in_sight(void); /* tracemalloc takes our wrapper out if it was started first */

PyObject *without_tables(void); /* raises, for a forked child */

/* Completes what gc.get_objects() gave. It runs no Python, and sets an exception if it fails. */
bool prepend_hidden_objects(PyObject *list);

/* Tables are copied to a buffer under their lock, and become Python objects only after it is released: making
 * one can start the collector, and so any code. This releases the buffer. */
PyObject *as_bytes(Buffer *buffer, bool is_whole);

#endif
