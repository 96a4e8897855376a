#ifndef HOSTMEM_GIL_H
#define HOSTMEM_GIL_H

/* While the count stands still, no other thread has run any Python. NULL where it is not known. */
const volatile unsigned long *gil_switch_counter(void);

#endif
