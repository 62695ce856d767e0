#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace opstage {

// How long one model's runs take, by the size of their inputs.
class Costs {
 public:
  bool known() const { return known_; }

  // Nanoseconds, on a line between the nearest sizes that have run. Zero if none has.
  int64_t estimate(int64_t size) const {
    if (!known_) return 0;
    const unsigned at = bucket(size);
    const uint64_t below = known_ & ((uint64_t(2) << at) - 1), above = known_ >> at << at;
    const Mean& low = means_[below ? std::bit_width(below) - 1 : std::countr_zero(above)];
    const Mean& high = above ? means_[std::countr_zero(above)] : low;
    const double ns =
        &low == &high ? low.ns * size / low.size
                      : low.ns + (high.ns - low.ns) * (size - low.size) / (high.size - low.size);
    return int64_t(std::clamp(ns, 1.0, kLongest));
  }

  // Elements a nanosecond, at the size that runs best.
  double best_rate() const {
    double best = 0;
    for (uint64_t left = known_; left; left &= left - 1) {
      const Mean& mean = means_[std::countr_zero(left)];
      best = std::max(best, double(mean.size / mean.ns));
    }
    return best;
  }

  // With `afresh`, what was known of this size is too old to count.
  void learn(int64_t size, int64_t ns, bool afresh) {
    const uint64_t bit = uint64_t(1) << bucket(size);
    Mean& mean = means_[bucket(size)];
    const float weight = afresh || !(known_ & bit) ? 1 : kWeight;
    // One run that the system held up must not make a quick model look slow.
    const float sample = std::max(1.f, known_ & bit ? std::min(float(ns), kJump * mean.ns) : ns);
    mean.ns += weight * (sample - mean.ns);
    mean.size += weight * (size - mean.size);
    known_ |= bit;
  }

 private:
  static constexpr unsigned kBuckets = 40;
  static constexpr float kWeight = 0.25f, kJump = 4;
  static constexpr double kLongest = 1e14;
  struct Mean {
    float size = 0, ns = 0;
  };
  static unsigned bucket(int64_t size) {
    return std::min<unsigned>(std::bit_width(uint64_t(size)), kBuckets - 1);
  }

  std::array<Mean, kBuckets> means_;
  uint64_t known_ = 0;
};

// Whether a model's brief runs end sooner on one thread than on all, while their caller polls on a
// core of its own. A few runs in each period go the other way, to find out.
class Width {
 public:
  bool is_narrow() const {
    const bool better = ns_[true] && ns_[true] < ns_[false];
    return runs_ % kPeriod < kPeriod - kProbes ? better : !better;
  }
  void learn(bool narrow, int64_t ns) {
    int64_t& mean = ns_[narrow];
    mean = mean && ns > mean / 2 ? mean + (std::min(ns, 2 * mean) - mean) / 4 : ns;
    ++runs_;
  }

 private:
  static constexpr unsigned kPeriod = 256, kProbes = 8;
  int64_t ns_[2] = {};
  unsigned runs_ = 0;
};

}  // namespace opstage
