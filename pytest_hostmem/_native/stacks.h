/* Interned frames and stacks. Hold the table lock.
 *
 * A key is a hash of the content, so it means the same for ever, and nothing here points into Python's
 * objects.
 */
#ifndef HOSTMEM_STACKS_H
#define HOSTMEM_STACKS_H

#include "buffer.h"

enum { MOST_PYTHON_FRAMES = 160, MOST_NATIVE_FRAMES = 20 };

/* The layouts are read by _host/stacks.py. */
typedef struct {
    int32_t line, end_line, column, end_column; /* -1 where Python does not say */
    int32_t first_line, offset;
    char text[]; /* the file's name and the function's, each ended by a NUL */
} Frame;

typedef struct {
    uint64_t running; /* for a stack of another thread than the test's: where the test was */
    uint32_t region;
    uint16_t python, native;
} Stack;

/* They follow it: keys of frames, then addresses of native functions; both the innermost first. */
#define ENTRIES_OF(stack) ((uint64_t *)((stack) + 1))

/* Both point into a table that the next addition may move. */
const Frame *stacks_frame(uint64_t key, size_t *size);
const Stack *stacks_stack(uint64_t key, size_t *size);

bool stacks_is_import(uint64_t key);

bool stacks_add_frame(uint64_t key, const Frame *frame, size_t size);
/* 0 when the table is full, which comes sooner for a sample. */
uint64_t stacks_add(Stack head, const uint64_t *python, const uint64_t *native, bool is_sample);

/* A table that has grown large is emptied of all stacks but those that `keep_all` passes to `stacks_keep`. */
void stacks_collect(void (*keep_all)(void));
void stacks_keep(uint64_t key);

void stacks_forget_all(void); /* in a forked child */

#endif
