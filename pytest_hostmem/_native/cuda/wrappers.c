#include "wrappers.h"

#include <string.h>

#include "../child_card.h"
#include "../following.h"

typedef enum {
    INIT,
    LOOK_UP,
    ALLOCATE,
    ALLOCATE_PITCHED,
    MAP,
    ALLOCATE_PINNED,
    REGISTER,
    FREE,
    UNMAP,
    MAKE_WORKSPACE,
} Shape;

/* `version` is that in cudaTypedefs.h, and `suffix` makes the name under which the driver exports it. */
static const struct Known {
    const char *name, *suffix;
    uintptr_t version;
    Shape shape;
} KNOWN[] = {
    {"cuInit", "", 2000, INIT},
    {"cuGetProcAddress", "", 11030, LOOK_UP},
    {"cuGetProcAddress", "_v2", 12000, LOOK_UP},
    {"cuMemAlloc", "_v2", 3020, ALLOCATE},
    {"cuMemAllocManaged", "", 6000, ALLOCATE},
    {"cuMemAllocAsync", "", 11020, ALLOCATE},
    {"cuMemAllocAsync", "_ptsz", 11020, ALLOCATE},
    {"cuMemAllocFromPoolAsync", "", 11020, ALLOCATE},
    {"cuMemAllocFromPoolAsync", "_ptsz", 11020, ALLOCATE},
    {"cuMemAllocPitch", "_v2", 3020, ALLOCATE_PITCHED},
    {"cuMemMap", "", 10020, MAP},
    {"cuMemHostAlloc", "", 2020, ALLOCATE_PINNED},
    {"cuMemAllocHost", "_v2", 3020, ALLOCATE_PINNED},
    {"cuMemHostRegister", "_v2", 6050, REGISTER},
    {"cuMemFree", "_v2", 3020, FREE},
    {"cuMemFreeAsync", "", 11020, FREE},
    {"cuMemFreeAsync", "_ptsz", 11020, FREE},
    {"cuMemFreeHost", "", 2000, FREE},
    {"cuMemHostUnregister", "", 4000, FREE},
    {"cuMemUnmap", "", 10020, UNMAP},
    {"_ZN2at4cuda24getCurrentCUDABlasHandleE", "v", 0, MAKE_WORKSPACE},
    {"_ZN2at4cuda24getCurrentCUDABlasHandleE", "b", 0, MAKE_WORKSPACE},
    {"_ZN2at4cuda22getCUDABlasLtWorkspaceE", "v", 0, MAKE_WORKSPACE},
    {0},
};

/* What these take for themselves is warm-up. Each has a CUDA runtime of its own linked in. */
static const char *const VENDORS[] = {
    "/libcublas", "/libcudnn",    "/libcufft", "/libcusolver", "/libcusparse",
    "/libcurand", "/libcutensor", "/libnccl",  "/libcupti",    "/libcuda.so",
    NULL};
/* JAX takes most of the card at once, and tells nobody how much of it is in use. */
static const char *const HIDDEN_POOLS[] = {"/xla_cuda_plugin", "/libtensorflow", NULL};

/* None takes more than five arguments, and all pass them in registers for integers. */
typedef uintptr_t Function(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);

static struct Slot {
    Function *_Atomic original;
    _Atomic Shape shape;
} slots[64];

static void *wrapper_of(void *function, Shape shape);

/* A version that we do not know may take other arguments, and is left alone. */
static void wrap_answer(Function *look_up, const char *name, void **answer, uintptr_t flags) {
    for (const struct Known *known = KNOWN; known->name != NULL; known++) {
        void *ours = NULL;
        if (strcmp(known->name, name) == 0 &&
            (int)look_up((uintptr_t)name, (uintptr_t)&ours, known->version, flags, 0) == 0 &&
            ours == *answer) {
            *answer = wrapper_of(ours, known->shape);
            return;
        }
    }
}

static uintptr_t written_to(uintptr_t parameter) { return *(const uintptr_t *)parameter; }

static uintptr_t call(struct Slot *slot, uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e) {
    Shape shape = slot->shape;
    switch (shape) { /* a freed address can be another thread's at once */
    case FREE: child_card_freed(a); break;
    case UNMAP: child_card_unmapped(a, b); break;
    case MAKE_WORKSPACE: child_card_expect_workspace(true); break;
    default: break;
    }
    uintptr_t result = slot->original(a, b, c, d, e);
    if (shape == MAKE_WORKSPACE)
        child_card_expect_workspace(false);
    if ((int)result != 0)
        return result;
    switch (shape) {
    case INIT: child_card_start(); break;
    case LOOK_UP: wrap_answer(slot->original, (const char *)a, (void **)b, d); break;
    case ALLOCATE: child_card_allocated(ON_THE_CARD, written_to(a), b); break;
    case ALLOCATE_PITCHED: child_card_allocated(ON_THE_CARD, written_to(a), written_to(b) * d); break;
    case MAP: child_card_allocated(ON_THE_CARD, a, b); break;
    case ALLOCATE_PINNED: child_card_allocated(PINNED_ON_THE_HOST, written_to(a), b); break;
    case REGISTER: child_card_allocated(PINNED_ON_THE_HOST, a, b); break;
    default: break;
    }
    return result;
}

/* C has no closures, so each slot has a function of its own. They are numbered in octal. */
/* clang-format off */
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define EACH_SLOT(X) \
    EIGHT(X, 00) EIGHT(X, 01) EIGHT(X, 02) EIGHT(X, 03) EIGHT(X, 04) EIGHT(X, 05) EIGHT(X, 06) EIGHT(X, 07)
#define WRAPPER(n) \
    static uintptr_t wrapper_##n(uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e) { \
        return call(&slots[n], a, b, c, d, e); \
    }
#define LISTED(n) wrapper_##n,
EACH_SLOT(WRAPPER)
static Function *const WRAPPERS[] = {EACH_SLOT(LISTED)};
/* clang-format on */

static void *wrapper_of(void *function, Shape shape) {
    for (size_t index = 0; function != NULL && index < sizeof slots / sizeof *slots; index++) {
        Function *found = NULL;
        if (function == (void *)WRAPPERS[index])
            return function;
        if (atomic_compare_exchange_strong(&slots[index].original, &found, (Function *)function) ||
            found == (Function *)function) {
            slots[index].shape = shape;
            return (void *)WRAPPERS[index];
        }
    }
    if (function != NULL)
        child_card_give_up();
    return function;
}

static bool is_among(const char *path, const char *const *names) {
    while (*names != NULL && strstr(path, *names) == NULL)
        names++;
    return *names != NULL;
}

void *wrappers_choose(const char *name, void *function, const char *asker) {
    if (!following_is_on || (strncmp(name, "cu", 2) != 0 && strncmp(name, "_ZN2at4cuda2", 12) != 0))
        return function;
    for (const struct Known *known = KNOWN; known->name != NULL; known++) {
        size_t length = strlen(known->name);
        if (strncmp(name, known->name, length) != 0 || strcmp(name + length, known->suffix) != 0)
            continue;
        if (is_among(asker, HIDDEN_POOLS))
            child_card_give_up();
        else if (!is_among(asker, VENDORS))
            return wrapper_of(function, known->shape);
    }
    return function;
}
