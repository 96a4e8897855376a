/* The buffer behind events.h, and the Python module that drains it.
 *
 * Writers never take the GIL, and nobody waits for the GIL while holding `lock`.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "events.h"

/* A thread that is inside a driver call cannot change its own Python frames, so it may read them
 * without the GIL. No public function does that. On other interpreters lines come from the sampler. */
#if PY_VERSION_HEX < 0x030F0000 && !defined(Py_GIL_DISABLED)
#define READS_FRAMES 1
#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE
#else
#define READS_FRAMES 0
#endif

enum { MOST_EVENTS = 32768, MOST_STACKS = 1024, DEEPEST = 64, NO_STACK = -1 };
enum { MERGE_REACH = 16, DRAIN_AT = 128 };

typedef struct {
    PyObject *code; /* borrowed; NULL once the code object is gone */
    intptr_t offset;
} Frame;

typedef struct {
    uintptr_t hash;
    int depth;
    Frame frames[DEEPEST];
} Stack;

typedef struct {
    Call call;
    uint64_t count;
    int stack;
    bool foreign; /* made by another thread than the test's */
} Event;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Event events[MOST_EVENTS];
static Stack stacks[MOST_STACKS];
static int event_count, stack_count;
static Event dropped[KINDS][2]; /* totals by kind and pageable: a full buffer loses lines, never bytes */

static atomic_ulong test_thread;
static atomic_int foreign_calls_running;
static atomic_bool wants_draining;
static atomic_int *bell; /* wakes the sampler */

static bool is_foreign(void) { return PyThread_get_thread_ident() != test_thread; }

void events_enter(void) {
    if (is_foreign()) {
        foreign_calls_running++;
        *bell = 1;
    }
}

void events_leave(void) {
    if (is_foreign()) {
        foreign_calls_running--;
        *bell = 1;
    }
}

static void read_own_stack(Stack *stack) {
    stack->depth = 0;
    stack->hash = 0;
#if READS_FRAMES
    PyThreadState *thread = Py_IsInitialized() ? PyGILState_GetThisThreadState() : NULL;
    if (thread == NULL)
        return;
#if PY_VERSION_HEX >= 0x030D0000
    _PyInterpreterFrame *frame = thread->current_frame;
#define CODE_OF(frame) ((PyObject *)_PyFrame_GetCode(frame))
#else
    _PyInterpreterFrame *frame = thread->cframe->current_frame;
#define CODE_OF(frame) ((PyObject *)(frame)->f_code)
#endif
    for (; frame != NULL && stack->depth < DEEPEST; frame = frame->previous) {
        if (_PyFrame_IsIncomplete(frame))
            continue;
        Frame found = {CODE_OF(frame), _PyInterpreterFrame_LASTI(frame) * (intptr_t)sizeof(_Py_CODEUNIT)};
        stack->frames[stack->depth++] = found;
        stack->hash = stack->hash * 31 + (uintptr_t)found.code + (uintptr_t)found.offset;
    }
#endif
}

static int intern(const Stack *stack) {
    size_t size = (size_t)stack->depth * sizeof(Frame);
    for (int index = stack_count - 1; index >= 0; index--) {
        const Stack *known = &stacks[index];
        if (known->hash == stack->hash && known->depth == stack->depth &&
            memcmp(known->frames, stack->frames, size) == 0)
            return index;
    }
    if (stack->depth == 0 || stack_count == MOST_STACKS)
        return NO_STACK;
    memcpy(&stacks[stack_count], stack, offsetof(Stack, frames) + size);
    return stack_count++;
}

static bool is_copy(Kind kind) { return kind >= DEVICE_TO_HOST; }

/* A loop of copies takes one slot a line. Copies never move across an allocation: the order is evidence. */
static Event *same_copy_as(const Event *event) {
    for (int index = event_count - 1; index >= 0 && index >= event_count - MERGE_REACH; index--) {
        Event *earlier = &events[index];
        if (!is_copy(earlier->call.kind))
            break;
        if (earlier->call.kind == event->call.kind && earlier->call.pageable == event->call.pageable &&
            earlier->stack == event->stack && earlier->foreign == event->foreign)
            return earlier;
    }
    return NULL;
}

