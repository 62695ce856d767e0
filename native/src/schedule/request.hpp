#pragma once

#include <optional>

#include "memory/value.hpp"
#include "schedule/ticket.hpp"

namespace opstage {

class Executor;
struct Sequence;

struct Input {
  size_t index;
  Value value;
};

struct Output {
  size_t index;
  Value value;
  std::optional<Value> target;  // The caller's own memory for it.
  bool direct = false;          // Whether the graph may write there, or it must be copied.
  bool stays =
      false;  // With no target, its value is to be left on the GPU. Such outputs come last.
};

struct Arguments {
  std::vector<Input> inputs;
  std::vector<Output> outputs;
};

// An output of a batch that cannot be shared out among its requests.
struct Misfit {
  size_t output;
  std::string how;
  bool padding;  // Whether that only rules out padding.
};

// One call of a model. Its submitter keeps it, and what it borrows, until it is handed back.
struct Request : Ticket, Arguments {
  virtual ~Request() = default;
  // On the thread of its last run, once its outputs are whole.
  virtual void completed() {}

  std::shared_ptr<Executor> executor;
  // If there are any, this is no caller's request, and these run together at its `length`.
  std::vector<Arguments> experiment;
  bool counted = true;                 // It is a caller's, and not made up to try something.
  std::shared_ptr<Sequence> sequence;  // If it is a step of one.
  bool unfinished = false;             // Its last run did only a part, so it is to be queued again.

  std::optional<Error> error;
  std::optional<Misfit> misfit;
  // Unless zero, the length of the batch that made its outputs. They must then be compared with
  // those that it gets alone before the caller sees them, and no target has been written.
  int64_t unchecked = 0;
  std::atomic<int64_t> answered{0};  // Rows.
  std::atomic<bool> cancelled{false}, started{false}, done{false};

  // The scheduler's, under its lock.
  std::atomic<bool> polled{false};   // The caller also reads it without the lock.
  std::atomic<bool> gathers{false};  // Likewise. Its model's runs wait for its poll.
  bool dropped = false;
  size_t runs = 0;  // Those under way with rows of it.
  int64_t queued_at = 0, poll_until = 0;
  int64_t began_at = 0, ended_at = 0, run_rows = 0;
};

}  // namespace opstage
