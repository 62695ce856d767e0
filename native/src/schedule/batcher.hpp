#pragma once

#include <mutex>

#include "schedule/job.hpp"
#include "schedule/layout.hpp"

namespace opstage {

// Carries out one model's runs that have several requests, or part of one. Any thread may call it.
class Batcher {
 public:
  // Of the answers that rest on a trial, all of the first are checked, and then one in so many.
  // Each check is a run, so there are fewer at first where only the padding is unproved.
  static constexpr uint64_t kCheckFirst = 32, kCheckFirstPadded = 8, kCheckEvery = 256;

  Batcher(Layout layout, bool proved) : layout(std::move(layout)), proved_(proved) {}

  // Both throw an Error if the run fails, and a Misfit if its outputs cannot be shared out.
  void run(Job& job);
  void experiment(Job& job, Request& request);

  const Layout layout;
  std::atomic<bool> checks{true};

 private:
  struct Batch {
    Arguments arguments;
    int64_t rows = 0, length = 0;
    bool padded = false;
  };
  Batch run_parts(Job& job, std::span<const Layout::Part> parts, int64_t length) const;
  void cut(const Batch& batch, int64_t row, const Layout::Part& part, int64_t rows, Arguments& to);
  void complete(Request& request, const Batch& batch);

  const bool proved_;
  std::atomic<uint64_t> unproved_answers_{0};
  std::mutex gathering_;  // For the outputs of requests that were split.
};

}  // namespace opstage
