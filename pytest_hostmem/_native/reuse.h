/* A loop gets from malloc the memory that it has just freed. Those pages are still resident, which spares
 * asking the kernel about each block. Hold the table lock.
 *
 * glibc gives pages back where no hook sees it. But to hand them out again it writes a header to a fresh
 * page, so what a thread knows ends at its next page fault.
 */
#ifndef HOSTMEM_REUSE_H
#define HOSTMEM_REUSE_H

#include "blocks.h"

void reuse_note_freed(const Block *block);
bool reuse_covers(const Block *block); /* whether all of a new block is resident */
bool reuse_has_faulted(void);          /* this thread, since it last asked */

#endif
