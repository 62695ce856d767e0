#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "base/pool.hpp"

namespace opstage {

// An in-order queue of host work, beside a back end's handle. It borrows a thread only while it has
// work. Any thread may call any method.
class Stream : public std::enable_shared_from_this<Stream> {
 public:
  using Ticket = uint64_t;

  Stream(std::shared_ptr<Pool> pool, std::optional<std::string> key, uintptr_t handle);

  // The work must not throw. It is destroyed before its ticket counts as reached.
  Ticket push(std::function<void()> work);
  Ticket last();
  bool reached(Ticket ticket) const { return reached_ >= ticket; }
  // Waits until the ticket is reached. Work that nobody has started runs on this thread.
  void join(Ticket ticket);
  // Whether the caller is inside some stream's work.
  static bool inside_work();

  const uint64_t id;
  const std::optional<std::string> key;  // None for a main stream.
  const uintptr_t handle;
  bool bound = false;  // Set before the stream is shared.

 private:
  struct Work {
    std::function<void()> run;
    bool denormals_are_zero;  // As on the thread that pushed it.
  };
  void run_front(std::unique_lock<std::mutex>& lock);
  void schedule(std::unique_lock<std::mutex>& lock);

  const std::shared_ptr<Pool> pool_;
  std::mutex mutex_;
  std::condition_variable progressed_;
  std::deque<Work> queue_;
  Ticket pushed_ = 0;
  std::atomic<Ticket> reached_{0};
  std::optional<std::thread::id> runner_;
  bool scheduled_ = false;
};

}  // namespace opstage
