/* The buffer behind events.h, and the functions that drain it. The table lock covers it. */
#include "../module.h"

#include "../locks.h"
#include "../origin.h"
#include "../poller.h"
#include "../tracker.h"
#include "driver.h"
#include "events.h"

enum { MOST_EVENTS = 32768, MERGE_REACH = 16, DRAIN_AT = 128 };

/* The layout is read by _devices/cuda/cupti.py. */
typedef struct {
    uint64_t kind, count, bytes, pageable, address;
    int64_t detail;
    uint64_t stack;
} Event;

static Buffer events;
static Event dropped[KINDS][2]; /* totals by kind and pageable: a full buffer loses lines, never bytes */

static bool is_copy(uint64_t kind) { return kind >= DEVICE_TO_HOST; }

/* A loop of copies takes one slot a line. Copies never move across an allocation: the order is evidence. */
static Event *same_copy_as(const Event *event) {
    size_t count = COUNT(events, Event);
    for (size_t back = 1; back <= count && back <= MERGE_REACH; back++) {
        Event *earlier = &ITEMS(events, Event)[count - back];
        if (!is_copy(earlier->kind))
            break;
        if (earlier->kind == event->kind && earlier->pageable == event->pageable &&
            earlier->stack == event->stack)
            return earlier;
    }
    return NULL;
}

void events_record(Call call) {
    if (!tables_lock())
        return;
    Event event = {
        call.kind, 1, call.bytes, call.pageable, call.address, call.detail, origin_of_caller(NULL, true)};
    Event *total = same_copy_as(&event);
    if (total == NULL &&
        (COUNT(events, Event) == MOST_EVENTS || !buffer_append(&events, &event, sizeof event)))
        total = &dropped[call.kind][call.pageable];
    if (total != NULL) {
        total->count++;
        total->bytes += call.bytes;
    }
    bool wants_draining = total == NULL && COUNT(events, Event) % DRAIN_AT == 0;
    tables_unlock();
    if (wants_draining)
        poller_wake();
}

/* An empty buffer that a readback fills is that readback's, whichever line made it. */
void events_note_destination(uint64_t address, uint64_t bytes) { tracker_hand_over(address, bytes); }

FUNCTION(drain_driver_calls) {
    Buffer taken = {0};
    uint64_t lost = 0;
    bool is_whole = true;
    if (tables_lock()) {
        taken = events;
        events = (Buffer){0};
        for (Kind kind = 0; kind < KINDS; kind++) {
            for (int pageable = 0; pageable < 2; pageable++) {
                Event total = dropped[kind][pageable];
                total.kind = kind;
                total.pageable = (uint64_t)pageable;
                is_whole &= total.count == 0 || buffer_append(&taken, &total, sizeof total);
                lost += total.count;
            }
        }
        memset(dropped, 0, sizeof dropped);
        tables_unlock();
    }
    return Py_BuildValue("NK", as_bytes(&taken, is_whole), lost);
}

FUNCTION(driver_callback_address) {
    driver_find();
    return PyLong_FromVoidPtr((void *)driver_callback);
}

FUNCTION(driver_callback_ids) {
    unsigned count = 0;
    while (driver_callback_id(count) != 0)
        count++;
    PyObject *ids = PyTuple_New(count);
    while (ids != NULL && count-- > 0)
        if (PyTuple_SetItem(ids, count, PyLong_FromUnsignedLong(driver_callback_id(count))) < 0 ||
            PyErr_Occurred())
            Py_CLEAR(ids);
    return ids;
}

PyMethodDef event_functions[] = {
    METHOD(drain_driver_calls, METH_NOARGS),
    METHOD(driver_callback_address, METH_NOARGS),
    METHOD(driver_callback_ids, METH_NOARGS),
    {0},
};
