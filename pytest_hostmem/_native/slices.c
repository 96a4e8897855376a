/* Runs our Python code in the middle of a test, where a signal's handler could run, to cut a slice. */
#include "module.h"

#include "locks.h"
#include "origin.h"
#include "piles.h"
#include "tracker.h"

static PyObject *on_due;
/* Requests from other threads, and from the test's. On Python 3.11 only the latter's is noticed at once, and
 * one of the former undoes that. */
static atomic_bool is_queued[2];

/* Nothing that it allocates is recorded, and no trace function or profiler hears of it. */
static PyObject *call_unseen(PyObject *function) {
    PyThreadState *thread = PyThreadState_Get();
    bool was_aside = tracker_stand_aside(true);
    PyThreadState_EnterTracing(thread);
    PyObject *result = PyObject_CallNoArgs(function);
    PyThreadState_LeaveTracing(thread);
    tracker_stand_aside(was_aside);
    return result;
}

static int run_if_due(void *queued) {
    *(atomic_bool *)queued = false;
    /* torch.compile would trace our frames as the user's. The next allocation asks again. */
    bool is_compiling =
        _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault;
    if (on_due == NULL || !tracker_is_on || is_compiling || piles_is_collecting || tracker_is_aside() ||
        !atomic_exchange(&piles_are_due, false))
        return 0;
    PyObject *function = Py_NewRef(on_due), *result = call_unseen(function);
    Py_DECREF(function);
    Py_XDECREF(result);
    if (result == NULL &&
        (PyErr_ExceptionMatches(PyExc_RecursionError) || PyErr_ExceptionMatches(PyExc_MemoryError)))
        PyErr_Clear();
    return PyErr_Occurred() ? -1 : 0; /* the exception of a signal's handler is the test's */
}

static void wake(void) {
    atomic_bool *queued = &is_queued[origin_is_test_thread()];
    if (tracker_is_on && !is_queued[true] && !atomic_exchange(queued, true) &&
        Py_AddPendingCall(run_if_due, queued) != 0)
        *queued = false;
}

FUNCTION(watch_piles) {
    if (!tables_lock())
        return without_tables();
    piles_watch(arguments == Py_None ? NULL : wake);
    tables_unlock();
    PyObject *before = on_due == NULL ? Py_NewRef(Py_None) : on_due;
    on_due = arguments == Py_None ? NULL : Py_NewRef(arguments);
    piles_is_collecting = is_queued[0] = is_queued[1] = false;
    return before;
}

FUNCTION(ask_again) {
    piles_are_due = true;
    Py_RETURN_NONE;
}

FUNCTION(unseen) { return call_unseen(arguments); }

FUNCTION(cut_slice) {
    if (!tables_lock())
        return without_tables();
    piles_cut();
    uint32_t slice = piles_slice();
    tables_unlock();
    return PyLong_FromUnsignedLong(slice);
}

FUNCTION(pile) {
    unsigned long long stack;
    unsigned epoch;
    if (!PyArg_ParseTuple(arguments, "KI", &stack, &epoch))
        return NULL;
    if (!tables_lock())
        return without_tables();
    Pile found = piles_find(stack, epoch);
    tables_unlock();
    return Py_BuildValue("LLN", (long long)found.highest, (long long)found.collected,
                         PyBool_FromLong(found.is_refilled));
}

FUNCTION(note_collection) {
    const char *phase;
    PyObject *details;
    if (!PyArg_ParseTuple(arguments, "sO", &phase, &details))
        return NULL;
    piles_is_collecting = strcmp(phase, "start") == 0;
    Py_RETURN_NONE;
}

PyMethodDef slice_functions[] = {
    METHOD(watch_piles, METH_O),
    METHOD(ask_again, METH_NOARGS),
    METHOD(unseen, METH_O),
    METHOD(cut_slice, METH_NOARGS),
    METHOD(pile, METH_VARARGS),
    METHOD(note_collection, METH_VARARGS),
    {0},
};
