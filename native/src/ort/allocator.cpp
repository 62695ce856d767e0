#include "ort/allocator.hpp"

#include <pthread.h>

#include <array>
#include <cstdlib>
#include <unordered_map>

#include "ort/environment.hpp"
#include "schedule/executor.hpp"

namespace opstage::ort {
namespace {

constexpr size_t kLargestScratch = 128 << 20;

struct alignas(64) Shard {
  SpinLock lock;
  std::unordered_map<const void*, std::shared_ptr<Block>> blocks;
};

// Never destroyed: threads may still free while the process ends.
auto& shards = *std::make_unique<std::array<Shard, 32>>().release();

void lock_all() {
  for (Shard& shard : shards) shard.lock.lock();
}
void unlock_all() {
  for (Shard& shard : shards) shard.lock.unlock();
}
[[maybe_unused]] const int fork_safe = pthread_atfork(lock_all, unlock_all, unlock_all);

Shard& shard_of(const void* data) { return shards[(uintptr_t(data) * 0x9E3779B97F4A7C15) >> 59]; }

struct GpuAllocator : OrtAllocator {
  std::shared_ptr<Gpu> gpu;
  const OrtMemoryInfo* info;
};

// ONNX Runtime would write through a null result, so a refusal has to be an exception.
void* given(void* data) { return data ? data : throw std::bad_alloc(); }

// Null if the job is refused, which then fails when its current node ends.
void* charge(Job& job, size_t size, bool on_gpu) try {
  if (job.refusal) return nullptr;
  std::shared_ptr<Block> block = job.allocate(size, on_gpu);
  Shard& shard = shard_of(block->data);
  std::lock_guard lock(shard.lock);
  return shard.blocks.emplace(block->data, block).first->second->data;
} catch (...) {
  job.refusal = current_error();
  job.lane->brake->set(true);
  return nullptr;
}

// False if nobody was charged for it.
bool discharge(void* data) {
  Shard& shard = shard_of(data);
  std::unique_lock lock(shard.lock);
  auto entry = shard.blocks.extract(data);
  lock.unlock();
  return bool(entry);
}

void* allocate(OrtAllocator*, size_t size) {
  if (Job* job = Job::current) {
    // ONNX Runtime has no hook between nodes, but nearly every node begins by coming here.
    if (job->passed && !job->inside_op) job->executor->scheduler->yield(*job);
    // Some kernels ask for scratch inside a parallel loop, whose other threads would crash if this
    // one unwound. So a refused wide run is lent what could be that, until its node ends.
    void* data = charge(*job, size, false);
    if (data || !job->in_wide_session || size > kLargestScratch) return given(data);
  }
  return given(std::aligned_alloc(kAlignment, round_up(size + kOverrun, kAlignment)));
}

void release(OrtAllocator*, void* data) {
  if (!discharge(data)) std::free(data);
}

uintptr_t allocate_weights(Gpu& gpu, size_t size) {
  if (const uintptr_t address = gpu.allocate(size)) return address;
  Allocator::empty_caches_on(gpu);
  if (const uintptr_t address = gpu.allocate(size)) return address;
  throw Error("the GPU has no memory left for " + std::to_string(size) +
              " bytes of weights, even with every cache emptied; unload a model first");
}

void* allocate_on_gpu(OrtAllocator* self, size_t size) {
  Gpu& gpu = *static_cast<GpuAllocator*>(self)->gpu;
  Job* job = Job::current;
  if (job && job->executor->device->gpu == &gpu) return given(charge(*job, size, true));
  return reinterpret_cast<void*>(allocate_weights(gpu, std::max(size, kAlignment)));
}

void release_on_gpu(OrtAllocator* self, void* data) try {
  if (data && !discharge(data)) static_cast<GpuAllocator*>(self)->gpu->free(uintptr_t(data), 0);
} catch (const Error&) {
  // The GPU has gone, and its memory with it.
}

}  // namespace

OrtAllocator& host_allocator() {
  static const auto* const info = get<OrtMemoryInfo*>(api.CreateCpuMemoryInfo, 0, 0);
  static OrtAllocator allocator{kApiVersion, allocate, release,
                                [](const OrtAllocator*) { return info; }, allocate};
  return allocator;
}

OrtAllocator& gpu_allocator(int ordinal) {
  static std::mutex mutex;
  static auto& made = *std::make_unique<std::map<int, GpuAllocator>>().release();
  std::lock_guard lock(mutex);
  if (auto found = made.find(ordinal); found != made.end()) return found->second;
  auto info = [](const OrtAllocator* self) { return static_cast<const GpuAllocator*>(self)->info; };
  return made[ordinal] = {{kApiVersion, allocate_on_gpu, release_on_gpu, info, allocate_on_gpu},
                          Gpu::open(ordinal),
                          get<OrtMemoryInfo*>(api.CreateMemoryInfo, "Cuda", 0, ordinal, 0)};
}

std::shared_ptr<Block> find_block(const void* data) {
  Shard& shard = shard_of(data);
  std::lock_guard lock(shard.lock);
  auto found = shard.blocks.find(data);
  return found == shard.blocks.end() ? nullptr : found->second;
}

}  // namespace opstage::ort
