/* Lets a thread sleep until memory moves. It polls without the GIL, so the test never feels a quiet poll.
 *
 * lookout.py describes the methods.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "gil.h"

enum { STEP = 64 * 1024, MOST_CARDS = 64, MOST_PROCESSES = 256, LARGEST_PROCESS_ENTRY = 64 };
static const double IDLE_PERIOD = 0.002;

typedef int (*ListProcesses)(void *card, unsigned *count, void *entries); /* NVML's */

typedef struct {
    long long anonymous, shared, file, swapped, high, locked, mapped, threads, host, rss;
} Reading;

typedef struct {
    double moment, cpu;
    long long risen; /* since the poll before */
    Reading reading;
} Poll;

typedef struct Lookout {
    PyObject_HEAD
    bool (*has_news)(struct Lookout *);
    PyThread_type_lock asleep; /* released to end a wait */
    atomic_bool interrupted;
    int status; /* a descriptor of /proc/self/status */
    _Atomic double deadline;
    double gil_wait, moved_at;

    /* For the host: what the sampler saw last. */
    atomic_llong host, file, locked, high, ceiling, step;
    atomic_bool wants_children;
    const volatile unsigned long *gil_switches;
    unsigned long switches_at_sample;
    bool is_following; /* a rise inside one call */
    Poll calm; /* the last that brought no news */
    pthread_mutex_t calm_lock;

    /* For the cards. */
    ListProcesses list_processes;
    void *cards[MOST_CARDS];
    int card_count;
    uint64_t digest; /* of the last poll; 0 if there was none */
    _Alignas(8) unsigned char entries[MOST_PROCESSES * LARGEST_PROCESS_ENTRY];
} Lookout;

static atomic_int bell;

static double seconds_of(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static long sleeps_so_far(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) == 0 ? usage.ru_nvcsw : 0;
}

/* Moves `*text` past the label. Returns -1 if this or an earlier label is missing. */
static long long number_after(const char **text, const char *label) {
    *text = *text == NULL ? NULL : strstr(*text, label);
    return *text == NULL ? -1 : atoll(*text += strlen(label));
}

static bool read_status(int status, Reading *reading) {
    char buffer[12288]; /* a thread's stack can be as small as 32 KiB */
    ssize_t size = pread(status, buffer, sizeof buffer - 1, 0);
    buffer[size > 0 ? size : 0] = '\0';
    const char *text = buffer;
    reading->locked = number_after(&text, "\nVmLck:") * 1024;
    reading->high = number_after(&text, "\nVmHWM:") * 1024;
    reading->anonymous = number_after(&text, "\nRssAnon:") * 1024;
    reading->file = number_after(&text, "\nRssFile:") * 1024;
    reading->shared = number_after(&text, "\nRssShmem:") * 1024;
    reading->mapped = number_after(&text, "\nVmData:") * 1024;
    reading->swapped = number_after(&text, "\nVmSwap:") * 1024;
    reading->threads = number_after(&text, "\nThreads:");
    reading->host = reading->anonymous + reading->shared + reading->swapped;
    reading->rss = reading->anonymous + reading->shared + reading->file;
    return text != NULL;
}

static bool children_exist(void) {
    siginfo_t unused;
    return waitid(P_ALL, 0, &unused, WEXITED | WNOHANG | WNOWAIT) == 0; /* reaps nobody */
}

static bool is_in_same_call(const Lookout *self) {
    return self->gil_switches != NULL && *self->gil_switches == self->switches_at_sample;
}

/* One flat poll does not end a rise: a huge page can take a millisecond to fill. */
static bool has_come_to_rest(const Lookout *self) {
    return seconds_of(CLOCK_MONOTONIC) - self->moved_at >= IDLE_PERIOD;
}

