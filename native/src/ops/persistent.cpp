#include "ops/persistent.hpp"

#include "base/error.hpp"

namespace opstage {

// A long chain would overflow the stack, so the outermost destructor on a thread undoes it all.
PersistentMemory::Era::~Era() {
  static thread_local std::shared_ptr<Era>* pending = nullptr;
  released.reset();
  if (pending) {
    *pending = std::move(next);
    return;
  }
  pending = &next;
  while (next) std::exchange(next, nullptr).reset();
  pending = nullptr;
}

std::shared_ptr<PersistentMemory::Era> PersistentMemory::era() {
  std::lock_guard lock(turning_);
  return era_;
}

void* PersistentMemory::get(std::string_view key, size_t size,
                            const std::function<std::shared_ptr<Block>()>& make) {
  std::lock_guard lock(mutex_);
  auto found = blocks_.find(key);
  if (found == blocks_.end()) found = blocks_.emplace(key, make()).first;
  if (size > found->second->size) {
    throw Error("persistent memory '" + found->first + "' has " +
                std::to_string(found->second->size) + " bytes, and cannot grow to " +
                std::to_string(size) + "; call release_persistent first");
  }
  return found->second->data;
}

void PersistentMemory::release(std::string_view key) {
  auto next = std::make_shared<Era>();
  std::shared_ptr<Era> ended;  // It is dropped after the locks.
  std::lock_guard lock(mutex_);
  const auto found = blocks_.find(key);
  if (found == blocks_.end()) return;
  auto entry = blocks_.extract(found);
  std::lock_guard turning(turning_);
  ended = std::exchange(era_, next);
  ended->released = std::move(entry.mapped());
  ended->next = std::move(next);
}

void PersistentMemory::clear() {
  std::lock_guard lock(mutex_);
  blocks_.clear();
}

}  // namespace opstage
