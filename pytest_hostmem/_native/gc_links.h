/* How Python's collector lists the objects that it tracks. */
#ifndef HOSTMEM_GC_LINKS_H
#define HOSTMEM_GC_LINKS_H

#include <stdint.h>

/* In front of each such object. The low bits of `previous` are its flags, and some Pythons use those of
 * `next`. */
typedef struct Link {
    struct Link *next;
    uintptr_t previous;
} Link;

enum { LINK_FLAGS = 3 };

static inline uintptr_t without_flags(uintptr_t link) { return link & ~(uintptr_t)LINK_FLAGS; }

#endif
