/* The parts of the Python module. _core.pyi describes their functions. */
#ifndef HOSTMEM_MODULE_H
#define HOSTMEM_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "buffer.h"

#define FUNCTION(name) \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *arguments __attribute__((unused)))
#define METHOD(name, flags) {#name, name, flags, NULL}

extern PyMethodDef object_functions[], walk_functions[], event_functions[], card_functions[],
    local_functions[];

/* Tables are copied to a buffer under their lock, and become Python objects only after it is released: making
 * one can start the collector, and so any code. This releases the buffer. */
PyObject *as_bytes(Buffer *buffer, bool is_whole);

#endif
