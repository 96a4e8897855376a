/* The tables of a loaded library, read from its memory. Hold the loader's lock, so that it stays loaded. */
#ifndef HOSTMEM_LIBRARY_H
#define HOSTMEM_LIBRARY_H

#include <link.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const struct dl_phdr_info *info;
    uintptr_t start, end, relro_start, relro_end;
    const ElfW(Dyn) *dynamic;
    const ElfW(Sym) *symbols;
    const char *names;
    const uint32_t *gnu_hash, *hash;
    const ElfW(Versym) *versions;
    const ElfW(Verdef) *defined_versions;
    const ElfW(Verneed) *needed_versions;
    struct {
        const ElfW(Rela) *first;
        size_t size;
    } tables[2];
} Library;

Library library_describe(const struct dl_phdr_info *info);

static inline bool library_contains(const Library *library, uintptr_t address) {
    return address >= library->start && address < library->end;
}

const char *library_version_of(const Library *library, size_t symbol); /* NULL if it has none */

/* NULL if it defines no such symbol. A missing version, on either side, matches any. */
void *library_definition(const Library *library, const char *name, const char *version);

#endif
