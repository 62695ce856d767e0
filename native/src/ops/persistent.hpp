#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "memory/allocator.hpp"

namespace opstage {

// A node's persistent memory, by key. Any thread may call any method.
//
// Whatever runs the op's code holds the era in which it began. A released block ends an era and
// belongs to it, and each era holds the next. So a block outlives all work that could have seen it.
class PersistentMemory {
 public:
  struct Era {
    ~Era();
    std::shared_ptr<Block> released;
    std::shared_ptr<Era> next;
  };

  std::shared_ptr<Era> era();
  // `make` gives a zeroed block, if the key has none.
  void* get(std::string_view key, size_t size, const std::function<std::shared_ptr<Block>()>& make);
  void release(std::string_view key);
  // Once no work is left.
  void clear();

 private:
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Block>, std::less<>> blocks_;
  SpinLock turning_;
  std::shared_ptr<Era> era_ = std::make_shared<Era>();
};

}  // namespace opstage
