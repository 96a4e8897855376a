#include "stacks.h"

#include <string.h>

#include "map.h"

enum { COLLECTED_FROM = 4 * MiB, MOST_BYTES = 48 * MiB };
/* A flood of small blocks must not cost the large their lines. */
enum { KEPT_FROM_SAMPLES = 8 * MiB };

/* Each entry is its size and then its content, padded to whole words. */
typedef struct {
    Buffer entries;
    Map by_key;
} Table;

static Table table, older;
static size_t left_by_collection;

static const void *find(const Table *in, uint64_t key, size_t *size) {
    uint32_t word = key == 0 ? 0 : map_get(&in->by_key, key);
    if (word == 0)
        return NULL;
    const uint64_t *content = ITEMS(in->entries, uint64_t) + word;
    if (size != NULL)
        *size = content[-1];
    return content;
}

static void *add(uint64_t key, size_t size) {
    size_t padded = sizeof(uint64_t) + (size + 7) / 8 * 8;
    uint64_t *entry = table.entries.used < MOST_BYTES ? buffer_extend(&table.entries, padded) : NULL;
    if (entry == NULL || !map_put(&table.by_key, key, (uint32_t)(entry + 1 - ITEMS(table.entries, uint64_t))))
        return NULL;
    *entry = size;
    return entry + 1;
}

static bool add_copy(uint64_t key, const void *content, size_t size) {
    void *room = add(key, size);
    return room != NULL && memcpy(room, content, size);
}

const Frame *stacks_frame(uint64_t key, size_t *size) { return find(&table, key, size); }
const Stack *stacks_stack(uint64_t key, size_t *size) { return find(&table, key, size); }
bool stacks_add_frame(uint64_t key, const Frame *frame, size_t size) { return add_copy(key, frame, size); }

bool stacks_is_import(uint64_t key) {
    const Stack *stack = stacks_stack(key, NULL);
    for (size_t index = 0; stack != NULL && index < stack->python; index++) {
        const Frame *frame = stacks_frame(ENTRIES_OF(stack)[index], NULL);
        if (frame != NULL && strcmp(strchr(frame->text, '\0') + 1, "_find_and_load") == 0)
            return true;
    }
    return false;
}

uint64_t stacks_add(Stack head, const uint64_t *python, const uint64_t *native, bool is_sample) {
    uint64_t key = mix(mix(head.running, head.region), head.python + 1u);
    for (size_t index = 0; index < head.python; index++)
        key = mix(key, python[index]);
    for (size_t index = 0; index < head.native; index++)
        key = mix(key, native[index]);
    key |= 1;
    if (find(&table, key, NULL) != NULL)
        return key;
    if (is_sample && table.entries.used >= MOST_BYTES - KEPT_FROM_SAMPLES)
        return 0;
    Stack *stack = add(key, sizeof head + (size_t)(head.python + head.native) * sizeof key);
    if (stack == NULL)
        return 0;
    *stack = head;
    for (size_t index = 0; index < (size_t)head.python + head.native; index++)
        ENTRIES_OF(stack)[index] = index < head.python ? python[index] : native[index - head.python];
    return key;
}

/* Gives the entry if it had not been moved yet. */
static const void *move_over(uint64_t key) {
    size_t size;
    const void *content = find(&older, key, &size);
    return content != NULL && find(&table, key, NULL) == NULL && add_copy(key, content, size) ? content
                                                                                              : NULL;
}

void stacks_keep(uint64_t key) {
    const Stack *stack = move_over(key);
    if (stack == NULL)
        return;
    for (size_t index = 0; index < stack->python; index++)
        move_over(ENTRIES_OF(stack)[index]);
    stacks_keep(stack->running);
}

void stacks_collect(void (*keep_all)(void)) {
    if (table.entries.used < left_by_collection + COLLECTED_FROM)
        return;
    older = table;
    table = (Table){0};
    keep_all();
    buffer_release(&older.entries);
    map_release(&older.by_key);
    left_by_collection = table.entries.used;
}

void stacks_forget_all(void) {
    table = (Table){0};
    left_by_collection = 0;
}
