/* The tree of objects that a walk has met, and the paths in it from a root to each claimed block. */
#ifndef HOSTMEM_PATHS_H
#define HOSTMEM_PATHS_H

#include "module.h"

#include "targets.h"

typedef struct __attribute__((packed, aligned(4))) {
    PyObject *object;
    uint32_t parent : 30; /* nodes are numbered from 1; 0 for a root */
    uint32_t is_extension : 1;
    uint32_t has_one_path : 1;
} Node;

/* For each claim `None`, or its objects from the root on, its hops, and how many at the end have one path. */
PyObject *paths_to_claims(const Buffer *nodes, const Targets *targets);

#endif
