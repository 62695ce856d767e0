#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>

#include "base/error.hpp"

namespace opstage {

// Lets one thread at a time set up or tear down the ops of one library. Any thread may take a
// turn, but not while it holds the GIL or another turn.
class Turns {
 public:
  using GiveUp = std::function<bool()>;

  class Turn {
   public:
    // Waits, unless `turns` is null. Throws if `give_up`, which is polled meanwhile, says to.
    Turn(Turns* turns, const GiveUp& give_up) : turns_(turns) {
      while (turns_ && !turns_->try_take()) {
        if (give_up && give_up()) throw Error("the load was abandoned");
      }
    }
    ~Turn() {
      if (turns_) turns_->leave();
    }
    Turn(const Turn&) = delete;

   private:
    Turns* turns_;
  };

 private:
  static constexpr std::chrono::milliseconds kPoll{50};

  bool try_take() {
    std::unique_lock lock(mutex_);
    if (!left_.wait_for(lock, kPoll, [this] { return !taken_; })) return false;
    taken_ = true;
    return true;
  }

  void leave() {
    std::lock_guard lock(mutex_);
    taken_ = false;
    left_.notify_one();
  }

  std::mutex mutex_;
  std::condition_variable left_;
  bool taken_ = false;
};

}  // namespace opstage
