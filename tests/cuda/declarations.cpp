// Compiles only if cuda_api.hpp agrees with the toolkit's own header.
#include <cuda.h>

#include <type_traits>

#include "cuda/api.hpp"

namespace ours = opstage::cuda;

template <class A, class B>
constexpr bool passed_alike =
    sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;

template <class... A, class... B>
constexpr bool fits(int (*)(A...), CUresult (*)(B...)) {
  return (passed_alike<A, B> && ...);
}

#define CALL(name, arguments) static_assert(fits(ours::Api{}.name, name));
OPSTAGE_CUDA_CALLS(CALL)

#if CUDA_VERSION >= 12080
#define STICKY(name, number) static_assert(CUDA_ERROR_##name == number);
OPSTAGE_CUDA_STICKY(STICKY)
#endif

static_assert(std::is_same_v<ours::Address, CUdeviceptr>);
static_assert(ours::kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(ours::kStubLibrary == CUDA_ERROR_STUB_LIBRARY);
static_assert(ours::kNoDevice == CUDA_ERROR_NO_DEVICE);
static_assert(ours::kNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(ours::kBlockingSync == CU_EVENT_BLOCKING_SYNC);
static_assert(ours::kDisableTiming == CU_EVENT_DISABLE_TIMING);
