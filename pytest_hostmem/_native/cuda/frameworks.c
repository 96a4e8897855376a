/* Ways to learn what a framework holds without calling it from a thread of ours. */
#include "../module.h"

#include <stdatomic.h>
#include <unistd.h>

#include "../interpose.h"
#include "../locks.h"
#include "../origin.h"
#include "../pool_levels.h"

FUNCTION(hook_torchs_pools) {
    Py_BEGIN_ALLOW_THREADS
    interpose_on_sight("/libc10_"); /* libc10_cuda and libc10_hip */
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

FUNCTION(take_pool_level) {
    unsigned char device;
    PoolLevel level;
    if (!PyArg_ParseTuple(arguments, "b", &device))
        return NULL;
    if (!pool_levels_take(device, &level))
        Py_RETURN_NONE;
    return Py_BuildValue("KKK", level.live, level.reserved, level.peak);
}

static atomic_bool is_asked;
static pid_t asker;

static uint64_t line_of_test(void) {
    if (!tables_lock())
        return 0;
    uint64_t stack = origin_of_test();
    tables_unlock();
    return stack;
}

/* This runs between two instructions of the test. It has no Python frame, so no debugger steps into it,
 * torch.compile does not compile it, and no signal's handler raises inside it. */
static int answer(void *question) {
    PyObject *functions = PyTuple_GET_ITEM(question, 0), *answers = PyTuple_GET_ITEM(question, 1);
    PyObject *results = getpid() == asker ? PyList_New(0) : NULL; /* a forked child may find locks held */
    for (Py_ssize_t index = 0; results != NULL && index < PyTuple_GET_SIZE(functions); index++) {
        PyObject *result = PyObject_CallNoArgs(PyTuple_GET_ITEM(functions, index));
        if (result == NULL || PyList_Append(results, result) < 0)
            Py_CLEAR(results);
        Py_XDECREF(result);
    }
    PyObject *whole = results == NULL ? NULL : Py_BuildValue("KN", line_of_test(), results);
    if (whole != NULL)
        PyList_Append(answers, whole);
    PyErr_Clear();
    Py_XDECREF(whole);
    Py_DECREF(question);
    is_asked = false;
    return 0;
}

FUNCTION(ask_main_thread) {
    PyObject *functions, *answers;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyTuple_Type, &functions, &PyList_Type, &answers))
        return NULL;
    if (atomic_exchange(&is_asked, true))
        Py_RETURN_NONE;
    asker = getpid();
    if (Py_AddPendingCall(answer, Py_NewRef(arguments)) != 0) {
        Py_DECREF(arguments);
        is_asked = false;
    }
    Py_RETURN_NONE;
}

PyMethodDef framework_functions[] = {
    METHOD(hook_torchs_pools, METH_NOARGS),
    METHOD(take_pool_level, METH_VARARGS),
    METHOD(ask_main_thread, METH_VARARGS),
    {0},
};
