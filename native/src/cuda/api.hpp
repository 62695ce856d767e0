// The part of the CUDA driver's interface that the core uses. The driver is opened at run time, so
// that one build serves machines with and without it. Enums, and each result, are given as int.
#pragma once

#include <cstddef>

#define OPSTAGE_CUDA_CALLS(X)                           \
  X(cuInit, (unsigned))                                 \
  X(cuGetErrorName, (int, const char**))                \
  X(cuGetErrorString, (int, const char**))              \
  X(cuDeviceGetCount, (int*))                           \
  X(cuDeviceGet, (int*, int))                           \
  X(cuDevicePrimaryCtxRetain, (Context**, int))         \
  X(cuCtxPushCurrent_v2, (Context*))                    \
  X(cuCtxPopCurrent_v2, (Context**))                    \
  X(cuCtxSynchronize, ())                               \
  X(cuStreamCreate, (Stream**, unsigned))               \
  X(cuStreamWaitEvent, (Stream*, Event*, unsigned))     \
  X(cuStreamDestroy_v2, (Stream*))                      \
  X(cuEventCreate, (Event**, unsigned))                 \
  X(cuEventRecord, (Event*, Stream*))                   \
  X(cuEventSynchronize, (Event*))                       \
  X(cuEventDestroy_v2, (Event*))                        \
  X(cuMemGetInfo_v2, (size_t*, size_t*))                \
  X(cuMemAlloc_v2, (Address*, size_t))                  \
  X(cuMemFree_v2, (Address))                            \
  X(cuMemcpyAsync, (Address, Address, size_t, Stream*)) \
  X(cuMemsetD8Async, (Address, unsigned char, size_t, Stream*))

// The errors after which the context refuses every call, until the process ends.
#define OPSTAGE_CUDA_STICKY(X)  \
  X(DEINITIALIZED, 4)           \
  X(ECC_UNCORRECTABLE, 214)     \
  X(NVLINK_UNCORRECTABLE, 220)  \
  X(CONTAINED, 226)             \
  X(ILLEGAL_ADDRESS, 700)       \
  X(LAUNCH_TIMEOUT, 702)        \
  X(CONTEXT_IS_DESTROYED, 709)  \
  X(ASSERT, 710)                \
  X(HARDWARE_STACK_ERROR, 714)  \
  X(ILLEGAL_INSTRUCTION, 715)   \
  X(MISALIGNED_ADDRESS, 716)    \
  X(INVALID_ADDRESS_SPACE, 717) \
  X(INVALID_PC, 718)            \
  X(LAUNCH_FAILED, 719)         \
  X(TENSOR_MEMORY_LEAK, 721)    \
  X(MPS_CLIENT_TERMINATED, 810) \
  X(EXTERNAL_DEVICE, 911)

namespace opstage::cuda {

inline constexpr int kOutOfMemory = 2, kStubLibrary = 34, kNoDevice = 100;
inline constexpr unsigned kNonBlocking = 1;                       // A stream's flag.
inline constexpr unsigned kBlockingSync = 1, kDisableTiming = 2;  // An event's flags.

using Address = unsigned long long;
struct Context;
struct Event;
struct Stream;

struct Api {
#define OPSTAGE_DECLARE(name, arguments) int(*name) arguments;
  OPSTAGE_CUDA_CALLS(OPSTAGE_DECLARE)
#undef OPSTAGE_DECLARE
};

}  // namespace opstage::cuda
