/* Built as libc10, with torch's function for profilers, and with -DALLOCATOR as libc10_cuda, which calls it.
 */
#include <stddef.h>
#include <stdint.h>

void report(void *block, int64_t size, size_t allocated, size_t reserved,
            uint16_t device) __asm__("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE");

#ifdef ALLOCATOR
enum { CUDA_0 = 1 };

void moved(void *block, int64_t size, size_t allocated, size_t reserved) {
    report(block, size, allocated, reserved, CUDA_0);
}
#else
void report(void *block, int64_t size, size_t allocated, size_t reserved, uint16_t device) {}
void PyInit_another(void) {}
#endif
