/* Has the frameworks' pools tell the ledger of their blocks. torch's pools on a card do so through hooks.c.
 */
#ifndef HOSTMEM_FRAMEWORKS_H
#define HOSTMEM_FRAMEWORKS_H

/* A framework is hooked as its library is first asked for a function, and so before it has a block. */
void frameworks_note_found(const char *name, void *found);

/* For those that are loaded already. The second needs the GIL, and is in cupy.c. */
void frameworks_hook_torch(void);
void frameworks_hook_cupy(void);

#endif
