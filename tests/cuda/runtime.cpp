// A mock of libcudart over the simulated driver, with what ONNX Runtime's CUDA provider needs.
//
// It keeps the runtime's documented order: a call with no stream goes to the legacy one, which does
// not wait for a non-blocking stream. No device code runs, so of the provider's own kernels it has
// only Neg for floats. A call with no context, for which the real one would take GPU 0, is a fault.
// So is a call to any function that is not here: simulator.py sees to that.
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "calls.hpp"

extern "C" {
int cuCtxGetCurrent(intptr_t*), cuCtxSetCurrent(intptr_t), cuCtxSynchronize();
int cuDeviceGetCount(int*), cuGetErrorName(int, const char**), cuStreamSynchronize(void*);
int cuEventCreate(void**, unsigned), cuEventRecord(void*, void*), cuEventSynchronize(void*);
int cuEventDestroy_v2(void*), cuStreamWaitEvent(void*, void*, unsigned);
int cuStreamCreate(void**, unsigned), cuStreamDestroy_v2(void*);
int cuMemAlloc_v2(void**, size_t), cuMemFree_v2(void*);
int cuMemcpy(void*, const void*, size_t), cuMemcpyAsync(void*, const void*, size_t, void*);
int cuLaunchHostFunc(void*, void (*)(void*), void*), simulated_fault(const char*);
float* simulated_memory(const float*, size_t);
}

namespace {

enum { kOk, kHostToDevice = 1, kDeviceToHost = 2, kBlockingSync = 1 };
constexpr size_t kPropertiesSize = 1008;  // Of cudaDeviceProp.

struct Dimensions {
  unsigned x, y, z;
};

std::mutex mutex;
auto& kernel_names = *new std::map<const void*, const char*>;
auto& pinned = *new std::map<const char*, size_t>;
thread_local void* launch_stream;

bool is_pageable(const void* host) {
  std::lock_guard lock(mutex);
  auto next = pinned.upper_bound(static_cast<const char*>(host));
  return next == pinned.begin() || (--next, host >= next->first + next->second);
}

}  // namespace

extern "C" {

int cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }
int cudaSetDevice(int gpu) { return cuCtxSetCurrent(gpu + 1); }
int cudaGetDevice(int* gpu) {
  intptr_t context;
  cuCtxGetCurrent(&context);
  return *gpu = context ? int(context - 1) : 0, kOk;
}
int cudaGetDeviceProperties(void* into, int) { return memset(into, 0, kPropertiesSize), kOk; }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = size_t(1) << 34, kOk; }
int cudaGetLastError() { return kOk; }
const char* cudaGetErrorString(int result) {
  const char* name;
  return cuGetErrorName(result, &name) ? "simulated" : name;
}
const char* cudaGetErrorName(int result) { return cudaGetErrorString(result); }

int cudaDeviceSynchronize() { return cuCtxSynchronize(); }
int cudaStreamCreateWithFlags(void** made, unsigned flags) { return cuStreamCreate(made, flags); }
int cudaStreamDestroy(void* stream) { return cuStreamDestroy_v2(stream); }
int cudaStreamSynchronize(void* stream) { return cuStreamSynchronize(stream); }
int cudaStreamWaitEvent(void* stream, void* event) { return cuStreamWaitEvent(stream, event, 0); }
int cudaEventCreateWithFlags(void** made) { return cuEventCreate(made, kBlockingSync); }
int cudaEventRecord(void* event, void* stream) { return cuEventRecord(event, stream); }
int cudaEventSynchronize(void* event) { return cuEventSynchronize(event); }
int cudaEventDestroy(void* event) { return cuEventDestroy_v2(event); }

int cudaMalloc(void** made, size_t size) { return cuMemAlloc_v2(made, size); }
int cudaFree(void* data) { return data ? cuCtxSynchronize() ?: cuMemFree_v2(data) : kOk; }
int cudaMallocHost(char** made, size_t size) {
  std::lock_guard lock(mutex);
  return pinned[*made = static_cast<char*>(aligned_alloc(256, (size / 256 + 1) * 256))] = size, kOk;
}
int cudaFreeHost(char* data) {
  std::lock_guard lock(mutex);
  return pinned.erase(data), free(data), kOk;
}

int cudaMemcpy(void* to, const void* from, size_t size) { return cuMemcpy(to, from, size); }

// Pageable memory has been read, or written, by the time that this returns.
int cudaMemcpyAsync(void* to, const char* from, size_t size, int direction, void* stream) {
  if (direction == kHostToDevice && is_pageable(from)) {
    void* staged = memcpy(malloc(size), from, size);
    return cuMemcpyAsync(to, staged, size, stream) ?: cuLaunchHostFunc(stream, free, staged);
  }
  const bool waits = direction == kDeviceToHost && is_pageable(to);
  return cuMemcpyAsync(to, from, size, stream) ?: waits ? cuStreamSynchronize(stream) : kOk;
}

// What nvcc's code calls to name a kernel, and then to launch it.
void* __cudaRegisterFatBinary() { return &kernel_names; }
void __cudaRegisterFunction(void*, const void* kernel, char*, const char* name) {
  kernel_names[kernel] = name;
}
int __cudaPushCallConfiguration(Dimensions, Dimensions, size_t, void* stream) {
  return launch_stream = stream, kOk;
}
int __cudaPopCallConfiguration(Dimensions*, Dimensions*, size_t*, void** stream) {
  return *stream = launch_stream, kOk;
}
int __cudaGetKernel(const void** handle, const void* kernel) { return *handle = kernel, kOk; }
int __cudaLaunchKernel(const void* kernel, Dimensions, Dimensions, void** arguments, size_t,
                       void* stream) {
  const char* name = kernel_names.at(kernel);
  if (!strstr(name, "_UnaryElementWiseIffNS0_6OP_NegIf")) return simulated_fault(name);
  auto *x = *static_cast<float**>(arguments[0]), *y = *static_cast<float**>(arguments[1]);
  on_stream(stream, [x, y, count = *static_cast<int*>(arguments[3])] {
    float *from = simulated_memory(x, 4 * count), *to = simulated_memory(y, 4 * count);
    for (int i = 0; from && to && i < count; ++i) to[i] = -from[i];
  });
  return kOk;
}
}
