#include "cuda/gpu.hpp"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "base/error.hpp"
#include "base/process.hpp"

namespace opstage {
namespace {

cuda::Api api;

cuda::Stream* real(uintptr_t stream) { return reinterpret_cast<cuda::Stream*>(stream); }

bool is_sticky(int result) {
#define OPSTAGE_IS(name, number) result == number ||
  return OPSTAGE_CUDA_STICKY(OPSTAGE_IS) false;
#undef OPSTAGE_IS
}

std::string describe(int result) {
  const char *name = nullptr, *text = nullptr;
  api.cuGetErrorName(result, &name);
  api.cuGetErrorString(result, &text);
  return name && text ? name + (" (" + std::string(text) + ")")
                      : "CUDA error " + std::to_string(result);
}

void check(int result, const std::string& subject) {
  if (result) throw Error(subject + ": " + describe(result));
}

Error no_driver(const std::string& detail) {
  return Error("there is no NVIDIA driver (" + detail +
               "); install one, and give a container access to it");
}

void open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (!library) throw no_driver(dlerror());
  cuda::Api found;
#define OPSTAGE_FIND(name, arguments)                                         \
  found.name = reinterpret_cast<decltype(found.name)>(dlsym(library, #name)); \
  if (!found.name) throw Error("the NVIDIA driver lacks " #name "; install a later one");
  OPSTAGE_CUDA_CALLS(OPSTAGE_FIND)
#undef OPSTAGE_FIND
  api = found;
}

int count_gpus() {
  const int started = api.cuInit(0);
  if (started == cuda::kStubLibrary) throw no_driver("libcuda.so.1 is the toolkit's stub");
  if (started == cuda::kNoDevice) return 0;
  check(started, "the NVIDIA driver cannot start");
  int count = 0;
  check(api.cuDeviceGetCount(&count), "the NVIDIA driver cannot count its GPUs");
  return count;
}

}  // namespace

std::shared_ptr<Gpu> Gpu::open(int ordinal) {
  static std::mutex mutex;
  static auto& opened = *std::make_unique<std::map<int, std::shared_ptr<Gpu>>>().release();
  static unsigned born;
  std::lock_guard lock(mutex);
  if (!api.cuInit) open_driver();
  if (opened.empty()) born = process::generation();
  if (born != process::generation()) {
    throw Error("CUDA cannot be used after a fork from a process that used it; spawn instead");
  }
  if (!opened.contains(ordinal)) opened.emplace(ordinal, std::make_shared<Gpu>(ordinal));
  if (opened[ordinal]->gone()) throw Error("the GPU failed earlier; only a new process can use it");
  return opened[ordinal];
}

Gpu::Gpu(int ordinal) : ordinal(ordinal) {
  if (const int count = count_gpus(); ordinal >= count) {
    throw Error("there is no such GPU: the NVIDIA driver sees " + std::to_string(count) +
                "; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  int device = 0;
  check(api.cuDeviceGet(&device, ordinal), "cannot find the GPU");
  check(api.cuDevicePrimaryCtxRetain(&context_, device), "cannot make a context on the GPU");
}

bool Gpu::attach_thread() { return !gone_ && api.cuCtxPushCurrent_v2(context_) == 0; }

Gpu::Current::~Current() {
  cuda::Context* popped = nullptr;
  if (pushed_) api.cuCtxPopCurrent_v2(&popped);
}

template <class Call>
int Gpu::attempt(Call call, int tolerated) {
  if (gone_) throw Error("the device is gone");
  int result = api.cuCtxPushCurrent_v2(context_);
  if (result == 0) {
    result = call();
    cuda::Context* popped = nullptr;
    api.cuCtxPopCurrent_v2(&popped);
  }
  if (result == 0 || result == tolerated) return result;
  if (is_sticky(result)) {
    gone_ = true;
    throw Error("the device is gone, until the process ends: " + describe(result));
  }
  throw Error(describe(result),
              result == cuda::kOutOfMemory ? Error::Kind::memory : Error::Kind::run);
}

uintptr_t Gpu::create_stream() {
  cuda::Stream* stream = nullptr;
  attempt([&] { return api.cuStreamCreate(&stream, cuda::kNonBlocking); });
  return uintptr_t(stream);
}

// cuStreamSynchronize would spin, unless the context's flags were changed for the whole process.
void Gpu::synchronize(uintptr_t stream) {
  const Event end = record(stream, cuda::kBlockingSync | cuda::kDisableTiming);
  attempt([&] { return api.cuEventSynchronize(end.get()); });
}

void Gpu::synchronize_all() { attempt(api.cuCtxSynchronize); }

size_t Gpu::free_bytes() {
  size_t free = 0, total = 0;
  attempt([&] { return api.cuMemGetInfo_v2(&free, &total); });
  return free;
}

void Gpu::destroy(uintptr_t stream) {
  attempt([&] { return api.cuStreamDestroy_v2(real(stream)); });
}

uintptr_t Gpu::allocate(size_t size) {
  cuda::Address address = 0;
  return attempt([&] { return api.cuMemAlloc_v2(&address, size); }, cuda::kOutOfMemory) ? 0
                                                                                        : address;
}

void Gpu::free(uintptr_t address, size_t) {
  synchronize_all();
  attempt([&] { return api.cuMemFree_v2(address); });
}

Gpu::Event Gpu::record(uintptr_t stream) { return record(stream, cuda::kDisableTiming); }

Gpu::Event Gpu::record(uintptr_t stream, unsigned flags) {
  cuda::Event* made = nullptr;
  attempt([&] { return api.cuEventCreate(&made, flags); });
  // The driver keeps what it needs of an event that is destroyed before it is reached.
  const Event event(made, [this](cuda::Event* dying) {
    const Current current(this);
    if (!gone_) api.cuEventDestroy_v2(dying);
  });
  attempt([&] { return api.cuEventRecord(made, real(stream)); });
  return event;
}

void Gpu::wait(uintptr_t stream, const Event& event) {
  attempt([&] { return api.cuStreamWaitEvent(real(stream), event.get(), 0); });
}

void Gpu::copy(uintptr_t stream, void* to, const void* from, size_t size) {
  if (size == 0) return;
  attempt([&] { return api.cuMemcpyAsync(uintptr_t(to), uintptr_t(from), size, real(stream)); });
}

void Gpu::zero(uintptr_t stream, void* data, size_t size) {
  if (size == 0) return;
  attempt([&] { return api.cuMemsetD8Async(uintptr_t(data), 0, size, real(stream)); });
}

}  // namespace opstage
