#include "library.h"

#include <string.h>
#include <unistd.h>

enum { VERSION_INDEX = 0x7fff }; /* the top bit marks a version that is not the default */

Library library_describe(const struct dl_phdr_info *info) {
    Library library = {.info = info, .start = UINTPTR_MAX};
    uintptr_t page = (uintptr_t)getpagesize(), base = info->dlpi_addr;
    size_t relative = 0;
    for (const ElfW(Phdr) *header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum; header++) {
        uintptr_t start = base + header->p_vaddr, end = start + header->p_memsz;
        if (header->p_type == PT_LOAD) {
            library.start = start < library.start ? start : library.start;
            library.end = end > library.end ? end : library.end;
        } else if (header->p_type == PT_GNU_RELRO) { /* rounded as the loader does */
            library.relro_start = start / page * page;
            library.relro_end = end / page * page;
        } else if (header->p_type == PT_DYNAMIC) {
            library.dynamic = (const ElfW(Dyn) *)start;
        }
    }
    for (const ElfW(Dyn) *entry = library.dynamic; entry != NULL && entry->d_tag != DT_NULL; entry++) {
        uintptr_t value = entry->d_un.d_val;
        /* Not all are relocated. */
        void *address = (void *)(library_contains(&library, value) ? value : base + value);
        switch (entry->d_tag) {
        case DT_SYMTAB: library.symbols = address; break;
        case DT_STRTAB: library.names = address; break;
        case DT_GNU_HASH: library.gnu_hash = address; break;
        case DT_HASH: library.hash = address; break;
        case DT_VERSYM: library.versions = address; break;
        case DT_VERDEF: library.defined_versions = address; break;
        case DT_VERNEED: library.needed_versions = address; break;
        case DT_JMPREL: library.tables[0].first = address; break;
        case DT_PLTRELSZ: library.tables[0].size = value; break;
        case DT_RELA: library.tables[1].first = address; break;
        case DT_RELASZ: library.tables[1].size = value; break;
        case DT_RELACOUNT: relative = value; break;
        }
    }
    /* These are most of them, and name no symbol. */
    if (relative > 0 && relative * sizeof(ElfW(Rela)) <= library.tables[1].size) {
        library.tables[1].first += relative;
        library.tables[1].size -= relative * sizeof(ElfW(Rela));
    }
    return library;
}

/* The records of versions are chained by offsets, and 0 ends a chain. */
static const void *follow(const void *record, size_t offset) {
    return offset == 0 ? NULL : (const char *)record + offset;
}

const char *library_version_of(const Library *library, size_t symbol) {
    unsigned index = library->versions == NULL ? VER_NDX_GLOBAL : library->versions[symbol] & VERSION_INDEX;
    if (index <= VER_NDX_GLOBAL)
        return NULL;
    for (const ElfW(Verdef) *own = library->defined_versions; own != NULL; own = follow(own, own->vd_next))
        if (own->vd_ndx == index)
            return library->names + ((const ElfW(Verdaux) *)((const char *)own + own->vd_aux))->vda_name;
    for (const ElfW(Verneed) *file = library->needed_versions; file != NULL;
         file = follow(file, file->vn_next))
        for (const ElfW(Vernaux) *each = follow(file, file->vn_aux); each != NULL;
             each = follow(each, each->vna_next))
            if ((each->vna_other & VERSION_INDEX) == index)
                return library->names + each->vna_name;
    return NULL;
}

static bool defines(const Library *library, size_t index, const char *name, const char *version) {
    const ElfW(Sym) *symbol = &library->symbols[index];
    if (symbol->st_shndx == SHN_UNDEF || ELF64_ST_BIND(symbol->st_info) == STB_LOCAL ||
        strcmp(library->names + symbol->st_name, name) != 0)
        return false;
    const char *own = library_version_of(library, index);
    return version == NULL || own == NULL || strcmp(own, version) == 0;
}

/* The symbols that may have this name are those from `*first` up to the result. */
static size_t candidates(const Library *library, const char *name, size_t *first) {
    *first = 0;
    if (library->gnu_hash == NULL) /* the older table is rare, and gives the number of symbols */
        return library->hash == NULL ? 0 : library->hash[1];
    const struct {
        uint32_t buckets, first_symbol, filter_words, shift;
        ElfW(Addr) filter[];
    } *table = (const void *)library->gnu_hash;
    const uint32_t *buckets = (const uint32_t *)(table->filter + table->filter_words);
    uint32_t hash = 5381;
    for (; *name != '\0'; name++)
        hash = hash * 33 + (unsigned char)*name;
    if (table->buckets == 0 || (*first = buckets[hash % table->buckets]) == 0)
        return 0;
    size_t last = *first;
    while (!(buckets[table->buckets + last - table->first_symbol] & 1)) /* the low bit ends a chain */
        last++;
    return last + 1;
}

void *library_definition(const Library *library, const char *name, const char *version) {
    for (size_t index, end = candidates(library, name, &index); index < end; index++)
        if (defines(library, index, name, version))
            return (void *)(library->info->dlpi_addr + library->symbols[index].st_value);
    return NULL;
}
