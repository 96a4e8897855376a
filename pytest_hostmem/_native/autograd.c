/* The members that are read come first in their classes. Their places differ between releases of torch, and
 * so each is the first that has the right shape. */
#include "autograd.h"

#include <string.h>

enum { MOST_BASES = 6, LONGEST_NAME = 40 };
enum { WORDS_TO_META = 5, WORDS_TO_NODE = 8, WORDS_TO_EDGES = 20 };

static const char *const NAMES[] = {
    [TENSOR_IMPL] = "N3c1010TensorImplE",
    [AUTOGRAD_META] = "N5torch8autograd12AutogradMetaE",
    [AUTOGRAD_NODE] = "N5torch8autograd4NodeE",
};

/* Any other address may be a device's, where even reading has effects. */
static bool read_library(Autograd *autograd, void *to, uintptr_t from, size_t size) {
    return range_with(autograd->libraries, autograd->count, from) != NULL &&
           range_with(autograd->libraries, autograd->count, from + size - 1) != NULL &&
           heap_read(autograd->heap, to, from, size);
}

/* The word before the table points to the class's description, as the Itanium ABI has it. */
static TorchClass class_with(Autograd *autograd, uintptr_t table) {
    struct {
        uintptr_t kind, name, base;
    } described;
    char name[LONGEST_NAME];
    if (!read_library(autograd, &described.base, table - sizeof table, sizeof table))
        return NOT_OF_TORCH;
    for (int level = 0; level < MOST_BASES; level++) {
        if (!read_library(autograd, &described, described.base, sizeof described) ||
            !read_library(autograd, name, described.name, sizeof name))
            break;
        for (TorchClass each = TENSOR_IMPL; each <= AUTOGRAD_NODE; each++)
            if (strncmp(name, NAMES[each], sizeof name) == 0)
                return each;
    }
    return NOT_OF_TORCH;
}

TorchClass autograd_class_of(Autograd *autograd, uintptr_t object) {
    uintptr_t table;
    if (autograd->count == 0 || object % sizeof table != 0 || !heap_has(autograd->heap, object) ||
        !heap_read(autograd->heap, &table, object, sizeof table) ||
        range_with(autograd->libraries, autograd->count, table) == NULL)
        return NOT_OF_TORCH;
    TorchClass known = map_get(&autograd->classes, table);
    if (known == 0)
        map_put(&autograd->classes, table, known = class_with(autograd, table));
    return known;
}

static uintptr_t first_member(Autograd *autograd, uintptr_t object, size_t count, TorchClass wanted) {
    uintptr_t words[WORDS_TO_NODE];
    if (object == 0 || !heap_read(autograd->heap, words, object, count * sizeof *words))
        return 0;
    for (size_t index = 1; index < count; index++) {
        if (words[index] == object + (index + 2) * sizeof *words)
            index += 3; /* a short string, whose unused room has stale pointers */
        else if (autograd_class_of(autograd, words[index]) == wanted)
            return words[index];
    }
    return 0;
}

uintptr_t autograd_node_of(Autograd *autograd, uintptr_t tensor) {
    uintptr_t meta = first_member(autograd, tensor, WORDS_TO_META, AUTOGRAD_META);
    return first_member(autograd, meta, WORDS_TO_NODE, AUTOGRAD_NODE);
}

uintptr_t autograd_gradient_of(Autograd *autograd, uintptr_t tensor) {
    uintptr_t meta = first_member(autograd, tensor, WORDS_TO_META, AUTOGRAD_META);
    return first_member(autograd, meta, WORDS_TO_NODE, TENSOR_IMPL);
}

/* They are its first vector: a start, an end, and the end of the room. */
Range autograd_edges_of(Autograd *autograd, uintptr_t node) {
    uintptr_t words[WORDS_TO_EDGES];
    if (!heap_read(autograd->heap, words, node, sizeof words))
        return (Range){0};
    for (const uintptr_t *at = words + 1; at + 2 < words + WORDS_TO_EDGES; at++) {
        const Range *heap = range_with(autograd->heap->heaps, autograd->heap->count, at[0]);
        if (heap != NULL && at[0] < at[1] && at[1] <= at[2] && at[2] - heap->address <= heap->size)
            return (Range){at[0], at[1] - at[0]};
    }
    return (Range){0};
}
