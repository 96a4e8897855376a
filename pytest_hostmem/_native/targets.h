/* The blocks that a holder search looks for, and the native pointers that lead to them. */
#ifndef HOSTMEM_TARGETS_H
#define HOSTMEM_TARGETS_H

#include "autograd.h"

enum { GRANULE_BITS = 15, FILTER_WORDS = 4096 };

/* This near to an object, a pointer into the middle of a block is followed too: protobuf's lead into its
 * arenas. */
enum { CLOSE = 2 };

typedef struct {
    uint32_t owner; /* the search's number of a Python object; 0 until it is found */
    uint32_t hops;  /* through native memory, from that object */
} Claim;

typedef struct {
    uintptr_t pointer;
    uint32_t owner, hops;
    uint32_t buckets; /* of the hash table that it may point into, or 0 */
    uint32_t reach;   /* inside torch's objects the most hops, whatever the tier allows; or 0 */
} Pending;

typedef struct {
    Buffer items; /* each is a Pending */
    size_t next, end_of_round;
} Line;

typedef struct {
    size_t count, unclaimed;
    Buffer ranges, claims;
    uint64_t filter[FILTER_WORDS];
    int64_t work_left;

    /* For following pointers. */
    HeapReader heap;
    bool is_glibc;
    size_t (*size_as_object)(void *context, Pending *from, const uintptr_t *head); /* see walk.c */
    void *context;
    Line near, far; /* a far pointer may lead to the whole heap, so it waits for all near ones */
    Map followed;
    Autograd autograd;
    Map nodes; /* those of autograd graphs that have an owner */
} Targets;

/* `hidden` are `count` ranges in the order of their addresses, which have all bits inverted. Plain ones would
 * stay behind in the heap, where a stale pointer could lead a search to them. */
bool targets_prepare(Targets *targets, const Range *hidden);
void targets_release(Targets *targets);

/* The unclaimed target that the address lies in, or NULL. */
Claim *targets_hit(Targets *targets, uintptr_t address);
bool targets_is_believed(Targets *targets, const Claim *claim, uintptr_t pointer);
void targets_claim(Targets *targets, Claim *claim, uint32_t owner, uint32_t hops);

void targets_avoid(Targets *targets, const void *block); /* no pointer to it is followed */

/* These queue a word of an extension's object, a hash table that its words may describe, and all the pointers
 * in a library's globals. */
void targets_queue_pointer(Targets *targets, uintptr_t pointer, uint32_t owner, uint32_t hops);
void targets_queue_table(Targets *targets, const uintptr_t pair[2], uint32_t owner, uint32_t hops);
void targets_read_range(Targets *targets, Range range, uint32_t owner);

/* Follows all that are queued, the nearest first. Returns whether it came to their end. */
bool targets_follow_pointers(Targets *targets, uint32_t most_hops);

#endif
