#pragma once

#include "schedule/request.hpp"
#include "schedule/stream.hpp"

namespace opstage {

// Stops a run before its next node. Any thread may use it.
class Brake {
 public:
  virtual ~Brake() = default;
  virtual void set(bool on) = 0;
};

// What a run needs to itself while it runs.
struct Lane {
  std::shared_ptr<Stream> stream;
  std::unique_ptr<Brake> brake;
};

// One run of a graph.
struct Job : Plan {
  // Makes a job the one that this thread's allocations and ops belong to.
  class Scope {
   public:
    explicit Scope(Job& job) : outer_(std::exchange(current, &job)) {}
    ~Scope() { current = outer_; }

   private:
    Job* outer_;
  };
  static inline thread_local Job* current = nullptr;

  Request& request(size_t index) const { return static_cast<Request&>(*tickets[index]); }
  std::shared_ptr<Block> allocate(size_t size, bool on_gpu = false);
  // The real reason for a failure that the engine reports.
  Error explain(const Error& reported) const;

  Executor* executor = nullptr;
  std::optional<Error> error;
  std::optional<Error> refusal;  // Why our allocator refused the engine.
  bool in_wide_session = false;  // Even a narrow run is, until the model has a narrow session.
  std::atomic<bool> cancelled{false};
  std::atomic<bool> passed{false};  // Another run has started that it may have to yield to.
  bool inside_op = false;           // A user's code may hold any lock, so it does not yield there.
  std::vector<std::shared_ptr<Block>> uploads;  // What the GPU may read until the run has ended.
  bool profiled = false;                        // The engine traces its nodes, custom ops too.
  int64_t first_op_at = 0;                      // If so, when it first called one of those.

  // The scheduler's, under its lock.
  Lane* lane = nullptr;
  int64_t cancelled_at = 0, next_yield_at = 0;
};

// A model as the engine has loaded it. Any number of threads may run it at once.
class Graph {
 public:
  struct Parameter {
    std::string name;
    int type;                    // Zero if it is no tensor.
    std::optional<Shape> shape;  // -1 for any size.
    bool optional;
  };

  virtual ~Graph() = default;
  // Fills in the outputs, or their targets, or throws.
  virtual void run(Job& job, Arguments& arguments) const = 0;

  std::vector<Parameter> inputs;
  std::vector<std::string> outputs;
  bool needs_gil = false, denormals_are_zero = false;
};

// The error for an `into` array that an output of this shape does not fit.
inline void check_fits(const Graph& graph, const Output& output, std::span<const int64_t> shape) {
  if (std::ranges::equal(shape, output.target->shape)) return;
  throw Error("into['" + graph.outputs[output.index] + "'] has the shape " +
                  spell(output.target->shape) + ", and the output has " + spell(shape),
              Error::Kind::input);
}

}  // namespace opstage
