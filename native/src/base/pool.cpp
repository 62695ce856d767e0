#include "base/pool.hpp"

#include <pthread.h>

#include <thread>
#include <utility>

#include "base/spin.hpp"

namespace opstage {
namespace {
constexpr int64_t kSpinNs = 50'000;
constexpr std::chrono::milliseconds kLinger{150};
}  // namespace

bool Pool::submit(std::function<void()> work, bool expect_more) {
  std::unique_lock lock(mutex_);
  if (tasks_.size() >= idle_) {
    try {
      std::thread([self = shared_from_this()] { self->serve(); }).detach();
    } catch (const std::system_error&) {
      return false;
    }
    ++threads_;
    ++idle_;
  }
  tasks_.push_back({std::move(work), expect_more});
  const bool wake = tasks_.size() > spinning_;
  has_tasks_ = true;
  lock.unlock();
  if (wake) wanted_.notify_one();
  return true;
}

void Pool::serve() {
  pthread_setname_np(pthread_self(), "opstage-pool");
  std::unique_lock lock(mutex_);
  while (wanted_.wait_for(lock, kLinger, [this] { return closed_ || !tasks_.empty(); }),
         !tasks_.empty()) {
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    has_tasks_ = !tasks_.empty();
    --idle_;
    lock.unlock();
    std::exchange(task.work, nullptr)();
    lock.lock();
    ++idle_;
    if (spin_ && task.expect_more && tasks_.empty() && !closed_) {
      ++spinning_;
      lock.unlock();
      // Never sleep on the mutex here: its holder is about to hand over a task.
      if (!spin_until(kSpinNs, [&] { return has_tasks_ && lock.try_lock(); })) lock.lock();
      --spinning_;
    }
  }
  --idle_;
  --threads_;
  ended_.notify_all();
}

void Pool::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  wanted_.notify_all();
  ended_.wait_for(lock, std::chrono::milliseconds(50), [this] { return threads_ == 0; });
}

}  // namespace opstage