void events_record(Call call) {
    Stack stack;
    read_own_stack(&stack);
    Event event = {.call = call, .count = 1, .foreign = is_foreign()};

    pthread_mutex_lock(&lock);
    event.stack = intern(&stack);
    Event *total = same_copy_as(&event);
    if (total == NULL && event_count == MOST_EVENTS)
        total = &dropped[call.kind][call.pageable];
    if (total == NULL) {
        events[event_count++] = event;
    } else {
        total->count++;
        total->call.bytes += call.bytes;
    }
    if (event.foreign || event.stack == NO_STACK || event_count >= DRAIN_AT) {
        wants_draining = true;
        *bell = 1;
    }
    pthread_mutex_unlock(&lock);
}

/* Without the GIL a writer cannot own the code objects that it points to, so it must hear of their end. */
static destructor free_code;

static void forget_and_free_code(PyObject *code) {
    pthread_mutex_lock(&lock);
    for (int index = 0; index < stack_count; index++)
        for (int depth = 0; depth < stacks[index].depth; depth++)
            if (stacks[index].frames[depth].code == code)
                stacks[index].frames[depth].code = NULL;
    pthread_mutex_unlock(&lock);
    free_code(code);
}

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void after_fork(void) { pthread_mutex_unlock(&lock); }

/* What one drain took out of the buffer. It owns the code objects in its stacks. */
typedef struct {
    Event *events;
    Stack *stacks;
    int event_count, stack_count;
    uint64_t dropped;
} Batch;

static bool take_batch(Batch *batch) {
    pthread_mutex_lock(&lock);
    *batch = (Batch){malloc((size_t)(event_count + 2 * KINDS) * sizeof(Event)),
                     malloc((size_t)(stack_count + 1) * sizeof(Stack)), 0, 0, 0};
    bool has_room = batch->events != NULL && batch->stacks != NULL;
    if (has_room) {
        memcpy(batch->events, events, (size_t)event_count * sizeof(Event));
        memcpy(batch->stacks, stacks, (size_t)stack_count * sizeof(Stack));
        batch->event_count = event_count;
        batch->stack_count = stack_count;
        for (int index = 0; index < stack_count; index++) {
            for (int depth = 0; depth < stacks[index].depth; depth++) {
                PyObject **code = &batch->stacks[index].frames[depth].code;
                if (*code != NULL && Py_REFCNT(*code) == 0) /* its end has begun */
                    *code = NULL;
                Py_XINCREF(*code);
            }
        }
        for (Kind kind = 0; kind < KINDS; kind++) {
            for (int pageable = 0; pageable < 2; pageable++) {
                const Event *total = &dropped[kind][pageable];
                Call call = {.kind = kind, .pageable = pageable, .bytes = total->call.bytes};
                if (total->count > 0)
                    batch->events[batch->event_count++] = (Event){call, total->count, NO_STACK, false};
                batch->dropped += total->count;
            }
        }
        memset(dropped, 0, sizeof dropped);
        event_count = stack_count = 0;
        wants_draining = false;
    }
    pthread_mutex_unlock(&lock);
    return has_room;
}

static void release_batch(Batch *batch) {
    for (int index = 0; index < batch->stack_count; index++)
        for (int depth = 0; depth < batch->stacks[index].depth; depth++)
            Py_XDECREF(batch->stacks[index].frames[depth].code);
    free(batch->events);
    free(batch->stacks);
}

/* Appends and gives up the reference. On failure it releases the list and returns NULL. */
static PyObject *append(PyObject *list, PyObject *item) {
    if (item == NULL || PyList_Append(list, item) < 0)
        Py_CLEAR(list);
    Py_XDECREF(item);
    return list;
}

