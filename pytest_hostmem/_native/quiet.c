/* Opens and closes a window in one call each. That is enough for a test in which nothing happens, as most.
 *
 * Either call gives None as soon as it sees anything, and has then changed nothing that the long way needs.
 */
#include "module.h"

#include "interpose.h"
#include "poller.h"
#include "tracker.h"

/* The layout is read by _host/tracker.py. */
typedef struct {
    Reading reading;
    Totals totals;
} Opening;

static bool is_all_in_sight(void) {
    return tracker_is_on && interpose_is_intact() && !poller_sees_children();
}

static int64_t held(Totals totals) { return totals.in_table + totals.small; }

FUNCTION(open_quietly) {
    Opening opening;
    int statm, status;
    long long far, wakes_at;
    if (!PyArg_ParseTuple(arguments, "ii(" READING ")LL", &statm, &status, FIELDS_OF(&opening.reading.), &far,
                          &wakes_at))
        return NULL;
    if (!is_all_in_sight())
        Py_RETURN_NONE;
    if (status_has_moved(statm, opening.reading.rss)) {
        char text[STATUS_SIZE];
        Reading resting = opening.reading;
        if (!status_read(status, text, &opening.reading) || opening.reading.locked != resting.locked ||
            llabs(opening.reading.host - resting.host) >= far)
            Py_RETURN_NONE;
    }
    opening.totals = tracker_totals(OPEN_WINDOWS);
    uint32_t window = open_tracked_window(false);
    if (window == 0)
        Py_RETURN_NONE;
    poller_begin(opening.reading, opening.reading.host);
    poller_wake_at(wakes_at, true, false);
    return Py_BuildValue("Iy#", window, &opening, (Py_ssize_t)sizeof opening);
}

FUNCTION(close_if_quiet) {
    Opening opening;
    Reading last;
    const char *bytes;
    Py_ssize_t size;
    unsigned window;
    long long step;
    if (!PyArg_ParseTuple(arguments, "Iy#L", &window, &bytes, &size, &step))
        return NULL;
    if (size != sizeof opening)
        return PyErr_Format(PyExc_ValueError, "that is not from open_quietly");
    memcpy(&opening, bytes, sizeof opening);
    if (!is_all_in_sight())
        Py_RETURN_NONE;
    Totals now = tracker_totals(OPEN_WINDOWS);
    if (now.own_peak > LARGE || llabs(held(now) - held(opening.totals)) >= step ||
        now.dropped != opening.totals.dropped || !poller_end_if_within(step, &last))
        Py_RETURN_NONE;
    tracker_close(window);
    return Py_BuildValue("LL(" READING ")", opening.reading.host, opening.reading.rss, FIELDS_OF(last.));
}

PyMethodDef quiet_functions[] = {
    METHOD(open_quietly, METH_VARARGS),
    METHOD(close_if_quiet, METH_VARARGS),
    {0},
};
