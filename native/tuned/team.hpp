// Threads that go through the steps of one op together, and are woken only once for them all.
#pragma once

#include <atomic>

#include "base/spin.hpp"

namespace opstage::tuned {

struct Team {
  const size_t size;
  std::atomic<size_t> claimed{0};
  char apart[64];  // Those who wait for the one count do not slow those who raise the other.
  std::atomic<size_t> finished{0};
};

// One thread's part in a team. Every member must ask for the same steps in the same order. A member
// waits only for tasks that another has begun, so members may start late, or one after another.
class Member {
 public:
  // With no team, it does everything itself. It skips tasks once `stop` is true, which is final.
  explicit Member(const std::atomic<bool>* stop, Team* team = nullptr) : stop_(stop), team_(team) {}

  bool stopped() const { return stop_ && *stop_; }
  size_t team_size() const { return team_ ? team_->size : 1; }

  // Returns once somebody has called `task` with each number below `count`.
  template <class Task>
  void share(size_t count, Task task) {
    if (!team_) {
      for (size_t i = 0; i < count && !stopped(); ++i) task(i);
      return;
    }
    const size_t start = std::exchange(end_, end_ + count);
    size_t done = 0;
    for (size_t next = team_->claimed; next < end_;) {
      if (!team_->claimed.compare_exchange_weak(next, next + 1)) continue;
      if (!stopped()) task(next - start);
      ++next, ++done;
    }
    if (done) team_->finished += done;
    while (!spin_until(1'000'000, [this] { return team_->finished >= end_; })) continue;
  }

 private:
  const std::atomic<bool>* const stop_;
  Team* const team_;
  size_t end_ = 0;
};

}  // namespace opstage::tuned
