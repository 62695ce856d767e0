#pragma once

#include "schedule/carrier.hpp"
#include "schedule/layout.hpp"

namespace opstage {

// Opens one model's sequences, and says which of their steps may share a run. Any thread may call
// it.
class Sequencer {
 public:
  // A long prompt runs this many tokens at a time: fewer while other sequences are open.
  static constexpr int64_t kChunk = 64, kLoneChunk = 512;
  // Which answers from batches are compared with those that the steps get alone.
  enum class Checks { none, some, all };

  // Without a layout, each step runs alone.
  Sequencer(StatePlan plan, std::optional<Layout> layout, size_t inputs);

  // `initial` has a value, or none, for each carry. Null if other sequences leave it no room,
  // in the model's budget or in half of the bytes that the runtime could hold.
  std::shared_ptr<Sequence> open(std::vector<Value> initial, int64_t position, size_t runtime_room);
  // Readies a step for the scheduler. Throws if it does not fit its sequence.
  void measure(Request& step) const;
  // Claims the room that the sequence needs with these values. Throws if there is none.
  void claim(Sequence& sequence, const std::vector<Value>& values);
  // A copy of a carried tensor after the last step; or only of what that step wrote, if anything.
  Value read(const Sequence& sequence, size_t carry, bool only_written,
             const Carrier& carrier) const;
  // The shape of one row of a cache: with room for every position, and a whole number of pages.
  Shape cache_shape(const Carry& carry) const;
  size_t cache_bytes(int64_t positions) const;

  const StatePlan plan;
  const std::optional<Layout> layout;
  const std::shared_ptr<Claims> claims = std::make_shared<Claims>();
  std::vector<bool> supplied;                   // For each input, whether callers leave it out.
  std::vector<std::optional<size_t>> carry_of;  // For each output.
  bool in_place = false;

  // What runs have shown of each carry: that it has an entry for each position, or is only read.
  struct Habit {
    std::atomic<bool> grows{false}, rests{false};
  };
  std::vector<Habit> habits;
  std::atomic<bool> pads{false};
  std::atomic<bool> chunks{false};  // Whether a prompt may be run a part at a time.
  std::atomic<Checks> joined_checks{Checks::all}, padded_checks{Checks::all};
  std::atomic<uint64_t> unproved_answers{0};

 private:
  bool is_steady(const Request& step) const;
  uint64_t key_of(const Request& step) const;
  size_t bytes_for(const std::vector<Value>& values) const;
  bool raise_claim(Sequence& sequence, size_t bytes);
};

}  // namespace opstage
