/* The whole stack that a block is charged to. Hold the table lock, except for `origin_set_region`. */
#ifndef HOSTMEM_ORIGIN_H
#define HOSTMEM_ORIGIN_H

#include "frames.h"

/* The calling thread runs the tests. */
void origin_adopt_thread(void);
bool origin_is_test_thread(void);
/* While it runs our code, the test stays at its line. Returns what was so before. Other threads change
 * nothing. */
bool origin_interrupt_test(bool is_interrupted);
void origin_set_region(uint32_t region);

/* `native` may be NULL. With `is_exact`, the test's running line is read anew, and not reused for a
 * millisecond. */
uint64_t origin_of_caller(const NativeStack *native, bool is_exact);
uint64_t origin_of_sample(const NativeStack *native);
uint64_t origin_of_test(void);

#endif
