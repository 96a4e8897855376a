/* The names of native functions. These read files and wait for the loader, so hold no lock. */
#ifndef HOSTMEM_SYMBOLS_H
#define HOSTMEM_SYMBOLS_H

#include "buffer.h"

typedef struct {
    uintptr_t start, end, base;
    char path[4096];
} LoadedLibrary;

bool symbols_library_at(uintptr_t address, LoadedLibrary *library);

/* `offsets` are functions' starts from the library's base, in ascending order. Appends a name for each, ended
 * by a NUL and empty where the file has none. Unlike dladdr it knows static functions, and it keeps nothing
 * of a large table. */
bool symbols_name(const char *path, const uint64_t *offsets, size_t count, Buffer *names);

/* Where the functions with these names are, in the library that has the address `inside`. NULL for one that
 * its file does not list. It reads the names of all its symbols. */
void symbols_find(const void *inside, const char *const *names, void **functions, size_t count);

#endif