static bool host_has_news(Lookout *self) {
    if (atomic_exchange(&bell, 0) || (self->wants_children && children_exist()))
        return true;
    Poll poll = {.moment = seconds_of(CLOCK_MONOTONIC)};
    const Reading *now = &poll.reading;
    if (!read_status(self->status, &poll.reading))
        return true;
    long long host = now->host, high = self->high;
    bool spiked = high > 0 && now->high - high >= 4 * STEP && now->high - now->rss >= 4 * STEP;
    if (spiked || llabs(now->file - self->file) >= self->step || now->locked != self->locked)
        return true;
    if (llabs(host - self->host) >= self->step) {
        if (host < self->host || host > self->ceiling || !is_in_same_call(self))
            return true;
        poll.risen = host - atomic_exchange(&self->host, host);
        self->moved_at = poll.moment;
        self->is_following = true;
    } else if (!has_come_to_rest(self)) {
        return false;
    } else if (self->is_following) {
        return true; /* the sampler should hear where the rise ended */
    }
    poll.cpu = seconds_of(CLOCK_PROCESS_CPUTIME_ID);
    pthread_mutex_lock(&self->calm_lock);
    self->calm = poll;
    pthread_mutex_unlock(&self->calm_lock);
    return false;
}

static uint64_t mix(uint64_t digest, uint64_t value) { return (digest ^ value) * 0x100000001b3; }

/* NVML's entries differ between drivers, so they are compared as bytes. */
static bool cards_have_news(Lookout *self) {
    uint64_t before = self->digest;
    Reading now;
    uint64_t digest = read_status(self->status, &now) ? mix(1, (uint64_t)now.shared) : 0;
    for (int card = 0; digest != 0 && card < self->card_count; card++) {
        unsigned count = MOST_PROCESSES;
        memset(self->entries, 0, sizeof self->entries);
        if (self->list_processes(self->cards[card], &count, self->entries) != 0 || count > MOST_PROCESSES)
            digest = 0;
        for (unsigned index = 0; digest != 0 && index < count * LARGEST_PROCESS_ENTRY; index++)
            digest = mix(digest, self->entries[index]);
    }
    self->digest = digest;
    return digest == 0 || digest != before;
}

static void wait_for_news(Lookout *self, double period) {
    while (PyThread_acquire_lock_timed(self->asleep, (PY_TIMEOUT_T)(period * 1e6), 0) != PY_LOCK_ACQUIRED) {
        if (seconds_of(CLOCK_MONOTONIC) >= self->deadline) {
            self->digest = 0;
            return;
        }
        if (self->has_news(self))
            return;
        if (period < IDLE_PERIOD && has_come_to_rest(self))
            period = IDLE_PERIOD;
    }
    self->interrupted = false;
}

static PyObject *wait_(Lookout *self, PyObject *argument) {
    double period = PyFloat_AsDouble(argument);
    if (PyErr_Occurred())
        return NULL;
    self->moved_at = seconds_of(CLOCK_MONOTONIC);
    self->is_following = false;
    PyThreadState *thread = PyEval_SaveThread();
    wait_for_news(self, period);
    double woke_at = seconds_of(CLOCK_MONOTONIC);
    long sleeps = sleeps_so_far();
    PyEval_RestoreThread(thread);
    self->switches_at_sample = self->gil_switches == NULL ? 0 : *self->gil_switches;
    /* A thread that only waited for a free core has not slept. */
    self->gil_wait = sleeps_so_far() > sleeps ? seconds_of(CLOCK_MONOTONIC) - woke_at : 0;
    Py_RETURN_NONE;
}

static PyObject *interrupt(Lookout *self, PyObject *Py_UNUSED(arguments)) {
    if (!atomic_exchange(&self->interrupted, true))
        PyThread_release_lock(self->asleep);
    Py_RETURN_NONE;
}

static PyObject *expect(Lookout *self, PyObject *arguments) {
    double deadline;
    long long host = 0, file = 0, locked = 0, high = 0, ceiling = 0, step = 0;
    if (!PyArg_ParseTuple(arguments, "d|LLLLLL", &deadline, &host, &file, &locked, &high, &ceiling, &step))
        return NULL;
    self->deadline = deadline;
    self->host = host;
    self->file = file;
    self->locked = locked;
    self->high = high;
    self->ceiling = ceiling;
    self->step = step > STEP ? step : STEP;
    Py_RETURN_NONE;
}

static PyObject *want_children(Lookout *self, PyObject *wanted) {
    self->wants_children = wanted == Py_True;
    Py_RETURN_NONE;
}

