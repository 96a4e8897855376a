/* A descendant of the test's process records itself, and leaves its ledgers in files for that process.
 *
 * It has no thread, no signal handler and no lasting descriptor for this. The hooks write the files as memory
 * rises, so they are there however the process ends.
 */
#ifndef HOSTMEM_FOLLOWING_H
#define HOSTMEM_FOLLOWING_H

#include "blocks.h"

extern atomic_bool following_is_on;
extern atomic_bool following_unwinds;

/* Starts the tracker, until the next `tracker_reset`. The folder is that of the test's process. */
bool following_start(const char *folder, bool is_forked);
void following_name_role(const char *role);
void following_name_region(uint32_t region, const char *names, size_t size);
void following_finish(void);
/* Adds native frames to the stacks from now on. Only this process can name them, so they wait until it does.
 * Returns false where that is not safe. */
bool following_start_unwinding(void);
void following_note_jit(void); /* in any process, for those that it forks */

/* Starts new ledgers if another test has begun. Call it without the table lock. */
void following_keep_up(void);

/* Hold the table lock for these. */
void following_note_added(const Block *block);
void following_note_falling(const Block *block); /* once it is measured, and before it is taken out */
void following_note_fallen(const Block *block);  /* a copy, once it is taken out */
/* A file that outlives turns, mapped for writing. NULL if there can be none. */
void *following_share(const char *suffix, const void *content, size_t size);
void following_forget(bool is_intact);

#endif
