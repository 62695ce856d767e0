#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "ort/api.hpp"

namespace opstage::ort {

// The threads of one of ONNX Runtime's pools, which start when we say so. A new pool would spin for
// some 40 ms, and one whose threads have not started leaves all work to the thread that runs.
class Crew {
 public:
  // Before the pool is made. The pool owns and ends the threads, so it may outlive this.
  void staff(OrtSessionOptions* options);
  void staff(OrtThreadingOptions* options);
  // Whether ONNX Runtime has asked for any thread.
  bool wanted() const { return !members_.empty(); }
  // Any thread may call it while the pool lives. If the system refuses one thread, none starts,
  // since a pool ends only once all of its threads are idle.
  bool start();

 private:
  struct Member;
  static const void* enlist(void* crew, void (*work)(void*), void* argument);
  static void dismiss(const void* member);

  std::vector<Member*> members_;
  std::mutex mutex_;
  std::atomic<bool> started_{false};
};

}  // namespace opstage::ort
