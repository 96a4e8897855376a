/* Before Python 3.14 the collector lets go of a dict while all its values are such as text and arrays. If an
 * array of objects holds it, only native pointers lead there, so it is read like native memory. */
#ifndef HOSTMEM_UNTRACKED_DICT_H
#define HOSTMEM_UNTRACKED_DICT_H

#include "module.h"

#include "heap_reader.h"

/* The start of CPython's table of keys. Its index follows, and then its entries. */
typedef struct {
    Py_ssize_t references;
    uint8_t log2_size, log2_index_bytes, has_only_text_keys;
    uint32_t version;
    Py_ssize_t usable;
    size_t entries;
} DictKeys;

typedef struct {
    uintptr_t table; /* its own block */
    Range in_use;    /* the rest of that block has stale pointers */
} DictValues;

/* All is 0 if no such dict is there. */
static inline DictValues untracked_dict_values(HeapReader *heap, uintptr_t address) {
    const size_t word = sizeof address;
    struct {
        uintptr_t next_tracked, previous;
        PyDictObject body;
    } dict;
    DictKeys keys;
    if (PY_VERSION_HEX >= 0x030E0000 || !heap_read(heap, &dict, address - 2 * word, sizeof dict) ||
        dict.next_tracked != 0 || !heap_read(heap, &keys, (uintptr_t)dict.body.ma_keys, sizeof keys) ||
        keys.log2_index_bytes >= 64)
        return (DictValues){0};
    uintptr_t table = (uintptr_t)dict.body.ma_values;
    if (table != 0) /* an instance's dict shares its keys with the class */
        return (DictValues){table, {table + word * (PY_VERSION_HEX >= 0x030D0000), keys.entries * word}};
    table = (uintptr_t)dict.body.ma_keys;
    uintptr_t first = table + sizeof keys + ((size_t)1 << keys.log2_index_bytes);
    return (DictValues){table, {first, keys.entries * word * (keys.has_only_text_keys ? 2 : 3)}};
}

#endif
