/* The locals of other threads. Asking for `f_locals` would copy them, and so keep them alive. */
#include "python_layout.h"

typedef struct {
    unsigned long thread;
    PyObject *function, *name, *value;
} Local;

static void copy_locals(Buffer *locals __attribute__((unused))) {
#ifdef KNOWS_FRAMES
    PyThreadState *own = PyThreadState_Get();
    for (PyThreadState *thread = PyInterpreterState_ThreadHead(own->interp); thread;
         thread = PyThreadState_Next(thread)) {
        for (const _PyInterpreterFrame *frame = thread == own ? NULL : INNERMOST_OF(thread); frame;
             frame = frame->previous) {
            const PyCodeObject *code = IS_SHIM(*frame) ? NULL : CODE_OF(*frame);
            for (int index = 0; code != NULL && index < code->co_nlocalsplus; index++) {
                Local local = {thread->thread_id, code->co_name,
                               PyTuple_GET_ITEM(code->co_localsplusnames, index), LOCAL_OF(*frame, index)};
                if (local.value != NULL && buffer_append(locals, &local, sizeof local)) {
                    Py_INCREF(local.function);
                    Py_INCREF(local.name);
                    Py_INCREF(local.value);
                }
            }
        }
    }
#endif
}

FUNCTION(locals_of_threads) {
    Buffer locals = {0};
    copy_locals(&locals);
    PyObject *list = PyList_New(0);
    for (Local *local = ITEMS(locals, Local); local < ITEMS(locals, Local) + COUNT(locals, Local); local++) {
        PyObject *row = Py_BuildValue("kNNN", local->thread, local->function, local->name, local->value);
        if (list != NULL && (row == NULL || PyList_Append(list, row) < 0))
            Py_CLEAR(list);
        Py_XDECREF(row);
    }
    buffer_release(&locals);
    return list;
}

PyMethodDef local_functions[] = {METHOD(locals_of_threads, METH_NOARGS), {0}};
