/* Lets a young collection see all the objects that a window made, and few others; and keeps our own modules
 * out of every collection.
 *
 * Python's collector keeps each generation as a linked list, and appends what survives to the oldest. So what
 * is newer than a mark lies behind it in that list, unless gc.unfreeze() has put it in front. Which
 * generation an object is in decides only when it is looked at, never whether it is freed.
 */
#include "module.h"

#include "gc_links.h"

typedef struct {
    Link head;
    int threshold, count;
} Generation;

enum { MIDDLE = 1, OLDEST = 2 };

static const char MARK[] = "pytest_hostmem.mark";

static bool knows_generations(void) {
#ifdef Py_GIL_DISABLED
    return false;
#else
    /* Some previews, and 3.14.0 to 3.14.4, move the old objects between two lists, in no order. */
    return Py_Version < 0x030D0000 || (Py_Version >= 0x030D00F0 && Py_Version < 0x030E0000) ||
           (Py_Version >= 0x030E05F0 && Py_Version < 0x030F0000) ||
           (Py_Version >= 0x030F00F0 && Py_Version < 0x03100000);
#endif
}

static Link *link_of(void *object) { return (Link *)object - 1; }

static Link *before(const Link *link) { return (Link *)without_flags(link->previous); }

static void join(Link *first, Link *second) {
    first->next = second;
    second->previous = (second->previous & LINK_FLAGS) | (uintptr_t)first;
}

static void move_behind(Link *place, Link *first, Link *last) {
    join(before(first), last->next);
    join(last, place->next);
    join(place, first);
}

static void release_mark(PyObject *capsule) { Py_DECREF(PyCapsule_GetPointer(capsule, MARK)); }

/* The collector moves an object that only other objects refer to. It cannot see into a capsule. */
FUNCTION(mark_objects) {
    if (!knows_generations())
        Py_RETURN_NONE;
    PyObject *mark = PyList_New(0);
    if (mark == NULL)
        return NULL;
    /* The newest object is the last of the youngest list. The interpreter's own layout differs by patch. */
    Link *link = link_of(mark);
    Generation *generations = (Generation *)link->next;
    move_behind(before(&generations[OLDEST].head), link, link);
    PyObject *capsule = PyCapsule_New(mark, MARK, release_mark);
    if (capsule == NULL)
        Py_DECREF(mark);
    else
        PyCapsule_SetContext(capsule, generations);
    return capsule;
}

FUNCTION(make_young) {
    void *mark = PyCapsule_GetPointer(arguments, MARK);
    if (mark == NULL)
        return NULL;
    Generation *generations = PyCapsule_GetContext(arguments);
    Link *head = &generations[OLDEST].head, *last = before(head);
    for (Link *link = last; link != link_of(mark); link = before(link))
        if (link == head) /* gc.freeze() has taken it */
            Py_RETURN_FALSE;
    if (last != link_of(mark)) /* in front, since later marks go along */
        move_behind(&generations[MIDDLE].head, link_of(mark)->next, last);
    Py_RETURN_TRUE;
}

/* What is tracked anew joins the youngest list. */
FUNCTION(make_newest) {
    if (!PyList_Check(arguments))
        return PyErr_Format(PyExc_TypeError, "make_newest takes a list");
#ifndef Py_GIL_DISABLED /* there every collection looks at all objects */
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(arguments); index++) {
        PyObject *object = PyList_GET_ITEM(arguments, index);
        if (PyObject_GC_IsTracked(object)) {
            PyObject_GC_UnTrack(object);
            PyObject_GC_Track(object);
        }
    }
#endif
    Py_RETURN_NONE;
}

/* Of the containers made since the last collection, which decides when the next one comes. */
FUNCTION(set_young_count) {
    long count = PyLong_AsLong(arguments);
    if (count == -1 && PyErr_Occurred())
        return NULL;
    if (!knows_generations())
        Py_RETURN_NONE;
    PyObject *newest = PyList_New(0);
    if (newest == NULL)
        return NULL;
    Generation *youngest = (Generation *)link_of(newest)->next;
    youngest->count = (int)count;
    Py_DECREF(newest);
    Py_RETURN_NONE;
}

/* Like the list of gc.freeze(), which is the user's: whatever these objects refer to stays alive. */
static Link hidden = {&hidden, (uintptr_t)&hidden};

/* The youngest list, from the given object on. Returns whether that was still in it. */
FUNCTION(hide_objects) {
    if (!knows_generations() || !PyObject_GC_IsTracked(arguments))
        Py_RETURN_FALSE;
    PyObject *newest = PyList_New(0);
    if (newest == NULL)
        return NULL;
    Link *first = link_of(arguments), *head = link_of(newest)->next, *link = link_of(newest);
    while (link != first && link != head)
        link = before(link);
    if (link == first)
        move_behind(&hidden, first, link_of(newest));
    Py_DECREF(newest);
    return PyBool_FromLong(link == first);
}

FUNCTION(unhide_objects) {
    PyObject *newest = PyList_New(0);
    if (newest == NULL)
        return NULL;
    if (hidden.next != &hidden)
        move_behind(link_of(newest), hidden.next, before(&hidden));
    Py_DECREF(newest);
    Py_RETURN_NONE;
}

bool prepend_hidden_objects(PyObject *list) {
    bool is_whole = PyList_Reverse(list) == 0;
    for (Link *link = before(&hidden); is_whole && link != &hidden; link = before(link))
        is_whole = PyList_Append(list, (PyObject *)(link + 1)) == 0;
    return is_whole && PyList_Reverse(list) == 0;
}

PyMethodDef generation_functions[] = {
    METHOD(mark_objects, METH_NOARGS),
    METHOD(make_young, METH_O),
    METHOD(make_newest, METH_O),
    METHOD(set_young_count, METH_O),
    METHOD(hide_objects, METH_O),
    METHOD(unhide_objects, METH_NOARGS),
    {0},
};
