/* The locals of running functions. Asking for `f_locals` would copy them, and so keep them alive. */
#include "python_layout.h"

typedef struct {
    unsigned long thread;
    PyObject *file, *function, *name, *value;
} Local;

#ifdef KNOWS_FRAMES
static void copy_locals(Buffer *locals, const PyThreadState *thread, PyObject *until) {
    for (const _PyInterpreterFrame *frame = INNERMOST_OF(thread); frame; frame = frame->previous) {
        const PyCodeObject *code = IS_SHIM(*frame) ? NULL : CODE_OF(*frame);
        if (code != NULL && until != NULL && PyUnicode_Compare(code->co_name, until) == 0)
            return;
        for (int index = 0; code != NULL && index < code->co_nlocalsplus; index++) {
            Local local = {thread->thread_id, code->co_filename, code->co_name,
                           PyTuple_GET_ITEM(code->co_localsplusnames, index), LOCAL_OF(*frame, index)};
            if (local.value != NULL && buffer_append(locals, &local, sizeof local)) {
                Py_INCREF(local.file);
                Py_INCREF(local.function);
                Py_INCREF(local.name);
                Py_INCREF(local.value);
            }
        }
    }
}

/* Python makes a frame's object only when somebody asks for it. Appending runs no Python code. */
static bool add_unseen(PyObject *codes, const PyThreadState *thread) {
    for (const _PyInterpreterFrame *frame = INNERMOST_OF(thread); frame; frame = frame->previous)
        if (!IS_SHIM(*frame) && frame->frame_obj == NULL &&
            PyList_Append(codes, (PyObject *)CODE_OF(*frame)) < 0)
            return false;
    return true;
}
#else
#define copy_locals(locals, thread, until) ((void)0)
#define add_unseen(codes, thread) true
#endif

/* It releases the buffer. */
static PyObject *as_list(Buffer *locals, bool with_thread) {
    PyObject *list = PyList_New(0);
    for (Local *local = ITEMS(*locals, Local); local < ITEMS(*locals, Local) + COUNT(*locals, Local);
         local++) {
        PyObject *row = Py_BuildValue("NNNN", local->file, local->function, local->name, local->value);
        if (with_thread)
            row = Py_BuildValue("kN", local->thread, row);
        if (list != NULL && (row == NULL || PyList_Append(list, row) < 0))
            Py_CLEAR(list);
        Py_XDECREF(row);
    }
    buffer_release(locals);
    return list;
}

FUNCTION(locals_of_threads) {
    Buffer locals = {0};
    PyThreadState *own = PyThreadState_Get();
    for (PyThreadState *thread = PyInterpreterState_ThreadHead(own->interp); thread;
         thread = PyThreadState_Next(thread))
        if (thread != own)
            copy_locals(&locals, thread, NULL);
    return as_list(&locals, true);
}

FUNCTION(own_locals) {
    Buffer locals = {0};
    if (!PyUnicode_Check(arguments))
        return PyErr_Format(PyExc_TypeError, "own_locals takes a function's name");
    copy_locals(&locals, PyThreadState_Get(), arguments);
    return as_list(&locals, false);
}

FUNCTION(code_of_unseen_frames) {
    PyObject *codes = PyList_New(0);
    if (codes != NULL && !add_unseen(codes, PyThreadState_Get()))
        Py_CLEAR(codes);
    return codes;
}

PyMethodDef local_functions[] = {
    METHOD(locals_of_threads, METH_NOARGS),
    METHOD(own_locals, METH_O),
    METHOD(code_of_unseen_frames, METH_NOARGS),
    {0},
};
