/* Stands between the libraries of a followed process and the few functions with which they get CUDA memory.
 *
 * The test's own process uses CUPTI for this. A child must not: CUPTI takes one subscriber, and a child
 * starts CUDA before anybody knows whether a budget will need it. A context's memory passes none of these
 * functions.
 */
#ifndef HOSTMEM_WRAPPERS_H
#define HOSTMEM_WRAPPERS_H

/* For `interpose_wrap`. */
void *wrappers_choose(const char *name, void *function, const char *asker);

#endif