static PyObject *stack_as_tuple(const Stack *stack) {
    PyObject *frames = PyList_New(0);
    for (int depth = 0; frames != NULL && depth < stack->depth; depth++) {
        const Frame *frame = &stack->frames[depth];
        if (frame->code != NULL)
            frames = append(frames, Py_BuildValue("On", frame->code, (Py_ssize_t)frame->offset));
    }
    PyObject *tuple = frames == NULL ? NULL : PyList_AsTuple(frames);
    Py_XDECREF(frames);
    return tuple;
}

static PyObject *event_as_tuple(const Event *event, PyObject *stack_list) {
    const Call *call = &event->call;
    PyObject *stack = event->stack == NO_STACK ? PyTuple_New(0) : PySequence_GetItem(stack_list, event->stack);
    return Py_BuildValue("iKKNKLNN", (int)call->kind, (unsigned long long)event->count,
                         (unsigned long long)call->bytes, PyBool_FromLong(call->pageable),
                         (unsigned long long)call->address, (long long)call->detail,
                         PyBool_FromLong(event->foreign), stack);
}

static PyObject *drain(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    Batch batch;
    PyObject *stack_list = take_batch(&batch) ? PyList_New(0) : PyErr_NoMemory();
    for (int index = 0; stack_list != NULL && index < batch.stack_count; index++)
        stack_list = append(stack_list, stack_as_tuple(&batch.stacks[index]));
    PyObject *event_list = stack_list == NULL ? NULL : PyList_New(0);
    for (int index = 0; event_list != NULL && index < batch.event_count; index++)
        event_list = append(event_list, event_as_tuple(&batch.events[index], stack_list));
    Py_XDECREF(stack_list);
    release_batch(&batch);
    return event_list == NULL ? NULL : Py_BuildValue("NK", event_list, (unsigned long long)batch.dropped);
}

static PyObject *should_drain(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return PyBool_FromLong(wants_draining);
}

static PyObject *foreign_call_running(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return PyBool_FromLong(foreign_calls_running > 0);
}

static PyObject *set_test_thread(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    test_thread = PyThread_get_thread_ident();
    Py_RETURN_NONE;
}

static PyObject *arm(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long long pointer_query, bell_address;
    if (!PyArg_ParseTuple(arguments, "KK", &pointer_query, &bell_address))
        return NULL;
    driver_set_pointer_query((void *)pointer_query);
    bell = (atomic_int *)bell_address;
    foreign_calls_running = 0;
    /* Never undone: a driver call that began before unsubscribing may still record its stack. */
    if (READS_FRAMES && free_code == NULL) {
        free_code = PyCode_Type.tp_dealloc;
        PyCode_Type.tp_dealloc = forget_and_free_code;
    }
    return PyLong_FromVoidPtr((void *)driver_callback);
}

static PyObject *callback_ids(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyObject *ids = PyList_New(0);
    for (unsigned index = 0; ids != NULL && driver_callback_id(index) != 0; index++)
        ids = append(ids, PyLong_FromUnsignedLong(driver_callback_id(index)));
    return ids;
}

/* Described in _event_buffer.pyi. */
static PyMethodDef methods[] = {
    {"arm", arm, METH_VARARGS, NULL},
    {"callback_ids", callback_ids, METH_NOARGS, NULL},
    {"drain", drain, METH_NOARGS, NULL},
    {"foreign_call_running", foreign_call_running, METH_NOARGS, NULL},
    {"set_test_thread", set_test_thread, METH_NOARGS, NULL},
    {"should_drain", should_drain, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_event_buffer", .m_size = -1, .m_methods = methods,
};

PyMODINIT_FUNC PyInit__event_buffer(void) {
    pthread_atfork(before_fork, after_fork, after_fork);
    PyObject *module = PyModule_Create(&definition);
    if (module != NULL && PyModule_AddIntConstant(module, "CAPACITY", MOST_EVENTS) < 0)
        Py_CLEAR(module);
    return module;
}
