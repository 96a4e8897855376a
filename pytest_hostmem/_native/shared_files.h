/* Files that are memory of their users, as those of torch's shared tensors are. */
#ifndef HOSTMEM_SHARED_FILES_H
#define HOSTMEM_SHARED_FILES_H

#include <stdbool.h>

/* Whether it is on a tmpfs, and is unlinked or counted by torch. _model/records.py tells the same by a name.
 */
bool file_ends_with_its_users(int descriptor);

#endif
