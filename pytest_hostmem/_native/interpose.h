/* Points other libraries' calls at our hooks, by rewriting the addresses that the loader gave them. */
#ifndef HOSTMEM_INTERPOSE_H
#define HOSTMEM_INTERPOSE_H

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    STANDARD,   /* the hook calls it by name, so that it gets whichever allocator or tracker is in use */
    ALLOCATORS, /* hooked only where the allocator defines it, and so does not go through malloc or free */
    ON_SIGHT,   /* defined in a library that is loaded later */
} Binding;

typedef struct {
    const char *name;
    Binding binding;
    void *hook;
    void *_Atomic original;
    void *const volatile *own_slot; /* for STANDARD: what our own call goes through */
} Hook;

extern Hook hooks[]; /* hooks.c. The first is malloc's, and the last has no name. */

const char *interpose_start(void); /* NULL, or why nothing can be hooked */

/* Patches the libraries that were loaded since the last time, and returns whether it could. It waits for a
 * dlopen in another thread, so hold no lock. `is_forced`: all of them again, on top of any other tracker;
 * only then does it wait for another thread's dl_iterate_phdr too. */
bool interpose_update(bool is_forced);
void interpose_stay_on_top(bool is_wanted);

/* As `interpose_start`, for the loader's functions, the ON_SIGHT hooks and `interpose_wrap` alone. */
const char *interpose_start_for_devices(void);

/* Puts `hook` in the place of a C++ method, in the tables of the library that has the address `inside`.
 * Returns whether there was such a place. */
bool interpose_virtual(const void *inside, void *function, void *hook);

/* From now on, dlsym looks in the library that `choose` gives for the one that its caller named. */
typedef void *(*ChooseLibrary)(void *library, const char *name);
void interpose_steer_dlsym(ChooseLibrary choose);

/* From now on, a library that asks dlsym for a function gets what `wrap` gives. So does one that is linked to
 * it, once it is patched. `asker` is that library's path. `on_found` hears of all that dlsym finds. */
typedef void *(*Wrap)(const char *name, void *function, const char *asker);
typedef void (*OnFound)(const char *name, void *found);
void interpose_wrap(Wrap wrap, OnFound on_found);

uint32_t interpose_loads(void); /* changes when dlopen is called */
bool interpose_is_intact(void); /* false once another tracker has taken our place */
bool interpose_has_rival(void); /* another tracker is running now */

/* Assembly, so that the loader still sees who called: it searches the caller's RUNPATH and scope. */
void hook_dlopen(void), hook_dlsym(void);

#endif
