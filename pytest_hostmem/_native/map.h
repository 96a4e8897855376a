/* A hash table from a key that is not 0 to a number that is not 0. */
#ifndef HOSTMEM_MAP_H
#define HOSTMEM_MAP_H

#include "buffer.h"

typedef struct {
    Buffer slots;
    size_t count;
} Map;

uint32_t map_get(const Map *map, uint64_t key); /* 0 if it is missing */
bool map_put(Map *map, uint64_t key, uint32_t value);
void map_remove(Map *map, uint64_t key);
void map_clear(Map *map);
void map_release(Map *map);

#endif
