/* Gives our subscription to CUPTI up the moment that anybody else asks for one.
 *
 * CUPTI takes one subscriber, and a profiler that is refused fails or records nothing. Profilers reach it
 * through linkage tables, dlsym, ctypes and pointers that they saved long ago. All of these meet at the
 * function's first instruction, so while we are subscribed that is a jump to `step_aside`. It puts the code
 * back before it goes on, and so no instruction has to be moved.
 */
#include "../module.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../interpose.h"

/* The functions that need our subscription gone. None takes more than four arguments. */
static const char *const NAMES[] = {"cuptiSubscribe", "cuptiSubscribe_v2", "cuptiFinalize"};
typedef int (*Entrance)(void *, void *, void *, void *);

/* A jump keeps the caller's arguments, and adds the entrance's address as a fifth. */
#if defined(__x86_64__)
typedef struct __attribute__((packed)) {
    uint8_t endbr64_and_load_r8[6];
    void *entrance;
    uint8_t load_rax[2];
    void *target;
    uint8_t jump_to_rax[2];
} Jump;
#define JUMP(entrance, target) \
    {{0xf3, 0x0f, 0x1e, 0xfa, 0x49, 0xb8}, entrance, {0x48, 0xb8}, target, {0xff, 0xe0}}
#elif defined(__aarch64__)
typedef struct {
    uint32_t bti, load_x4, load_x16, jump_to_x16;
    void *entrance, *target;
} Jump;
#define JUMP(entrance, target) {0xd503245f, 0x58000064, 0x58000090, 0xd61f0200, entrance, target}
#endif

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *_Atomic cupti; /* our copy of the library */
static void *_Atomic subscriber;
static int (*unsubscribe)(void *subscriber);
static _Atomic uintptr_t taker;
static struct {
    void *address;
    Jump original;
} guarded[sizeof NAMES / sizeof *NAMES];
static size_t guarded_count;

/* The pages stay executable, since other threads may be running in them. */
static bool write_code(void *address, const Jump *code) {
    char *page = (char *)((uintptr_t)address & -(uintptr_t)getpagesize()),
         *end = (char *)address + sizeof *code;
    if (mprotect(page, (size_t)(end - page), PROT_READ | PROT_WRITE | PROT_EXEC) != 0)
        return false;
    memcpy(address, code, sizeof *code);
    __builtin___clear_cache(address, end);
    mprotect(page, (size_t)(end - page), PROT_READ | PROT_EXEC);
    return true;
}

static void give_up(uintptr_t to) {
    pthread_mutex_lock(&lock);
    void *ours = atomic_exchange(&subscriber, NULL);
    for (; guarded_count > 0; guarded_count--)
        write_code(guarded[guarded_count - 1].address, &guarded[guarded_count - 1].original);
    if (ours != NULL) {
        taker = to;
        unsubscribe(ours);
    }
    pthread_mutex_unlock(&lock);
}

static int step_aside(void *first, void *second, void *third, void *fourth, Entrance entrance) {
    give_up((uintptr_t)__builtin_return_address(0));
    return entrance(first, second, third, fourth);
}

static size_t size_of_function(void *address) {
    const ElfW(Sym) *symbol = NULL;
#ifdef __GLIBC__ /* which CUPTI needs too */
    dladdr1(address, &(Dl_info){0}, (void **)&symbol, RTLD_DL_SYMENT);
#endif
    return symbol == NULL ? 0 : symbol->st_size;
}

static bool guard(void *address) {
    if (size_of_function(address) < sizeof(Jump))
        return false;
    pthread_mutex_lock(&lock);
    guarded[guarded_count].address = address;
    memcpy(&guarded[guarded_count].original, address, sizeof(Jump));
    bool is_guarded = subscriber != NULL && write_code(address, &(Jump)JUMP(address, (void *)step_aside));
    guarded_count += is_guarded;
    pthread_mutex_unlock(&lock);
    return is_guarded;
}

static uint32_t version_of(void *library) {
    int (*get_version)(uint32_t *) = (int (*)(uint32_t *))dlsym(library, "cuptiGetVersion");
    uint32_t version = 0;
    return get_version != NULL && get_version(&version) == 0 ? version : 0;
}

/* Some profilers bring a copy of CUPTI of their own. The driver serves the first copy that has subscribed,
 * and refuses every other for good, also after cuptiFinalize. So they get ours, unless theirs is newer. */
static void *choose_copy(void *library, const char *name) {
    if (library == cupti || strncmp(name, "cupti", strlen("cupti")) != 0 || dlsym(cupti, name) == NULL)
        return library;
    uint32_t theirs = version_of(library);
    return theirs != 0 && theirs <= version_of(cupti) ? cupti : library;
}

FUNCTION(hold_subscription) {
    unsigned long long library, handle;
    if (!PyArg_ParseTuple(arguments, "KK", &library, &handle))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    cupti = (void *)library;
    unsubscribe = (int (*)(void *))dlsym(cupti, "cuptiUnsubscribe");
    taker = 0;
    subscriber = (void *)handle;
    interpose_steer_dlsym(choose_copy);
    for (size_t index = 0; index < Py_ARRAY_LENGTH(NAMES); index++) {
        void *entrance = dlsym(cupti, NAMES[index]);
        if (entrance != NULL && !guard(entrance))
            give_up(0);
    }
    dlerror(); /* A name that an older CUPTI lacks is no error of the next caller's. */
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

FUNCTION(end_subscription) {
    Py_BEGIN_ALLOW_THREADS
    give_up(0);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

FUNCTION(has_subscription) { return PyBool_FromLong(subscriber != NULL); }
FUNCTION(subscription_taker) { return PyLong_FromUnsignedLongLong(taker); }

PyMethodDef subscription_functions[] = {
    METHOD(hold_subscription, METH_VARARGS),
    METHOD(end_subscription, METH_NOARGS),
    METHOD(has_subscription, METH_NOARGS),
    METHOD(subscription_taker, METH_NOARGS),
    {0},
};
