#pragma once

#include <list>

#include "cuda/branches.hpp"
#include "ops/node.hpp"
#include "schedule/stream.hpp"

namespace opstage {

// A point in a stream's queue.
struct Event {
  std::shared_ptr<Stream> stream;
  Stream::Ticket ticket = 0;
  Gpu::Event on_gpu;
};

// The engine's side of one execution of a node. Indices are among the values that are present.
class Invocation {
 public:
  virtual void view_input(size_t index, TensorView& view) = 0;
  // Gives a handle for `set_string`.
  virtual void* make_output(size_t index, std::span<const int64_t> shape, TensorView& view) = 0;
  virtual void set_string(void* output, size_t element, std::string_view text) = 0;
  virtual void parallel_for(void (*work)(void*, size_t), size_t count, void* data) = 0;

 protected:
  ~Invocation() = default;
};

// One execution of a node, and all that the op borrows for it. Until `run` returns, any thread may
// call the other methods. They fail by throwing.
//
// In a CUDA kernel, memory is on the GPU and streams are the GPU's. Launched work then runs at
// once, to queue kernels, and a join holds up the main stream in place of the caller.
class Call {
 public:
  Call(Node& node, const std::vector<int>& output_types, bool on_gpu, Job& job, Invocation& engine);

  // Executes the op and joins what it launched, even after a failure. Then throws the first one.
  void run();
  void fail(const Error& error);
  bool on_gpu() const { return branches_.has_value(); }
  bool failed() const { return failed_; }
  void throw_if_failed();

  std::span<const TensorView> inputs() const { return inputs_; }
  size_t output_count() const { return outputs_.size(); }
  int output_type(size_t slot) const { return slot < outputs_.size() ? outputs_[slot].type : 0; }
  const TensorView& output(size_t slot, std::span<const int64_t> shape);
  void set_string(size_t slot, size_t element, std::string_view text);

  std::shared_ptr<Block> allocate(size_t size);
  void* workspace(size_t size);
  void* persistent(std::string_view key, size_t size);
  void release_persistent(std::string_view key);
  const void* arguments(const void* data, size_t size);
  bool cancelled() const;

  Stream& main_stream() const;
  Stream* attached_stream(std::string_view key);
  void launch(Stream& stream, std::function<void()> work);
  void launch_background(Stream& stream, std::function<void()> work);
  // Waits for this call's launches on a stream, or on all of them.
  void join(Stream* stream);
  Event& record(Stream& stream);
  void wait(Stream& stream, const Event& event);
  void parallel_for(size_t count, const std::function<void(size_t, size_t)>& work);

  std::shared_ptr<const Kernel> kernel;  // The static kernel that serves this call, if any.

 private:
  struct Output {
    int type = 0;
    size_t index = 0;  // Among those that are present.
    void* value = nullptr;
    TensorView view;
  };
  void check_ours(const Stream& stream) const;
  void follow_background_work();
  void attempt(const Stream& stream, const std::function<void()>& work);

  Node& node_;
  Job& job_;
  Invocation& engine_;
  std::vector<TensorView> inputs_;
  std::atomic<bool> failed_{false}, released_{false};
  std::shared_ptr<PersistentMemory::Era> era_;
  std::optional<Branches> branches_;

  std::mutex mutex_;  // For all below.
  std::vector<Output> outputs_;
  std::vector<std::shared_ptr<Block>> workspaces_;
  std::vector<std::pair<Stream*, Stream::Ticket>> launches_;  // The last on each stream.
  std::list<Event> events_;
  std::optional<Error> failure_;
};

}  // namespace opstage
