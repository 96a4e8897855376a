/* Reaches the driver as CUDA's runtime does, or with -DLINKED as a library that is linked to it. */
#include <dlfcn.h>
#include <stdint.h>

typedef int Allocate(uint64_t *address, uint64_t size);

#ifdef LINKED
int cuInit(unsigned flags);
Allocate cuMemAlloc_v2;

uint64_t allocate(uint64_t size) {
    uint64_t address;
    cuInit(0);
    cuMemAlloc_v2(&address, size);
    return address;
}
#else
static void *find(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *function;
    int (*look_up)(const char *, void **, int, uint64_t, int *) = dlsym(driver, "cuGetProcAddress_v2");
    look_up(name, &function, 13000, 0, 0);
    return function;
}

static uint64_t take(const char *name, uint64_t size) {
    uint64_t address;
    ((int (*)(unsigned))find("cuInit"))(0);
    ((Allocate *)find(name))(&address, size);
    return address;
}

uint64_t allocate(uint64_t size) { return take("cuMemAlloc", size); }
uint64_t pin(uint64_t size) { return take("cuMemHostAlloc", size); }
int release(uint64_t address) { return ((int (*)(uint64_t))find("cuMemFree"))(address); }

/* torch makes cuBLAS's workspace inside this function. */
void get_handle(void (*make)(void)) __asm__("_ZN2at4cuda24getCurrentCUDABlasHandleEv");
void get_handle(void (*make)(void)) { make(); }
void multiply(void (*make)(void)) { get_handle(make); }
#endif
