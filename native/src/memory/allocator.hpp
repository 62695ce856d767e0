// Memory: a source that all models share, and for each model an account with its cache and limit.
// On a GPU the cache is stream-ordered. An account has one stream, and work on any other is joined
// to it before a block is released, so the next user of a cached block comes after the last.
// Any thread may call anything here. No lock is held while a back end or a user's hook runs.
#pragma once

#include <opstage/op.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/library.hpp"
#include "base/process.hpp"
#include "base/spin.hpp"
#include "cuda/gpu.hpp"

namespace opstage {

class Account;
using MemoryStats = std::map<std::string, uint64_t>;

// A level, and the highest that it has been.
struct Gauge {
  void note(uint64_t level);
  std::atomic<uint64_t> now{0}, peak{0};
};

struct Counters {
  MemoryStats read() const;
  void reset_peak();
  Gauge allocated, reserved;
  std::atomic<uint64_t> active{0}, allocs{0}, device_allocs{0}, device_frees{0}, retries{0},
      ooms{0};
};

// Memory as the source gave it.
struct Extent {
  void* base = nullptr;
  size_t capacity = 0;
  uintptr_t stream = 0;
};

// It may outlive its model and its runtime, and keeps alive whatever must free it.
class Block {
 public:
  Block(std::shared_ptr<Account> owner, Extent extent, size_t size);
  ~Block();
  Block(const Block&) = delete;

  void* const data;
  const size_t size;

 private:
  std::shared_ptr<Account> owner_;
  const Extent extent_;
  const unsigned born_ = process::generation();
};

class Allocator {
 public:
  // A pluggable allocator's functions. The first two have PyTorch's signatures.
  struct Plugin {
    std::shared_ptr<Library> library;
    void* (*alloc)(size_t, int, void*) = nullptr;
    void (*free)(void*, size_t, int, void*) = nullptr;
    void (*stats)(int, opstage_memory_stats*) = nullptr;
    void (*reset_peak)(int) = nullptr;
    void (*empty_cache)(int) = nullptr;
  };

  static std::shared_ptr<Allocator> open(std::shared_ptr<Backend> backend, Plugin plugin);
  Allocator(std::shared_ptr<Backend> backend, Plugin plugin);

  // Those of every runtime in the process that uses this GPU.
  static void empty_caches_on(const Gpu& gpu);

  MemoryStats stats();
  void reset_peak();
  void empty_cache();

  Gpu* const gpu;
  // Beside a GPU, the source of the host's memory, which no figure or limit covers.
  const std::shared_ptr<Allocator> host;

 private:
  friend class Account;
  bool caches() const { return !plugin_.alloc; }
  size_t capacity_for(size_t size) const;
  void expose(const Extent& extent, size_t size) const;
  void* take(size_t capacity, uintptr_t stream);
  void give_back(const Extent& extent);
  std::vector<std::shared_ptr<Account>> accounts();

  const std::shared_ptr<Backend> backend_;
  const Plugin plugin_;
  const int ordinal_;
  Counters total_;
  // What the source last would not go up to, and until when that is believed.
  std::atomic<uint64_t> ceiling_{0};
  std::atomic<int64_t> ceiling_until_{0};
  std::mutex mutex_;
  std::map<const Account*, std::weak_ptr<Account>> accounts_;
};

class Account : public std::enable_shared_from_this<Account> {
 public:
  static std::shared_ptr<Account> open(std::shared_ptr<Allocator> allocator, size_t limit);
  Account(std::shared_ptr<Allocator> allocator, size_t limit)
      : allocator_(std::move(allocator)), limit_(limit) {}
  ~Account();

  // Throws an Error of the kind `memory` if the limit or the source refuses.
  std::shared_ptr<Block> allocate(size_t size, uintptr_t stream);
  // Counts memory that is not from the source, until the result goes. Throws as `allocate` does.
  std::shared_ptr<void> charge(size_t size);
  // How many bytes all accounts together could hold, with those that they do.
  size_t room(size_t free_on_host) const;
  // The stream is about to be destroyed, so a plug-in is given a null one from now on.
  void forget_stream() { stream_lives_ = false; }
  // Empties the cache for good.
  void close();
  MemoryStats stats() const { return counters_.read(); }

 private:
  friend class Allocator;
  friend class Block;
  uint64_t admit(size_t size);
  Extent from_cache(size_t capacity);
  Extent from_source(size_t capacity, uintptr_t stream);
  void release(const Extent& extent, size_t size);
  void give_back(const Extent& extent);
  void flush();
  [[noreturn]] void refuse(size_t size, const std::string& reason);

  template <class Change>
  void count(Change change) {
    change(counters_);
    change(allocator_->total_);
  }

  const std::shared_ptr<Allocator> allocator_;
  const size_t limit_;
  Counters counters_;
  SpinLock lock_;
  struct Cached {
    void* base;
    int cpu;  // Where it was released.
  };
  std::map<size_t, std::vector<Cached>> cache_;  // By capacity.
  std::atomic<size_t> cached_bytes_{0};
  std::atomic<bool> closed_{false}, stream_lives_{true};
};

}  // namespace opstage
