#pragma once

#include <map>

#include "schedule/ticket.hpp"

namespace opstage {

// Durations, in buckets that double from a microsecond.
struct Histogram {
  static constexpr size_t kBounds = 27;
  static constexpr int64_t bound_ns(size_t bucket) { return int64_t(1000) << bucket; }

  void record(int64_t nanoseconds) {
    const uint64_t whole_us = uint64_t(std::max<int64_t>(nanoseconds - 1, 0)) / 1000;
    ++counts[std::min<size_t>(std::bit_width(whole_us), kBounds)];
    total_ns += nanoseconds;
  }

  std::array<uint64_t, kBounds + 1> counts{};
  int64_t total_ns = 0;
};

// Of callers' requests and their runs.
struct RunStats {
  uint64_t completed = 0, failed = 0, cancelled = 0, dropped = 0;
  size_t queued = 0, running = 0;
  std::array<Histogram, kPriorities> waits;
  Histogram runs;
  std::map<int64_t, uint64_t> batch_sizes;
};

}  // namespace opstage
