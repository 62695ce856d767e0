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
  bool own_mask;     // The mask was added to the graph, and only steps that are padded need it.
  size_t budget;     // The bytes that all sequences together may claim.
};

// The bytes that open sequences may come to hold, and their number.
struct Claims {
  std::atomic<size_t> bytes{0}, largest{0}, open{0};
  std::shared_ptr<std::atomic<size_t>> of_all;  // The bytes, over all of the runtime's models.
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
  ~Sequence() { claims->bytes -= claim, *claims->of_all -= claim, --claims->open; }
  Sequence(const Sequence&) = delete;

  // Says that the caller has had the answers to this many steps.
  void keep(uint64_t answered) {
    if (answered > steps) std::swap(kept, next), steps = answered;
    next.values.clear(), part.clear(), written.clear();
  }

  State kept, next;
  uint64_t steps = 0;
  // For each carry that is in place. What lies past `kept.position` means nothing.
  std::vector<std::unique_ptr<Pages>> cache;
  std::vector<std::shared_ptr<void>> charges;  // For the cache,
  int64_t charged = 0;                         // up to this position.

  int64_t tokens = 0, done = 0;  // Of the step under way.
  bool chunked = false, repeated = false;
  std::vector<Value> part;  // The state after the chunks that are done.
  Company company;
  // If its answer is to be compared: for each carry, a copy on the host of what it wrote.
  std::vector<Value> written;
  int64_t probe = 0;  // Unless zero, this is no caller's, and runs so many tokens at a time.

  const std::shared_ptr<Claims> claims;
  size_t claim = 0;
};

}  // namespace opstage
