#include "symbols.h"

#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CHUNK = 2048, LONGEST_NAME = 2048, SIEVE = 4093 };

static int find_library(struct dl_phdr_info *info, size_t size, void *argument) {
    (void)size;
    LoadedLibrary *library = argument;
    uintptr_t wanted = library->start, start = UINTPTR_MAX, end = 0;
    for (const ElfW(Phdr) *header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum; header++) {
        uintptr_t from = info->dlpi_addr + header->p_vaddr;
        if (header->p_type == PT_LOAD) {
            start = from < start ? from : start;
            end = from + header->p_memsz > end ? from + header->p_memsz : end;
        }
    }
    if (wanted < start || wanted >= end)
        return 0;
    *library = (LoadedLibrary){start, end, info->dlpi_addr, ""};
    snprintf(library->path, sizeof library->path, "%s", info->dlpi_name);
    return 1;
}

bool symbols_library_at(uintptr_t address, LoadedLibrary *library) {
    library->start = address;
    return dl_iterate_phdr(find_library, library) != 0;
}

static bool read_at(int file, void *into, size_t size, uint64_t offset) {
    return pread(file, into, size, (off_t)offset) == (ssize_t)size;
}

/* The full table, or the exported symbols of a library that is stripped. */
static bool find_table(int file, ElfW(Shdr) *table, ElfW(Shdr) *texts) {
    ElfW(Ehdr) head;
    ElfW(Shdr) section;
    table->sh_type = SHT_NULL;
    if (!read_at(file, &head, sizeof head, 0) || memcmp(head.e_ident, ELFMAG, SELFMAG) != 0)
        return false;
    for (size_t index = 0; index < head.e_shnum && table->sh_type != SHT_SYMTAB; index++)
        if (read_at(file, &section, sizeof section, head.e_shoff + index * sizeof section) &&
            (section.sh_type == SHT_SYMTAB || section.sh_type == SHT_DYNSYM))
            *table = section;
    return table->sh_type != SHT_NULL &&
           read_at(file, texts, sizeof *texts, head.e_shoff + table->sh_link * sizeof section);
}

static int compare(const void *left, const void *right) {
    return (*(const uint64_t *)left > *(const uint64_t *)right) -
           (*(const uint64_t *)left < *(const uint64_t *)right);
}

static void match(int file, const ElfW(Shdr) *table, const uint64_t *offsets, size_t count, uint32_t *texts,
                  ElfW(Sym) *chunk) {
    bool may_be_wanted[SIEVE] = {0}; /* torch has half a million symbols, and a search for each adds up */
    for (size_t index = 0; index < count; index++)
        may_be_wanted[offsets[index] % SIEVE] = true;
    for (size_t done = 0, total = table->sh_size / sizeof *chunk; done < total; done += CHUNK) {
        size_t some = total - done < CHUNK ? total - done : CHUNK;
        if (!read_at(file, chunk, some * sizeof *chunk, table->sh_offset + done * sizeof *chunk))
            return;
        for (const ElfW(Sym) *symbol = chunk; symbol < chunk + some; symbol++) {
            if (!may_be_wanted[symbol->st_value % SIEVE] || ELF64_ST_TYPE(symbol->st_info) != STT_FUNC)
                continue;
            const uint64_t *found = bsearch(&symbol->st_value, offsets, count, sizeof *offsets, compare);
            if (found != NULL) /* global names come last, and win over their local aliases */
                texts[found - offsets] = symbol->st_name;
        }
    }
}

bool symbols_name(const char *path, const uint64_t *offsets, size_t count, Buffer *names) {
    Buffer texts = {0}, chunk = {0};
    ElfW(Shdr) table, strings;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    bool is_whole =
        buffer_extend(&texts, count * sizeof(uint32_t)) && buffer_extend(&chunk, CHUNK * sizeof(ElfW(Sym)));
    if (is_whole && file >= 0 && find_table(file, &table, &strings))
        match(file, &table, offsets, count, ITEMS(texts, uint32_t), ITEMS(chunk, ElfW(Sym)));
    for (size_t index = 0; is_whole && index < count; index++) {
        char name[LONGEST_NAME] = "";
        uint32_t start = ITEMS(texts, uint32_t)[index];
        if (start != 0 && pread(file, name, sizeof name - 1, (off_t)(strings.sh_offset + start)) < 0)
            name[0] = '\0';
        is_whole = buffer_append(names, name, strlen(name) + 1);
    }
    if (file >= 0)
        close(file);
    buffer_release(&texts);
    buffer_release(&chunk);
    return is_whole;
}

/* 0 if the table of names does not have it. */
static uint32_t start_of(int file, const ElfW(Shdr) *strings, const char *name, Buffer *chunk) {
    size_t length = strlen(name) + 1, step = chunk->used - length;
    for (uint64_t done = 0; done < strings->sh_size; done += step) {
        size_t some = strings->sh_size - done < chunk->used ? strings->sh_size - done : chunk->used;
        if (!read_at(file, chunk->bytes, some, strings->sh_offset + done))
            break;
        const char *found = memmem(chunk->bytes, some, name, length);
        if (found != NULL)
            return (uint32_t)(done + (uint64_t)(found - chunk->bytes));
    }
    return 0;
}

static uint64_t offset_of(int file, const ElfW(Shdr) *table, uint32_t name, ElfW(Sym) *chunk) {
    for (size_t done = 0, total = table->sh_size / sizeof *chunk; name != 0 && done < total; done += CHUNK) {
        size_t some = total - done < CHUNK ? total - done : CHUNK;
        if (!read_at(file, chunk, some * sizeof *chunk, table->sh_offset + done * sizeof *chunk))
            break;
        for (const ElfW(Sym) *symbol = chunk; symbol < chunk + some; symbol++)
            if (symbol->st_name == name && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC)
                return symbol->st_value;
    }
    return 0;
}

void symbols_find(const void *inside, const char *const *names, void **functions, size_t count) {
    LoadedLibrary library;
    Buffer chunk = {0};
    ElfW(Shdr) table, strings;
    int file =
        symbols_library_at((uintptr_t)inside, &library) ? open(library.path, O_RDONLY | O_CLOEXEC) : -1;
    bool is_readable =
        file >= 0 && find_table(file, &table, &strings) && buffer_extend(&chunk, CHUNK * sizeof(ElfW(Sym)));
    for (size_t index = 0; index < count; index++) {
        uint32_t name = is_readable ? start_of(file, &strings, names[index], &chunk) : 0;
        uint64_t offset = offset_of(file, &table, name, ITEMS(chunk, ElfW(Sym)));
        functions[index] = offset == 0 ? NULL : (void *)(library.base + offset);
    }
    if (file >= 0)
        close(file);
    buffer_release(&chunk);
}
