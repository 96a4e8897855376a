/* The poller and its readings, for Python. */
#include "module.h"

#include "poller.h"

static PyObject *as_tuple(bool is_read, const Reading *reading) {
    return is_read ? Py_BuildValue(READING, FIELDS_OF(reading->)) : Py_NewRef(Py_None);
}

FUNCTION(read_status) {
    char text[STATUS_SIZE];
    Reading reading;
    int status = (int)PyLong_AsLong(arguments);
    return PyErr_Occurred() ? NULL : as_tuple(status_read(status, text, &reading), &reading);
}

FUNCTION(start_poller) {
    PollerFiles files;
    if (!PyArg_ParseTuple(arguments, "iiii", &files.status, &files.statm, &files.pagemap, &files.last_words))
        return NULL;
    errno = poller_start(files);
    return errno != 0 ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

FUNCTION(stop_poller) {
    Py_BEGIN_ALLOW_THREADS
    poller_stop();
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

FUNCTION(begin_sampling) {
    Reading reading;
    long long floor;
    if (!PyArg_ParseTuple(arguments, "(" READING ")L", FIELDS_OF(&reading.), &floor))
        return NULL;
    poller_begin(reading, floor, false);
    Py_RETURN_NONE;
}

FUNCTION(end_sampling) {
    Reading reading;
    return as_tuple(poller_end(&reading), &reading);
}

FUNCTION(sample_now) {
    poller_sample();
    Py_RETURN_NONE;
}

FUNCTION(take_samples) {
    Buffer samples = {0};
    poller_take_samples(&samples);
    return as_bytes(&samples, true);
}

FUNCTION(sleep_until_woken) {
    double seconds = PyFloat_AsDouble(arguments);
    if (PyErr_Occurred())
        return NULL;
    bool is_woken;
    Py_BEGIN_ALLOW_THREADS
    is_woken = poller_wait(seconds);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(is_woken);
}

FUNCTION(wake) {
    poller_wake();
    Py_RETURN_NONE;
}

FUNCTION(wake_at) {
    long long level;
    int for_children, for_spikes;
    if (!PyArg_ParseTuple(arguments, "Lpp", &level, &for_children, &for_spikes))
        return NULL;
    poller_wake_at(level, for_children, for_spikes);
    Py_RETURN_NONE;
}

FUNCTION(has_children) { return PyBool_FromLong(poller_sees_children()); }

FUNCTION(read_unseen) {
    const char *path;
    Py_ssize_t size;
    int kind, error;
    Buffer content = {0};
    if (!PyArg_ParseTuple(arguments, "y#i", &path, &size, &kind))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = poller_read(path, (ReadKind)kind, &content);
    Py_END_ALLOW_THREADS
    if (error == 0)
        return as_bytes(&content, true);
    buffer_release(&content);
    errno = error;
    return PyErr_SetFromErrnoWithFilename(PyExc_OSError, path);
}

PyMethodDef polling_functions[] = {
    METHOD(read_status, METH_O),
    METHOD(start_poller, METH_VARARGS),
    METHOD(stop_poller, METH_NOARGS),
    METHOD(begin_sampling, METH_VARARGS),
    METHOD(end_sampling, METH_NOARGS),
    METHOD(sample_now, METH_NOARGS),
    METHOD(take_samples, METH_NOARGS),
    METHOD(sleep_until_woken, METH_O),
    METHOD(wake, METH_NOARGS),
    METHOD(wake_at, METH_VARARGS),
    METHOD(has_children, METH_NOARGS),
    METHOD(read_unseen, METH_VARARGS),
    {0},
};
