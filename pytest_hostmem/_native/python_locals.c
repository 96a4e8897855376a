/* The locals of running functions. Asking for `f_locals` would copy them, and so keep them alive. */
#include "python_layout.h"

#include "gc_links.h"
#include "peek.h"

typedef struct {
    unsigned long thread;
    PyObject *file, *function, *name, *value;
} Local;

#ifdef KNOWS_FRAMES
static bool is_at(const _PyInterpreterFrame *frame, PyObject *frames, Py_ssize_t index) {
    return index < PyList_GET_SIZE(frames) && PyList_GET_ITEM(frames, index) == (PyObject *)frame->frame_obj;
}

/* Of the listed frames, which begin with the innermost, or of all if there is no list. */
static void copy_locals(Buffer *locals, const PyThreadState *thread, PyObject *frames, bool with_values) {
    Py_ssize_t found = 0;
    for (const _PyInterpreterFrame *frame = INNERMOST_OF(thread); frame; frame = frame->previous) {
        bool is_wanted = !IS_SHIM(*frame) && (frames == NULL || is_at(frame, frames, found));
        found += is_wanted;
        const PyCodeObject *code = is_wanted ? CODE_OF(*frame) : NULL;
        for (int index = 0; code != NULL && index < code->co_nlocalsplus; index++) {
            Local local = {thread->thread_id, code->co_filename, code->co_name,
                           PyTuple_GET_ITEM(code->co_localsplusnames, index), LOCAL_OF(*frame, index)};
            local.value = with_values || local.value == NULL ? local.value : Py_None;
            if (local.value != NULL && buffer_append(locals, &local, sizeof local)) {
                Py_INCREF(local.file);
                Py_INCREF(local.function);
                Py_INCREF(local.name);
                Py_INCREF(local.value);
            }
        }
    }
}

/* The word may be stale or no pointer at all. Only a live object has both its neighbours pointing back. */
static bool is_tracked_instance(uintptr_t word, PyObject *types) {
    struct {
        Link link;
        PyObject object;
    } own;
    Link next, previous;
    uintptr_t at = word - sizeof(Link);
    if (!peek(&own, at, sizeof own))
        return false;
    bool is_wanted = false;
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(types); index++)
        is_wanted |= PyTuple_GET_ITEM(types, index) == (PyObject *)own.object.ob_type;
    return is_wanted && Py_REFCNT(&own.object) > 0 &&
           peek(&next, without_flags((uintptr_t)own.link.next), sizeof next) &&
           peek(&previous, without_flags(own.link.previous), sizeof previous) &&
           without_flags(next.previous) == at && without_flags((uintptr_t)previous.next) == at;
}

/* C code can call Python before it has set every item of a new list. */
static bool has_gaps(PyObject *value) {
    for (Py_ssize_t index = 0; PyList_CheckExact(value) && index < PyList_GET_SIZE(value); index++)
        if (PyList_GET_ITEM(value, index) == NULL)
            return true;
    return false;
}

/* A running frame does not say how high its stack is, so every slot is tried. Appending runs no Python code.
 */
static bool add_operands(PyObject *values, const PyThreadState *thread, PyObject *frames, PyObject *types) {
    Py_ssize_t found = 0;
    for (const _PyInterpreterFrame *frame = INNERMOST_OF(thread); frame; frame = frame->previous) {
        if (IS_SHIM(*frame) || !is_at(frame, frames, found))
            continue;
        found++;
        const PyCodeObject *code = CODE_OF(*frame);
        for (int index = 0; index < code->co_stacksize; index++) {
            PyObject *value = LOCAL_OF(*frame, code->co_nlocalsplus + index);
            /* A stale slot can have the address of our own new list, which would then be a cycle. */
            bool is_theirs =
                value != values && value != frames && is_tracked_instance((uintptr_t)value, types);
            if (is_theirs && !has_gaps(value) && PyList_Append(values, value) < 0)
                return false;
        }
    }
    return true;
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
#define copy_locals(locals, thread, frames, with_values) ((void)0)
#define add_operands(values, thread, frames, types) true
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
    unsigned long only = 0;
    if (!PyArg_ParseTuple(arguments, "|k", &only))
        return NULL;
    for (PyThreadState *thread = PyInterpreterState_ThreadHead(own->interp); thread;
         thread = PyThreadState_Next(thread))
        if (thread != own)
            copy_locals(&locals, thread, NULL, only == 0 || only == thread->thread_id);
    return as_list(&locals, true);
}

FUNCTION(own_locals) {
    Buffer locals = {0};
    PyObject *frames = NULL;
    if (!PyArg_ParseTuple(arguments, "|O!", &PyList_Type, &frames))
        return NULL;
    copy_locals(&locals, PyThreadState_Get(), frames, true);
    return as_list(&locals, false);
}

FUNCTION(own_operands) {
    PyObject *frames, *types;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyList_Type, &frames, &PyTuple_Type, &types))
        return NULL;
    PyObject *values = PyList_New(0);
    if (values != NULL && !add_operands(values, PyThreadState_Get(), frames, types))
        Py_CLEAR(values);
    return values;
}

FUNCTION(code_of_unseen_frames) {
    PyObject *codes = PyList_New(0);
    if (codes != NULL && !add_unseen(codes, PyThreadState_Get()))
        Py_CLEAR(codes);
    return codes;
}

PyMethodDef local_functions[] = {
    METHOD(locals_of_threads, METH_VARARGS),
    METHOD(own_locals, METH_VARARGS),
    METHOD(own_operands, METH_VARARGS),
    METHOD(code_of_unseen_frames, METH_NOARGS),
    {0},
};
