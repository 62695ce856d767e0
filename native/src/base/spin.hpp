// Waits that are too short to be worth a sleep: waking a thread costs tens of microseconds.
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <utility>

namespace opstage {

inline int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Whether `ready` came true in time. It yields now and then, since the thread that it waits for
// may be queued on this very CPU. With `displaced`, it gives up once another thread has used that.
template <class Ready>
bool spin_until(int64_t nanoseconds, Ready ready, bool* displaced = nullptr) {
  constexpr int64_t kLongestTurnNs = 40'000;
  if (ready()) return true;
  for (int64_t now = now_ns(), end = now + nanoseconds; now < end;) {
    for (int i = 0; i < 128; ++i) {
      if (ready()) return true;
      relax();
    }
    sched_yield();
    const int64_t before = std::exchange(now, now_ns());
    if (displaced && (*displaced = now - before > kLongestTurnNs)) break;
  }
  return ready();
}

// For sections of a few instructions, which never block.
class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) {
      spin_until(1'000'000, [this] { return !held_.load(std::memory_order_relaxed); });
    }
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

}  // namespace opstage
