/* Two things that glibc's loader has no interface for: trying its lock, and asking how it would bind a call.
 */
#ifndef HOSTMEM_LOADER_H
#define HOSTMEM_LOADER_H

#include "library.h"

/* Finds both in the loader's data, by what they hold and not by offset. It waits for the loader. */
bool loader_start(void);

/* The lock of dl_iterate_phdr. Its holder may run Python, as threadpoolctl's does, and so wait for the GIL or
 * for any lock that a caller of malloc holds. Without `may_wait` this fails at once unless the holder is our
 * own code. It is recursive, so dl_iterate_phdr does not wait afterwards. Pass the gate first. */
bool loader_lock(bool may_wait);
void loader_unlock(void);

/* What the library's first call of this symbol would be bound to, or NULL if that is not known. Hold the
 * lock. */
void *loader_choice(const Library *library, size_t symbol);

#endif
