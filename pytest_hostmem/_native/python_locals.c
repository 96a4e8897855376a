/* The locals of running functions. Asking for `f_locals` would copy them, and so keep them alive. */
#include "python_layout.h"

typedef struct {
    unsigned long thread;
    PyObject *file, *function, *name, *value;
} Local;

#ifdef KNOWS_FRAMES
static bool is_at(const _PyInterpreterFrame *frame, PyObject *frames, Py_ssize_t index) {
    return index < PyList_GET_SIZE(frames) && PyList_GET_ITEM(frames, index) == (PyObject *)frame->frame_obj;
}

/* Of the listed frames, which begin with the innermost, or of all if there is no list. */
static void copy_locals(Buffer *locals, const PyThreadState *thread, PyObject *frames) {
    Py_ssize_t found = 0;
    for (const _PyInterpreterFrame *frame = INNERMOST_OF(thread); frame; frame = frame->previous) {
        bool is_wanted = !IS_SHIM(*frame) && (frames == NULL || is_at(frame, frames, found));
        found += is_wanted;
        const PyCodeObject *code = is_wanted ? CODE_OF(*frame) : NULL;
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
#define copy_locals(locals, thread, frames) ((void)0)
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
    PyObject *frames = NULL;
    if (!PyArg_ParseTuple(arguments, "|O!", &PyList_Type, &frames))
        return NULL;
    copy_locals(&locals, PyThreadState_Get(), frames);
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
    METHOD(own_locals, METH_VARARGS),
    METHOD(code_of_unseen_frames, METH_NOARGS),
    {0},
};
