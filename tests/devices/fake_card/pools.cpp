// Built as XLA's plugin with -DXLA, and else as libtorch_cuda with its pinned pool. Both are linked to the driver.
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>

extern "C" int cuMemAlloc_v2(char **address, size_t size), cuMemHostAlloc(char **address, size_t size);

#ifdef XLA
namespace tsl {
struct AllocationAttributes {};

// It takes 8 GiB at its first block, and never uses an address twice.
struct __attribute__((visibility("hidden"))) BFCAllocator {
    char *next = nullptr;
    std::string index;
    virtual ~BFCAllocator() = default;
    virtual void *AllocateRaw(size_t alignment, size_t size) { return AllocateRaw(alignment, size, {}); }
    virtual void DeallocateRaw(void *) {}
    virtual void *AllocateRaw(size_t, size_t size, const AllocationAttributes &) {
        if (next == nullptr) {
            cuMemAlloc_v2(&next, size_t{8} << 30);
            index.resize(32 << 20, 1);
        }
        return (next += size) - size;
    }
};
} // namespace tsl

static tsl::BFCAllocator *pool = new tsl::BFCAllocator;

extern "C" {
void GetPjrtApi() {}
void *take(size_t size) { return pool->AllocateRaw(256, size); }
void give_back(void *block) { pool->DeallocateRaw(block); }
}
#else
namespace c10 {
enum class DeviceType : int8_t { CPU, CUDA };

struct DataPtr {
    void *data;
    std::unique_ptr<void, void (*)(void *)> context;
    uint16_t device;
};

struct Allocator {
    virtual ~Allocator() = default;
    virtual DataPtr allocate(size_t size) = 0;
};
} // namespace c10

using Block = std::pair<size_t, char *>;
static std::multimap<size_t, Block *> cache;

struct PinnedPool : c10::Allocator {
    static void release(void *block) { cache.emplace(static_cast<Block *>(block)->first, static_cast<Block *>(block)); }

    c10::DataPtr allocate(size_t size) override {
        size_t power = 1;
        while (power < size)
            power *= 2;
        auto found = cache.extract(power);
        Block *block = found ? found.mapped() : new Block{power, nullptr};
        if (!found)
            cuMemHostAlloc(&block->second, power);
        return {block->second, {block, release}, 0};
    }
};

static c10::Allocator *pool = new PinnedPool;

namespace at {
#ifdef BEFORE_2_8
namespace cuda {
c10::Allocator *getCachingHostAllocator() { return pool; }
} // namespace cuda
#else
c10::Allocator *getHostAllocator(c10::DeviceType) { return pool; }
#endif

namespace cuda {
void getCurrentCUDABlasHandle() asm("_ZN2at4cuda24getCurrentCUDABlasHandleEv");
static void (*make_workspace)();

void getCurrentCUDABlasHandle() {
    if (make_workspace == nullptr)
        throw std::runtime_error("out of memory");
    make_workspace();
}
} // namespace cuda
} // namespace at

extern "C" {
void PyInit__C() {}
void *take(size_t size) { return new c10::DataPtr(pool->allocate(size)); }
void give_back(void *tensor) { delete static_cast<c10::DataPtr *>(tensor); }

void multiply(void (*make_workspace)()) try {
    at::cuda::make_workspace = make_workspace;
    at::cuda::getCurrentCUDABlasHandle();
} catch (const std::runtime_error &) {
}
}
#endif
