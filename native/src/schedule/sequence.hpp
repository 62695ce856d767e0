// What a model carries from step to step, and what one sequence holds of it.
#pragma once

#include "memory/pages.hpp"

namespace opstage {

// An output, and the input that it feeds in the next step.
struct Carry {
  size_t input, output;
  int type;
  Shape zeros;                         // Of its first value, unless the caller gives one.
  std::optional<size_t> rows, length;  // Axes. It has a length if the model leaves a size open.
  bool in_place;                       // The graph appends to it where it is.
};

// It never changes once it is made.
struct StatePlan {
  struct Output {
    std::optional<size_t> tokens;  // The axis that has an entry for each of the step's tokens.
    bool steady;                   // Its shape does not depend on the position.
  };

  std::vector<Carry> carried;
  // Inputs that are supplied. `later` is false for a step at position zero.
  std::optional<size_t> mask, positions, later;
  std::vector<size_t> tokens;  // The inputs that have the step's tokens on axis 1.
  std::vector<Output> outputs;
  int64_t capacity;  // Zero for none.
  bool chunks;       // Whether a prompt may be run a part at a time.
  size_t budget;     // The bytes that all sequences together may claim.
};

// The bytes that open sequences may come to hold, and their number.
struct Claims {
  std::atomic<size_t> bytes{0}, largest{0}, open{0};
};

// At most one of its steps is in the scheduler at a time, and meanwhile only that step's run may
// touch it. A step reads `kept` and writes `next`, so one that is not kept has changed nothing.
struct Sequence {
  struct State {
    std::vector<Value> values;  // One for each carry; none where that is zeros, or in the cache.
    int64_t position = 0;
  };
  // What is known of the run that answered the last step.
  struct Company {
    bool padded = false, varied = false;
  };

  explicit Sequence(std::shared_ptr<Claims> claims) : claims(std::move(claims)) {
    ++this->claims->open;
  }
  ~Sequence() { claims->bytes -= claim, --claims->open; }
  Sequence(const Sequence&) = delete;

  // Says that the caller has had the answers to this many steps.
  void keep(uint64_t answered) {
    if (answered > steps) std::swap(kept, next), steps = answered;
    next.values.clear();
  }

  State kept, next;
  uint64_t steps = 0;
  // For each carry that is in place. What lies past `kept.position` means nothing.
  std::vector<std::unique_ptr<Pages>> cache;
  std::vector<std::shared_ptr<void>> charges;  // For the cache,
  int64_t charged = 0;                         // up to this position.

  int64_t tokens = 0, done = 0;  // Of the step under way.
  bool chunked = false;
  Company company;

  const std::shared_ptr<Claims> claims;
  size_t claim = 0;
};

}  // namespace opstage
