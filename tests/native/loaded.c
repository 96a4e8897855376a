/* A library that is loaded after the tracker has started. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static void (*const release)(void *) = free;
void (*volatile through_a_pointer)(void *) = release;

void *take(size_t size) { return memset(malloc(size), 1, size); }
void give_back(void *block) { through_a_pointer(block); }
void *load_by_runpath(const char *name) { return dlopen(name, RTLD_LAZY); }
