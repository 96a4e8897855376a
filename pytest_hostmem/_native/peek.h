/* Reads memory of this process that may be gone. */
#ifndef HOSTMEM_PEEK_H
#define HOSTMEM_PEEK_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "locks.h"

/* process_vm_readv would pin the page, and so copy one that a fork has left shared. */
static inline bool peek(void *to, uintptr_t from, size_t size) {
    struct iovec local = {(void *)from, size}, remote = {to, size};
    return syscall(SYS_process_vm_writev, locks_owner(), &local, 1L, &remote, 1L, 0L) == (long)size;
}

#endif
