/* Opens and closes a window in one call each. That is enough for a test in which nothing happens, as most.
 *
 * Either call gives None as soon as it sees anything, and has then changed nothing that the long way needs.
 */
#include "module.h"

#include <signal.h>
#include <sys/resource.h>

#include "interpose.h"
#include "poller.h"
#include "tracker.h"

/* The layout is read by _host/tracker.py. */
typedef struct {
    Reading reading;
    Totals totals;
    int64_t child_faults;
} Opening;

/* `has_idle_children`: the caller has seen to them. */
static bool is_all_in_sight(bool has_idle_children) {
    return tracker_is_on && interpose_is_intact() && (has_idle_children || !poller_sees_children());
}

/* A child can start and be waited for between two polls, and leaves only this trace. */
static long faults_of_ended_children(void) {
    struct rusage usage;
    return getrusage(RUSAGE_CHILDREN, &usage) == 0 ? usage.ru_minflt : 0;
}

static int64_t held(Totals totals) { return totals.in_table + totals.small; }

FUNCTION(open_quietly) {
    Opening opening;
    char text[STATUS_SIZE];
    int status, has_idle_children;
    long long host, locked, far, wakes_at;
    if (!PyArg_ParseTuple(arguments, "iLLLLp", &status, &host, &locked, &far, &wakes_at, &has_idle_children))
        return NULL;
    if (!is_all_in_sight(has_idle_children) || !status_read(status, text, &opening.reading) ||
        opening.reading.locked != locked || llabs(opening.reading.host - host) >= far)
        Py_RETURN_NONE;
    opening.totals = tracker_totals(OPEN_WINDOWS);
    opening.child_faults = faults_of_ended_children();
    uint32_t window = open_tracked_window(false);
    if (window == 0)
        Py_RETURN_NONE;
    poller_begin(opening.reading, opening.reading.host, true);
    poller_wake_at(wakes_at, !has_idle_children, false);
    return Py_BuildValue("Iy#", window, &opening, (Py_ssize_t)sizeof opening);
}

FUNCTION(close_if_quiet) {
    Opening opening;
    Reading last;
    const char *bytes;
    Py_ssize_t size;
    unsigned window;
    long long step;
    int has_idle_children;
    if (!PyArg_ParseTuple(arguments, "Iy#Lp", &window, &bytes, &size, &step, &has_idle_children))
        return NULL;
    if (size != sizeof opening)
        return PyErr_Format(PyExc_ValueError, "that is not from open_quietly");
    memcpy(&opening, bytes, sizeof opening);
    if (!is_all_in_sight(has_idle_children) || faults_of_ended_children() != opening.child_faults)
        Py_RETURN_NONE;
    Totals now = tracker_totals(OPEN_WINDOWS);
    if (now.own_peak > LARGE || llabs(held(now) - held(opening.totals)) >= step ||
        now.dropped != opening.totals.dropped || !poller_end_if_within(step, &last))
        Py_RETURN_NONE;
    tracker_close(window);
    return Py_BuildValue("LL(" READING ")", opening.reading.host, opening.reading.rss, FIELDS_OF(last.));
}

/* Each test takes four of these, and ctypes would be most of their cost. */
FUNCTION(keeping_action) {
    PyObject *set_handler, *handler;
    int number;
    struct sigaction action;
    if (!PyArg_ParseTuple(arguments, "OiO", &set_handler, &number, &handler))
        return NULL;
    bool is_known = sigaction(number, NULL, &action) == 0;
    PyObject *result = PyObject_CallFunction(set_handler, "iO", number, handler);
    if (is_known)
        sigaction(number, &action, NULL);
    return result;
}

PyMethodDef quiet_functions[] = {
    METHOD(keeping_action, METH_VARARGS),
    METHOD(open_quietly, METH_VARARGS),
    METHOD(close_if_quiet, METH_VARARGS),
    {0},
};
