/* Runs our Python code in the middle of a test, where a signal's handler could run, to cut a slice. */
#include "module.h"

#include <pthread.h>

#include "locks.h"
#include "origin.h"
#include "piles.h"
#include "tracker.h"
#include "windows.h"

static PyObject *on_due;
/* On Python 3.11 only the test's request is noticed at once, and one by another thread undoes that. */
enum { BY_THE_TEST, BY_ANOTHER_THREAD, FOR_ANY_THREAD, REQUESTS };
static atomic_bool is_queued[REQUESTS];

/* No block that it allocates is recorded, and no trace function or profiler hears of it. */
static PyObject *call_unseen(PyObject *function) {
    PyThreadState *thread = PyThreadState_Get();
    bool was_aside = tracker_stand_aside(true), was_interrupted = origin_interrupt_test(true);
    PyThreadState_EnterTracing(thread);
    PyObject *result = PyObject_CallNoArgs(function);
    PyThreadState_LeaveTracing(thread);
    origin_interrupt_test(was_interrupted);
    tracker_stand_aside(was_aside);
    return result;
}

/* A thread may have been given no more stack than its own work needs. */
static bool has_ample_stack(void) {
    enum { AMPLE = 128 * KiB };
    static THREAD_LOCAL size_t size;
    pthread_attr_t attributes;
    if (size == 0 && pthread_getattr_np(pthread_self(), &attributes) == 0) {
        pthread_attr_getstacksize(&attributes, &size);
        pthread_attr_destroy(&attributes);
    }
    return size == 0 || size >= AMPLE;
}

static bool may_interrupt(void) {
    /* torch.compile would trace our frames as the user's. */
    bool is_compiling =
        _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault;
    return tracker_is_on && !is_compiling && has_ample_stack();
}

static bool may_run(void) {
    return on_due != NULL && !piles_is_collecting && !tracker_is_aside() && may_interrupt();
}

static int run(PyObject *function) {
    PyObject *result = call_unseen(Py_NewRef(function));
    Py_DECREF(function);
    Py_XDECREF(result);
    if (result == NULL &&
        (PyErr_ExceptionMatches(PyExc_RecursionError) || PyErr_ExceptionMatches(PyExc_MemoryError)))
        PyErr_Clear();
    return PyErr_Occurred() ? -1 : 0; /* the exception of a signal's handler is the test's */
}

/* If it may not run now, the next allocation asks again. */
static int run_if_due(void *queued) {
    *(atomic_bool *)queued = false;
    return may_run() && atomic_exchange(&piles_are_due, false) ? run(on_due) : 0;
}

#if PY_VERSION_HEX >= 0x030C0000
/* With 0 for its last argument, whichever thread is running takes the call. */
extern int _PyEval_AddPendingCall(PyInterpreterState *, int (*)(void *), void *, int) __attribute__((weak));

static int run_on_any_thread(void *Py_UNUSED(nothing)) {
    is_queued[FOR_ANY_THREAD] = false;
    return may_run() ? run(on_due) : 0;
}

static void wake_thread(PyThreadState *thread) {
    if (_PyEval_AddPendingCall != NULL && !atomic_exchange(&is_queued[FOR_ANY_THREAD], true) &&
        _PyEval_AddPendingCall(thread->interp, run_on_any_thread, NULL, 0) != 0)
        is_queued[FOR_ANY_THREAD] = false;
}
#else
/* Python 3.11 has no such call, so a trace or profile function that is not in use is borrowed for one event.
 */
static int run_once(PyObject *Py_UNUSED(object), PyFrameObject *Py_UNUSED(frame), int Py_UNUSED(event),
                    PyObject *Py_UNUSED(argument)) {
    PyThreadState *thread = PyThreadState_Get();
    if (thread->c_tracefunc == run_once)
        thread->c_tracefunc = NULL;
    if (thread->c_profilefunc == run_once)
        thread->c_profilefunc = NULL;
    return may_run() ? run(on_due) : 0;
}

static void wake_thread(PyThreadState *thread) {
    /* greenlet frees a stack's copy in the middle of a switch. The flag that is written here lies on the
     * stack, in a place that is then another greenlet's. */
    if (thread->tracing || (tracker_is_freeing() && native_frames_know_greenlet()))
        return;
    bool is_traced = thread->c_tracefunc != NULL && thread->c_tracefunc != run_once;
    Py_tracefunc *unused = is_traced ? &thread->c_profilefunc : &thread->c_tracefunc;
    if (*unused != NULL && *unused != run_once) /* a switch can also undo our last request */
        return;
    PyThreadState_EnterTracing(thread);
    *unused = run_once;
    PyThreadState_LeaveTracing(thread); /* this makes the interpreter notice */
}
#endif

static void wake(bool is_own) {
    if (!tracker_is_on)
        return;
    bool is_test_thread = origin_is_test_thread();
    atomic_bool *queued = &is_queued[is_test_thread ? BY_THE_TEST : BY_ANOTHER_THREAD];
    if (!is_queued[BY_THE_TEST] && !atomic_exchange(queued, true) &&
        Py_AddPendingCall(run_if_due, queued) != 0)
        *queued = false;
    /* That call runs only on the main thread, which may be waiting for the thread that has the loop. */
    PyThreadState *thread = is_own && !is_test_thread ? PyGILState_GetThisThreadState() : NULL;
    if (thread != NULL && thread->interp == PyInterpreterState_Main())
        wake_thread(thread);
}

FUNCTION(watch_piles) {
    if (!tables_lock())
        return without_tables();
    piles_watch(arguments == Py_None ? NULL : wake);
    tables_unlock();
    PyObject *before = on_due == NULL ? Py_NewRef(Py_None) : on_due;
    on_due = arguments == Py_None ? NULL : Py_NewRef(arguments);
    piles_is_collecting = piles_are_due = false;
    for (int request = 0; request < REQUESTS; request++)
        is_queued[request] = false;
    return before;
}

FUNCTION(ignore_piles_below) {
    long long bytes = PyLong_AsLongLong(arguments);
    if (PyErr_Occurred())
        return NULL;
    if (!tables_lock())
        return without_tables();
    bytes = piles_ignore_below(bytes);
    tables_unlock();
    return PyLong_FromLongLong(bytes);
}

FUNCTION(epoch) { return PyLong_FromUnsignedLong(windows_epoch()); }

FUNCTION(ask_again) {
    piles_are_due = true;
    Py_RETURN_NONE;
}

FUNCTION(unseen) { return call_unseen(arguments); }

FUNCTION(on_death) {
    PyObject *function, *reference;
    if (!PyArg_ParseTuple(arguments, "OO", &function, &reference) || (may_interrupt() && run(function) != 0))
        return NULL;
    Py_RETURN_NONE;
}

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
    return Py_BuildValue("LLNN", (long long)found.highest, (long long)found.collected,
                         PyBool_FromLong(found.is_refilled), PyBool_FromLong(piles_only_grows(&found)));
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
    METHOD(ignore_piles_below, METH_O),
    METHOD(epoch, METH_NOARGS),
    METHOD(ask_again, METH_NOARGS),
    METHOD(unseen, METH_O),
    METHOD(on_death, METH_VARARGS),
    METHOD(cut_slice, METH_NOARGS),
    METHOD(pile, METH_VARARGS),
    METHOD(note_collection, METH_VARARGS),
    {0},
};