static PyObject *reading_as_tuple(const Reading *reading) {
    return Py_BuildValue("LLLLLLLLLL", reading->anonymous, reading->shared, reading->file, reading->swapped,
                         reading->high, reading->locked, reading->mapped, reading->threads, reading->host,
                         reading->rss);
}

static PyObject *calm_since(Lookout *self, PyObject *moment) {
    double since = PyFloat_AsDouble(moment);
    if (PyErr_Occurred())
        return NULL;
    pthread_mutex_lock(&self->calm_lock);
    Poll poll = self->calm;
    pthread_mutex_unlock(&self->calm_lock);
    if (poll.moment <= since)
        Py_RETURN_NONE;
    return Py_BuildValue("NddL", reading_as_tuple(&poll.reading), poll.moment, poll.cpu, poll.risen);
}

static PyObject *gil_wait(Lookout *self, PyObject *Py_UNUSED(arguments)) {
    return PyFloat_FromDouble(self->gil_wait);
}

static void release(Lookout *self) {
    if (self->asleep != NULL)
        PyThread_free_lock(self->asleep);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef lookout_methods[] = {
    {"calm_since", (PyCFunction)calm_since, METH_O, NULL},
    {"expect", (PyCFunction)expect, METH_VARARGS, NULL},
    {"gil_wait", (PyCFunction)gil_wait, METH_NOARGS, NULL},
    {"interrupt", (PyCFunction)interrupt, METH_NOARGS, NULL},
    {"wait", (PyCFunction)wait_, METH_O, NULL},
    {"want_children", (PyCFunction)want_children, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyTypeObject lookout_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pytest_hostmem._host._lookout.Lookout",
    .tp_basicsize = sizeof(Lookout),
    .tp_dealloc = (destructor)release,
    .tp_methods = lookout_methods,
};

static Lookout *new_lookout(int status, bool (*has_news)(Lookout *)) {
    Lookout *self = (Lookout *)PyType_GenericAlloc(&lookout_type, 0);
    if (self == NULL)
        return NULL;
    self->status = status;
    self->has_news = has_news;
    self->gil_switches = gil_switch_counter();
    pthread_mutex_init(&self->calm_lock, NULL);
    self->asleep = PyThread_allocate_lock();
    if (self->asleep == NULL) {
        Py_DECREF(self);
        return (Lookout *)PyErr_NoMemory();
    }
    PyThread_acquire_lock(self->asleep, WAIT_LOCK);
    return self;
}

static PyObject *for_host(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int status;
    return PyArg_ParseTuple(arguments, "i", &status) ? (PyObject *)new_lookout(status, host_has_news) : NULL;
}

static PyObject *for_cards(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int status;
    unsigned long long function;
    PyObject *cards;
    if (!PyArg_ParseTuple(arguments, "iKO!", &status, &function, &PyTuple_Type, &cards))
        return NULL;
    if (PyTuple_GET_SIZE(cards) > MOST_CARDS)
        return PyErr_Format(PyExc_ValueError, "more than %d cards", MOST_CARDS);
    Lookout *self = new_lookout(status, cards_have_news);
    if (self == NULL)
        return NULL;
    self->list_processes = (ListProcesses)function;
    for (; self->card_count < PyTuple_GET_SIZE(cards); self->card_count++)
        self->cards[self->card_count] = PyLong_AsVoidPtr(PyTuple_GET_ITEM(cards, self->card_count));
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *read_(PyObject *Py_UNUSED(module), PyObject *status) {
    Reading now;
    return read_status((int)PyLong_AsLong(status), &now) ? reading_as_tuple(&now) : Py_NewRef(Py_None);
}

static PyObject *has_children(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return PyBool_FromLong(children_exist());
}

static PyMethodDef functions[] = {
    {"for_cards", for_cards, METH_VARARGS, NULL},
    {"for_host", for_host, METH_VARARGS, NULL},
    {"has_children", has_children, METH_NOARGS, NULL},
    {"read", read_, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_lookout", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__lookout(void) {
    PyObject *module = PyType_Ready(&lookout_type) < 0 ? NULL : PyModule_Create(&definition);
    if (module != NULL && PyModule_AddIntConstant(module, "BELL", (long)&bell) < 0)
        Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module != NULL)
        PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
