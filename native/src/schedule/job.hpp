#pragma once

#include <optional>

#include "memory/value.hpp"
#include "ort/environment.hpp"
#include "schedule/stream.hpp"

namespace opstage {

class Executor;

// What a run needs to itself while it runs.
struct Lane {
  std::shared_ptr<Stream> stream;
  ort::Owned<ort::OrtRunOptions> options;
};

// One run of a graph. Its submitter keeps it, and what it borrows, until the device hands it back.
struct Job {
  struct Input {
    size_t index;
    Value value;
  };
  struct Output {
    size_t index;
    Value value;
    std::optional<Value> target;  // The caller's own memory for it.
    bool direct = false;          // Whether the graph may write there, or it must be copied.
  };
  enum class State { queued, running, done };

  // Makes a job the one that this thread's allocations and ops belong to.
  class Scope {
   public:
    explicit Scope(Job& job) : outer_(std::exchange(current, &job)) {}
    ~Scope() { current = outer_; }

   private:
    Job* outer_;
  };
  static inline thread_local Job* current = nullptr;

  std::shared_ptr<Block> allocate(size_t size, bool on_gpu = false);
  // The real reason for a failure that ONNX Runtime reports.
  Error explain(const Error& reported) const;

  std::shared_ptr<Executor> executor;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::optional<Error> error;
  std::optional<Error> refusal;  // Why our allocator refused ONNX Runtime.
  std::atomic<bool> cancelled{false};
  bool crowded = false;  // More work is on its way, so it must not take every thread.
  bool counted = true;   // False for a run that no caller asked for.
  std::vector<std::shared_ptr<Block>> uploads;  // What the GPU may read until the run has ended.

  // The device's, under its lock.
  std::atomic<State> state{State::queued};
  bool polled = false;
  size_t threads = 1;
  Lane* lane = nullptr;
  int64_t queued_at = 0, cancelled_at = 0;
  Job *previous = nullptr, *next = nullptr;
};

// Jobs in order, any of which can leave at once.
class JobList {
 public:
  void push(Job& job) {
    job.previous = last_, job.next = nullptr;
    (last_ ? last_->next : first_) = &job;
    last_ = &job;
    ++size_;
  }
  void remove(Job& job) {
    (job.previous ? job.previous->next : first_) = job.next;
    (job.next ? job.next->previous : last_) = job.previous;
    --size_;
  }
  Job* pop() {
    Job* job = first_;
    if (job) remove(*job);
    return job;
  }
  Job* first() const { return first_; }
  size_t size() const { return size_; }

 private:
  Job *first_ = nullptr, *last_ = nullptr;
  size_t size_ = 0;
};

}  // namespace opstage
