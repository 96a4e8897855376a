/* Where a thread is. Hold the table lock, except for `native_frames_unwind`. */
#ifndef HOSTMEM_FRAMES_H
#define HOSTMEM_FRAMES_H

#include "stacks.h"

/* python_frames.c. Both intern the frames, write at most MOST_PYTHON_FRAMES keys, and return how many. */
size_t python_frames_own(uint64_t *keys);
size_t python_frames_of(const void *thread_state, uint64_t *keys); /* while that thread runs on */
/* Whether this thread is in an import. With `is_direct`, nothing but importlib may run beneath that. */
bool python_frames_are_importing(bool is_direct);
void python_frames_forget(void); /* drops what `python_frames_of` remembers */
const void *python_thread_state(void);
uintptr_t python_eval_function(void);

/* native_frames.c */
typedef struct {
    uintptr_t caller; /* the hook's return address */
    uintptr_t frame;  /* the hook's own place on the stack */
} CallSite;
#define HERE ((CallSite){(uintptr_t)__builtin_return_address(0), (uintptr_t)__builtin_frame_address(0)})

typedef struct {
    size_t count;
    uint64_t functions[MOST_NATIVE_FRAMES];
    /* Where each return address lay, and what it was. While they are all still there, the stack is the same.
     */
    const uintptr_t *slots[MOST_NATIVE_FRAMES];
    uintptr_t returns[MOST_NATIVE_FRAMES];
} NativeStack;

/* Beyond a greenlet's first frame lies whatever others have written since, and the unwinder would crash on
 * it. */
void native_frames_note_greenlet(uintptr_t start, uintptr_t end); /* its library; needs no lock */
bool native_frames_know_greenlet(void);

/* A stack that may end early does so at a library that tells all, if only allocators lie beneath it. */
typedef enum { ORDINARY, ALLOCATES_FOR_OTHERS, TELLS_ALL } LibraryRole;
void native_frames_note_role(uintptr_t start, uintptr_t end, LibraryRole role);

/* The unwinder calls dl_iterate_phdr. A stack is then empty while a stranger holds the loader's lock. */
void native_frames_need_the_loader(void);

void native_frames_unwind(CallSite site, bool may_end_early, NativeStack *stack);
const NativeStack *native_frames_recall(CallSite site, size_t size);
void native_frames_remember(CallSite site, size_t size, const NativeStack *stack);

#endif
