#include "cuda/branches.hpp"

#include "base/error.hpp"

namespace opstage {

void Branches::fork(uintptr_t stream) {
  if (stream == main) return;
  std::lock_guard lock(mutex_);
  ends_[stream] = nullptr;
  gpu.wait(stream, gpu.record(main));
}

void Branches::fork_again() {
  std::lock_guard lock(mutex_);
  for (auto& [stream, end] : ends_) {
    if (!end) gpu.wait(stream, gpu.record(main));
  }
}

void Branches::detach(uintptr_t stream) {
  std::lock_guard lock(mutex_);
  if (auto found = ends_.find(stream); found != ends_.end() && !found->second) {
    found->second = gpu.record(stream);
  }
  gpu.wait(stream, gpu.record(main));
}

void Branches::join(uintptr_t only) try {
  std::lock_guard lock(mutex_);
  for (auto& [stream, end] : ends_) {
    if (!only || stream == only) gpu.wait(main, end ? end : gpu.record(stream));
  }
} catch (const Error&) {
  // Memory is reused in the main stream's order, so unjoined work has to end before it can be.
  if (!gpu.gone()) gpu.synchronize_all();
  throw;
}

}  // namespace opstage
