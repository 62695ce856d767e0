#include "schedule/stream.hpp"

#include <utility>

#include "base/denormals.hpp"
#include "base/error.hpp"
#include "base/spin.hpp"

namespace opstage {
namespace {
constexpr int64_t kSpinNs = 50'000;
std::atomic<uint64_t> next_id{1};
thread_local int depth = 0;
}  // namespace

Stream::Stream(std::shared_ptr<Pool> pool, std::optional<std::string> key, uintptr_t handle)
    : id(next_id++), key(std::move(key)), handle(handle), pool_(std::move(pool)) {}

bool Stream::inside_work() { return depth > 0; }

Stream::Ticket Stream::push(std::function<void()> work) {
  std::unique_lock lock(mutex_);
  queue_.push_back({std::move(work), Denormals::are_zero()});
  const Ticket ticket = ++pushed_;
  schedule(lock);
  return ticket;
}

Stream::Ticket Stream::last() {
  std::lock_guard lock(mutex_);
  return pushed_;
}

void Stream::join(Ticket ticket) {
  if (reached_ >= ticket) return;
  std::unique_lock lock(mutex_);
  if (reached_ < ticket && runner_ == std::this_thread::get_id()) {
    throw Error("work on a stream waits for that same stream, which could never end");
  }
  while (reached_ < ticket) {
    if (!runner_) {
      run_front(lock);
      continue;
    }
    lock.unlock();
    if (spin_until(pool_->may_spin() ? kSpinNs : 0, [&] { return reached_ >= ticket; })) return;
    lock.lock();
    progressed_.wait(lock, [&] { return reached_ >= ticket || !runner_; });
  }
  schedule(lock);
}

void Stream::run_front(std::unique_lock<std::mutex>& lock) {
  auto work = std::move(queue_.front());
  queue_.pop_front();
  runner_ = std::this_thread::get_id();
  lock.unlock();
  ++depth;
  const Denormals denormals(work.denormals_are_zero);
  std::exchange(work.run, nullptr)();
  --depth;
  lock.lock();
  runner_.reset();
  ++reached_;
  progressed_.notify_all();
}

// Leaves the lock released. Without a thread, the work waits for whoever joins it.
void Stream::schedule(std::unique_lock<std::mutex>& lock) {
  const bool wanted = !queue_.empty() && !std::exchange(scheduled_, true);
  lock.unlock();
  auto drain = [self = wanted ? shared_from_this() : nullptr] {
    std::unique_lock held(self->mutex_);
    while (!self->runner_ && !self->queue_.empty()) self->run_front(held);
    self->scheduled_ = false;
  };
  if (wanted && !pool_->submit(std::move(drain), true)) {
    std::lock_guard held(mutex_);
    scheduled_ = false;
  }
}

}  // namespace opstage
