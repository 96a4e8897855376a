// A CUDA library that knows nothing of Python or any framework. A failed call aborts the process.
#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

#define OK(call) ((call) == 0 ? (void)0 : (std::fprintf(stderr, "failed: %s\n", #call), std::abort()))

extern "C" {

void *device_alloc(size_t size) {
    void *block;
    OK(cudaMalloc(&block, size));
    return block;
}

void *pinned_alloc(size_t size) {
    void *block;
    OK(cudaHostAlloc(&block, size, cudaHostAllocDefault));
    return block;
}

void device_free(void *block) { OK(cudaFree(block)); }
void pinned_free(void *block) { OK(cudaFreeHost(block)); }
void host_register(void *block, size_t size) { OK(cudaHostRegister(block, size, cudaHostRegisterDefault)); }
void host_unregister(void *block) { OK(cudaHostUnregister(block)); }
void copy(void *to, void *from, size_t size) { OK(cudaMemcpy(to, from, size, cudaMemcpyDefault)); }
void copy_on_worker(void *to, void *from, size_t size) { std::thread(copy, to, from, size).join(); }

void copy_rows(void *to, void *from, size_t width, size_t rows) {
    OK(cudaMemcpy2D(to, width, from, 2 * width, width, rows, cudaMemcpyDeviceToHost));
}

void copy_cube(void *to, void *from, size_t edge) {
    cudaMemcpy3DParms cube = {};
    cube.srcPtr = make_cudaPitchedPtr(from, 2 * edge, edge, edge);
    cube.dstPtr = make_cudaPitchedPtr(to, edge, edge, edge);
    cube.extent = make_cudaExtent(edge, edge, edge);
    cube.kind = cudaMemcpyDeviceToHost;
    OK(cudaMemcpy3D(&cube));
}

// The driver's pool keeps the block until the next synchronisation.
void async_alloc_and_free(size_t size) {
    void *block;
    OK(cudaMallocAsync(&block, size, 0));
    OK(cudaFreeAsync(block, 0));
}

// Allocates and frees a block, but leaves a descriptor of it open.
int export_and_free(size_t size) {
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    CUmemGenericAllocationHandle handle;
    int descriptor;
    OK(cudaSetDevice(0));
    OK(cuMemCreate(&handle, size, &properties, 0));
    OK(cuMemExportToShareableHandle(&descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    OK(cuMemRelease(handle));
    return descriptor;
}
}
