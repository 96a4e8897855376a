// A small C++ training runtime and a communication library, each with a fault that Python cannot see.
#include <cuda.h>
#include <cuda_runtime.h>

#include <cmath>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

void check(int result) {
    if (result != 0) throw std::runtime_error("CUDA error " + std::to_string(result));
}

constexpr int BLOCKS = 1024, THREADS = 256;
__device__ double sum_of_squares;

__global__ void add_squares(const float *values, size_t count) {
    double sum = 0;
    for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += BLOCKS * THREADS)
        sum += values[i] * values[i];
    atomicAdd(&sum_of_squares, sum);
}

__global__ void descend(float *weights, const float *gradients, size_t count, float rate) {
    for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += BLOCKS * THREADS)
        weights[i] -= rate * gradients[i];
}

double norm_on_host(const float *gradients, size_t count) {
    std::vector<float> copy(count);  // the fault: every gradient goes to pageable memory, for one number
    check(cudaMemcpy(copy.data(), gradients, count * sizeof(float), cudaMemcpyDeviceToHost));
    double sum = 0;
    for (float value : copy) sum += value * value;
    return std::sqrt(sum);
}

double norm_on_device(const float *gradients, size_t count) {
    double sum = 0;
    check(cudaMemcpyToSymbol(sum_of_squares, &sum, sizeof sum));
    add_squares<<<BLOCKS, THREADS>>>(gradients, count);
    check(cudaMemcpyFromSymbol(&sum, sum_of_squares, sizeof sum));
    return std::sqrt(sum);
}

std::map<CUdeviceptr, CUmemGenericAllocationHandle> buffers, registration_cache;

}  // namespace

// One step of gradient descent, with the gradients scaled to length 1.
extern "C" void optimizer_step(float *weights, const float *gradients, size_t count, bool on_device) {
    double norm = on_device ? norm_on_device(gradients, count) : norm_on_host(gradients, count);
    descend<<<BLOCKS, THREADS>>>(weights, gradients, count, 1 / norm);
    check(cudaDeviceSynchronize());
}

// `size` is a multiple of 2 MiB.
extern "C" CUdeviceptr buffer_allocate(size_t size) {
    check(cudaSetDevice(0));
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr buffer;
    check(cuMemAddressReserve(&buffer, size, 0, 0, 0));
    check(cuMemCreate(&buffers[buffer], size, &properties, 0));
    check(cuMemMap(buffer, size, 0, buffers[buffer], 0));
    check(cuMemSetAccess(buffer, size, &access, 1));
    return buffer;
}

extern "C" void buffer_free(CUdeviceptr buffer, size_t size) {
    check(cuMemUnmap(buffer, size));
    check(cuMemRelease(buffers.extract(buffer).mapped()));
    check(cuMemAddressFree(buffer, size));
}

// Registers the buffer on the way, and keeps the registration for the next send.
extern "C" void comm_send(CUdeviceptr buffer, size_t size) {
    check(cuMemRetainAllocationHandle(&registration_cache[buffer], reinterpret_cast<void *>(buffer)));
    check(cuMemsetD8(buffer, 0, size));  // stands for the transfer
    check(cuCtxSynchronize());
}

extern "C" void comm_deregister(CUdeviceptr buffer) {
    check(cuMemRelease(registration_cache.extract(buffer).mapped()));
}
