/* Stands between the libraries and the functions of driver.h, as the hooks stand before malloc.
 *
 * CUPTI could tell of the same calls, but it takes one subscriber and slows every launch. A context's memory
 * passes none of these functions.
 */
#ifndef HOSTMEM_WRAPPERS_H
#define HOSTMEM_WRAPPERS_H

#include <stdbool.h>

void wrappers_start(void);       /* for the libraries that ask for those functions from now on */
bool wrappers_are_running(void); /* in this thread, so that the ledger hears of the present call */

#endif
