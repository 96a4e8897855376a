/* Open addressing with linear probing. */
#include "map.h"

enum { FEWEST_SLOTS = 256 };

typedef struct __attribute__((packed, aligned(4))) {
    uint64_t key;
    uint32_t value;
} Slot;

static size_t mask_of(const Map *map) { return COUNT(map->slots, Slot) - 1; }

/* The key's slot, or the empty one where it belongs. */
static Slot *slot_of(const Map *map, uint64_t key) {
    Slot *slots = ITEMS(map->slots, Slot);
    size_t index = mix(0, key) & mask_of(map);
    while (slots[index].key != 0 && slots[index].key != key)
        index = (index + 1) & mask_of(map);
    return &slots[index];
}

uint32_t map_get(const Map *map, uint64_t key) { return map->count == 0 ? 0 : slot_of(map, key)->value; }

static bool grow(Map *map) {
    size_t slots = COUNT(map->slots, Slot);
    if (slots == 0)
        return buffer_extend(&map->slots, FEWEST_SLOTS * sizeof(Slot)) != NULL;
    Map larger = {.count = map->count};
    if (buffer_extend(&larger.slots, 2 * slots * sizeof(Slot)) == NULL)
        return false;
    for (const Slot *old = ITEMS(map->slots, Slot); slots-- > 0; old++)
        if (old->key != 0)
            *slot_of(&larger, old->key) = *old;
    buffer_release(&map->slots);
    *map = larger;
    return true;
}

bool map_put(Map *map, uint64_t key, uint32_t value) {
    if (3 * (map->count + 1) > 2 * COUNT(map->slots, Slot) && !grow(map))
        return false;
    Slot *slot = slot_of(map, key);
    map->count += slot->key == 0;
    *slot = (Slot){key, value};
    return true;
}

void map_remove(Map *map, uint64_t key) {
    if (map_get(map, key) == 0)
        return;
    Slot *slots = ITEMS(map->slots, Slot);
    size_t mask = mask_of(map), hole = (size_t)(slot_of(map, key) - slots);
    /* Later keys move back, unless that would put them before their own place. */
    for (size_t next = (hole + 1) & mask; slots[next].key != 0; next = (next + 1) & mask) {
        if (((next - mix(0, slots[next].key)) & mask) >= ((next - hole) & mask)) {
            slots[hole] = slots[next];
            hole = next;
        }
    }
    slots[hole] = (Slot){0};
    map->count--;
}

void map_clear(Map *map) { map->slots.used = map->count = 0; }

void map_release(Map *map) {
    buffer_release(&map->slots);
    map->count = 0;
}
