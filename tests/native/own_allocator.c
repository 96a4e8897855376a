/* A library that is loaded with RTLD_DEEPBIND. Its constructor binds malloc, and leaves free to be bound. */
#include <stdlib.h>

static char arena[256];
static void *early;
static int frees;

void *malloc(size_t size) { return size <= 128 ? arena + 128 : NULL; }
void free(void *block) { frees += block == arena + 128; }

__attribute__((constructor)) static void begin(void) { early = malloc(100); }

int free_early_block(void) {
    free(early);
    return frees;
}
