#include "memory/allocator.hpp"

#include <malloc.h>
#include <sched.h>

#include <algorithm>
#include <bit>

#include "base/error.hpp"

// Null unless AddressSanitizer is in the process, which an op's author may have preloaded.
extern "C" [[gnu::weak]] void __asan_poison_memory_region(const volatile void*, size_t);
extern "C" [[gnu::weak]] void __asan_unpoison_memory_region(const volatile void*, size_t);

namespace opstage {
namespace {
constexpr size_t kLargest = size_t(1) << 56;
// Shapes that keep changing would fill the cache with sizes that never come again.
constexpr size_t kCachePerPeak = 4, kCacheAllowance = 128 << 20;
// A source that has refused is taken to be no larger for this long.
constexpr int64_t kCeilingNs = 10'000'000'000;
// How many cached blocks of a size are looked through, under the account's lock.
constexpr size_t kRecentBlocks = 64;

// Never destroyed: threads may still allocate while the process ends.
struct OnGpus {
  std::mutex mutex;
  std::vector<std::weak_ptr<Allocator>> allocators;
}& on_gpus = *std::make_unique<OnGpus>().release();
}  // namespace

void Gauge::note(uint64_t level) {
  for (uint64_t seen = peak; level > seen && !peak.compare_exchange_weak(seen, level);) {
  }
}

MemoryStats Counters::read() const {
  return {{"allocated_bytes", allocated.now},  {"peak_allocated_bytes", allocated.peak},
          {"reserved_bytes", reserved.now},    {"peak_reserved_bytes", reserved.peak},
          {"active_blocks", active},           {"num_allocs", allocs},
          {"num_device_alloc", device_allocs}, {"num_device_free", device_frees},
          {"num_alloc_retries", retries},      {"num_ooms", ooms}};
}

void Counters::reset_peak() {
  for (Gauge* gauge : {&allocated, &reserved}) gauge->peak = gauge->now.load();
}

Block::Block(std::shared_ptr<Account> owner, Extent extent, size_t size)
    : data(reinterpret_cast<void*>(round_up(uintptr_t(extent.base), kAlignment))),
      size(size),
      owner_(std::move(owner)),
      extent_(extent) {}

Block::~Block() {
  if (!process::must_leak(born_)) owner_->release(extent_, size);
}

std::shared_ptr<Allocator> Allocator::open(std::shared_ptr<Backend> backend, Plugin plugin) {
  auto allocator = process::make<Allocator>(std::move(backend), std::move(plugin));
  if (!allocator->gpu) return allocator;
  std::lock_guard lock(on_gpus.mutex);
  std::erase_if(on_gpus.allocators, [](auto& weak) { return weak.expired(); });
  on_gpus.allocators.push_back(allocator);
  return allocator;
}

void Allocator::empty_caches_on(const Gpu& gpu) {
  std::unique_lock lock(on_gpus.mutex);
  const auto allocators = on_gpus.allocators;
  lock.unlock();
  for (auto& weak : allocators) {
    if (auto allocator = weak.lock(); allocator && allocator->gpu == &gpu) allocator->empty_cache();
  }
}

Allocator::Allocator(std::shared_ptr<Backend> backend, Plugin plugin)
    : gpu(backend->gpu()),
      host(gpu ? process::make<Allocator>(std::make_shared<CpuBackend>(), Plugin()) : nullptr),
      backend_(std::move(backend)),
      plugin_(std::move(plugin)),
      ordinal_(gpu ? gpu->ordinal : 0) {}

MemoryStats Allocator::stats() {
  MemoryStats stats = total_.read();
  if (!plugin_.stats || backend_->gone()) return stats;
  uint64_t &allocated = stats["allocated_bytes"], &peak = stats["peak_allocated_bytes"];
  uint64_t &reserved = stats["reserved_bytes"], &peak_reserved = stats["peak_reserved_bytes"];
  opstage_memory_stats theirs{sizeof theirs, allocated, peak, reserved, peak_reserved};
  const Gpu::Current current(gpu);
  plugin_.stats(ordinal_, &theirs);
  allocated = theirs.allocated_bytes, peak = theirs.peak_allocated_bytes;
  reserved = theirs.reserved_bytes, peak_reserved = theirs.peak_reserved_bytes;
  return stats;
}

void Allocator::reset_peak() {
  total_.reset_peak();
  for (auto& account : accounts()) account->counters_.reset_peak();
  const Gpu::Current current(gpu);
  if (plugin_.reset_peak && !backend_->gone()) plugin_.reset_peak(ordinal_);
}

void Allocator::empty_cache() {
  for (auto& account : accounts()) account->flush();
  const Gpu::Current current(gpu);
  if (plugin_.empty_cache && !backend_->gone()) plugin_.empty_cache(ordinal_);
  host ? host->empty_cache() : void(malloc_trim(0));
}

// Eight sizes to each doubling, so that a block is at most an eighth larger than was asked. A
// plug-in gets the size as it is, with room to align it: malloc, for one, aligns too little.
size_t Allocator::capacity_for(size_t size) const {
  if (!caches()) return size + kAlignment + kOverrun;
  return round_up(std::max(size, kAlignment), std::max(std::bit_floor(size) / 8, kAlignment));
}

// So that AddressSanitizer sees a use of a cached block, or past a block's end, for what it is.
void Allocator::expose(const Extent& extent, size_t size) const {
  if (!__asan_poison_memory_region || gpu || !caches()) return;
  __asan_poison_memory_region(extent.base, extent.capacity);
  __asan_unpoison_memory_region(extent.base, size);
}

void* Allocator::take(size_t capacity, uintptr_t stream) {
  if (backend_->gone()) throw Error("the device is gone");
  const Gpu::Current current(gpu);
  if (plugin_.alloc) return plugin_.alloc(capacity, ordinal_, reinterpret_cast<void*>(stream));
  return reinterpret_cast<void*>(backend_->allocate(capacity));
}

void Allocator::give_back(const Extent& extent) try {
  expose(extent, extent.capacity);
  if (backend_->gone()) return;
  if (plugin_.free) {
    const Gpu::Current current(gpu);
    plugin_.free(extent.base, extent.capacity, ordinal_, reinterpret_cast<void*>(extent.stream));
  } else {
    backend_->free(uintptr_t(extent.base), extent.capacity);
  }
} catch (const std::exception&) {
  // The memory is lost, and nobody who frees could do anything about that.
}

std::vector<std::shared_ptr<Account>> Allocator::accounts() {
  std::vector<std::shared_ptr<Account>> alive;
  std::lock_guard lock(mutex_);
  for (auto& [_, weak] : accounts_) {
    if (auto account = weak.lock()) alive.push_back(std::move(account));
  }
  return alive;
}

std::shared_ptr<Account> Account::open(std::shared_ptr<Allocator> allocator, size_t limit) {
  auto account = process::make<Account>(allocator, limit);
  std::lock_guard lock(allocator->mutex_);
  allocator->accounts_[account.get()] = account;
  return account;
}

Account::~Account() {
  flush();
  std::lock_guard lock(allocator_->mutex_);
  allocator_->accounts_.erase(this);
}

// Adds to the level, if the limit allows, and gives what it was.
uint64_t Account::admit(size_t size) {
  if (size > kLargest) refuse(size, "no device has that much");
  uint64_t before = counters_.allocated.now;
  do {
    if (before + size > limit_) {
      refuse(size, "the model holds " + std::to_string(before) + ", and its memory_limit is " +
                       std::to_string(limit_));
    }
  } while (!counters_.allocated.now.compare_exchange_weak(before, before + size));
  return before;
}

std::shared_ptr<void> Account::charge(size_t size) {
  counters_.allocated.note(admit(size) + size);
  allocator_->total_.allocated.note(allocator_->total_.allocated.now += size);
  count([&](Counters& c) { c.reserved.note(c.reserved.now += size); });
  return {nullptr, [self = shared_from_this(), size](void*) {
            self->count([&](Counters& c) { c.allocated.now -= size, c.reserved.now -= size; });
          }};
}

std::shared_ptr<Block> Account::allocate(size_t size, uintptr_t stream) {
  const uint64_t before = admit(size);
  const size_t capacity = allocator_->capacity_for(size);
  Extent extent = from_cache(capacity);
  try {
    if (!extent.base) extent = from_source(capacity, stream);
    if (!extent.base) refuse(size, "the device has no more, even with every cache emptied");
  } catch (...) {
    counters_.allocated.now -= size;
    throw;
  }
  counters_.allocated.note(before + size);
  allocator_->total_.allocated.note(allocator_->total_.allocated.now += size);
  count([](Counters& c) { ++c.active, ++c.allocs; });
  allocator_->expose(extent, size);
  return std::make_shared<Block>(shared_from_this(), extent, size);
}

size_t Account::room(size_t free_on_host) const {
  const Allocator& all = *allocator_;
  if (all.backend_->gone()) return SIZE_MAX;  // A step will say so.
  const uint64_t room = all.total_.reserved.now + (all.gpu ? all.gpu->free_bytes() : free_on_host);
  return now_ns() < all.ceiling_until_ ? std::min(room, all.ceiling_.load()) : room;
}

void Account::refuse(size_t size, const std::string& reason) {
  count([](Counters& c) { ++c.ooms; });
  throw Error("cannot allocate " + std::to_string(size) + " bytes: " + reason, Error::Kind::memory);
}

// A block that this CPU used last is preferred. To write to one that is in another's cache takes
// an element-wise node twice as long.
Extent Account::from_cache(size_t capacity) {
  const int cpu = sched_getcpu();
  std::lock_guard lock(lock_);
  auto found = cache_.find(capacity);
  if (found == cache_.end() || found->second.empty()) return {};
  std::vector<Cached>& blocks = found->second;
  const auto recent = blocks.end() - std::min(blocks.size(), kRecentBlocks);
  auto chosen = blocks.end() - 1;
  for (auto at = recent; at != blocks.end(); ++at) chosen = at->cpu == cpu ? at : chosen;
  void* base = chosen->base;
  blocks.erase(chosen);
  cached_bytes_ -= capacity;
  return {base, capacity};
}

Extent Account::from_source(size_t capacity, uintptr_t stream) {
  if (cached_bytes_ > kCachePerPeak * counters_.allocated.peak + kCacheAllowance) flush();
  void* base = allocator_->take(capacity, stream);
  if (!base) {
    count([](Counters& c) { ++c.retries; });
    allocator_->gpu ? Allocator::empty_caches_on(*allocator_->gpu) : allocator_->empty_cache();
    base = allocator_->take(capacity, stream);
  }
  if (base) {
    count([&](Counters& c) { ++c.device_allocs, c.reserved.note(c.reserved.now += capacity); });
  } else {
    const uint64_t level = allocator_->total_.reserved.now + capacity;
    const bool lower = now_ns() > allocator_->ceiling_until_ || level <= allocator_->ceiling_;
    if (lower) allocator_->ceiling_ = level, allocator_->ceiling_until_ = now_ns() + kCeilingNs;
  }
  return {base, capacity, stream};
}

void Account::release(const Extent& extent, size_t size) {
  count([&](Counters& c) { --c.active, c.allocated.now -= size; });
  if (allocator_->caches()) {
    allocator_->expose(extent, 0);
    std::lock_guard lock(lock_);
    if (!closed_) {
      cached_bytes_ += extent.capacity;
      return cache_[extent.capacity].push_back({extent.base, sched_getcpu()});
    }
  }
  give_back(extent);
}

void Account::give_back(const Extent& extent) {
  allocator_->give_back({extent.base, extent.capacity, stream_lives_ ? extent.stream : 0});
  count([&](Counters& c) { ++c.device_frees, c.reserved.now -= extent.capacity; });
}

void Account::flush() {
  decltype(cache_) cache;
  {
    std::lock_guard lock(lock_);
    cache.swap(cache_);
    cached_bytes_ = 0;
  }
  for (auto& [capacity, blocks] : cache) {
    for (const Cached& block : blocks) give_back({block.base, capacity});
  }
}

void Account::close() {
  closed_ = true;
  flush();
}

}  // namespace opstage
