#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

namespace opstage {

// Threads on demand. A task never waits behind another, so tasks may wait for each other; a thread
// with nothing to do soon ends. Any thread may call any method.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  explicit Pool(bool spin) : spin_(spin) {}

  // False if the system refuses a thread. With `expect_more`, the thread spins briefly afterwards.
  [[nodiscard]] bool submit(std::function<void()> work, bool expect_more);
  // Ends the idle threads. The pool still serves, for the sake of quarantined work.
  void close();
  bool may_spin() const { return spin_; }

 private:
  struct Task {
    std::function<void()> work;
    bool expect_more;
  };
  void serve();

  const bool spin_;
  std::mutex mutex_;
  std::condition_variable wanted_, ended_;
  std::deque<Task> tasks_;
  std::atomic<bool> has_tasks_{false};
  size_t threads_ = 0, idle_ = 0, spinning_ = 0;
  bool closed_ = false;
};

}  // namespace opstage
