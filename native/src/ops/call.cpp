#include "ops/call.hpp"

#include <algorithm>
#include <cstring>

#include "base/spin.hpp"
#include "schedule/executor.hpp"

// Null unless ThreadSanitizer is in the process. It cannot see ONNX Runtime's pool hand work over.
extern "C" [[gnu::weak]] void __tsan_acquire(void*);
extern "C" [[gnu::weak]] void __tsan_release(void*);

namespace opstage {
namespace {
constexpr size_t kRangesPerThread = 4;
thread_local bool inside_parallel_for = false;
}  // namespace

Call::Call(Node& node, const std::vector<int>& output_types, bool on_gpu, Job& job,
           Invocation& engine)
    : node_(node),
      job_(job),
      engine_(engine),
      inputs_(node.spec.inputs.size()),
      outputs_(node.spec.outputs.size()) {
  if (on_gpu) branches_.emplace(*job.executor->device->gpu, main_stream().handle);
  for (size_t slot = 0, index = 0; slot < inputs_.size(); ++slot) {
    if (node.spec.inputs[slot]) engine.view_input(index++, inputs_[slot]);
  }
  for (size_t slot = 0, index = 0; slot < outputs_.size(); ++slot) {
    if (!node.spec.outputs[slot]) continue;
    outputs_[slot].type = output_types[index];
    outputs_[slot].index = index++;
  }
}

void Call::run() {
  if (job_.profiled && !job_.first_op_at) job_.first_op_at = now_ns();
  kernel = node_.observe(inputs_);
  node_.enter(job_);
  era_ = node_.persistent.era();
  job_.inside_op = true;
  attempt(main_stream(), [this] { node_.execute(*this); });
  try {
    join(nullptr);
    if (released_ && on_gpu()) follow_background_work();
  } catch (...) {
    fail(current_error());
  }
  era_.reset();
  job_.inside_op = false;
  node_.leave();
  throw_if_failed();
  if (cancelled()) throw cancellation();  // The op may have stopped halfway.
  for (size_t slot = 0; slot < outputs_.size(); ++slot) {
    if (outputs_[slot].type && !outputs_[slot].value) {
      throw Error("it returned without making output " + std::to_string(slot));
    }
  }
}

void Call::attempt(const Stream& stream, const std::function<void()>& work) {
  std::optional<Span> span;
  if (&stream != &main_stream() || !job_.profiled) {
    span.emplace(job_.executor->device->reports, node_.spec.label, job_.executor->identity, stream);
  }
  try {
    work();
  } catch (...) {
    fail(current_error());
  }
}

void Call::fail(const Error& error) {
  std::lock_guard lock(mutex_);
  if (!failure_) failure_ = error;
  failed_ = true;
}

void Call::throw_if_failed() {
  if (failed_) throw *failure_;
}

const TensorView& Call::output(size_t slot, std::span<const int64_t> shape) {
  if (!output_type(slot)) throw Error("the node has no output " + std::to_string(slot));
  element_count(shape);  // Refuses an impossible shape.
  std::lock_guard lock(mutex_);
  Output& output = outputs_[slot];
  if (!output.value) {
    // The op may ask from any thread, and the memory is still this run's.
    const Job::Scope scope(job_);
    try {
      output.value = engine_.make_output(output.index, shape, output.view);
    } catch (const Error& error) {
      throw job_.explain(error);
    }
  }
  if (!std::ranges::equal(shape, output.view.sizes())) {
    throw Error("output " + std::to_string(slot) + " already has the shape " +
                spell(output.view.sizes()) + ", not " + spell(shape));
  }
  return output.view;
}

void Call::set_string(size_t slot, size_t element, std::string_view text) {
  std::lock_guard lock(mutex_);
  if (output_type(slot) != OPSTAGE_STRING || element >= outputs_[slot].view.count) {
    throw Error("output " + std::to_string(slot) + " has no string " + std::to_string(element));
  }
  engine_.set_string(outputs_[slot].value, element, text);
}

std::shared_ptr<Block> Call::allocate(size_t size) { return job_.allocate(size, on_gpu()); }

void* Call::workspace(size_t size) {
  auto block = allocate(size);
  std::lock_guard lock(mutex_);
  return workspaces_.emplace_back(std::move(block))->data;
}

void* Call::persistent(std::string_view key, size_t size) {
  return node_.persistent.get(key, size, [this, size] {
    auto block = allocate(size);
    if (on_gpu()) {
      branches_->gpu.zero(branches_->main, block->data, size);
      branches_->fork_again();
    } else {
      std::memset(block->data, 0, size);
    }
    return block;
  });
}

void Call::release_persistent(std::string_view key) {
  released_ = true;
  node_.persistent.release(key);
}

// A GPU's memory is reused in the main stream's order, and background work is not joined to that.
void Call::follow_background_work() {
  Gpu& gpu = branches_->gpu;
  for (auto& stream : job_.executor->attached_streams()) {
    gpu.wait(branches_->main, gpu.record(stream->handle));
  }
}

const void* Call::arguments(const void* data, size_t size) {
  void* copy = workspace(size);
  if (size == 0) return copy;
  if (!on_gpu()) return std::memcpy(copy, data, size);
  // The driver may read the source at any time before the stream gets to the copy.
  auto source = job_.allocate(size);
  std::memcpy(source->data, data, size);
  std::lock_guard lock(mutex_);
  branches_->gpu.copy(branches_->main, copy, job_.uploads.emplace_back(source)->data, size);
  branches_->fork_again();
  return copy;
}

bool Call::cancelled() const { return job_.cancelled; }

Stream& Call::main_stream() const { return *job_.lane->stream; }

Stream* Call::attached_stream(std::string_view key) {
  Stream* stream = job_.executor->attached_stream(key);
  if (stream && on_gpu()) branches_->fork(stream->handle);
  return stream;
}

void Call::check_ours(const Stream& stream) const {
  if (stream.key ? job_.executor->find_attached(*stream.key) != &stream
                 : &main_stream() != &stream) {
    throw Error("it used a stream of another executor, or the main stream of another run");
  }
}

void Call::launch(Stream& stream, std::function<void()> work) {
  check_ours(stream);
  if (on_gpu()) branches_->fork(stream.handle);
  if (!stream.key || on_gpu()) return attempt(stream, work);
  std::lock_guard lock(mutex_);
  auto found = std::ranges::find(launches_, &stream, [](auto& pair) { return pair.first; });
  auto& last = found == launches_.end() ? launches_.emplace_back(&stream, 0) : *found;
  last.second = stream.push([this, &stream, work = std::move(work)] { attempt(stream, work); });
}

void Call::launch_background(Stream& stream, std::function<void()> work) {
  check_ours(stream);
  if (!stream.key) throw Error("background work needs an attached stream, not the main one");
  // In this order, so that the work is destroyed while its code is still mapped.
  struct Background {
    std::shared_ptr<const Kernel> kernel;
    std::shared_ptr<Node> node;
    std::shared_ptr<Executor> executor;
    std::shared_ptr<PersistentMemory::Era> era;
    std::function<void()> work;
  };
  auto task = [&stream,
               held = Background{kernel, node_.shared_from_this(),
                                 job_.executor->shared_from_this(), era_, std::move(work)}] {
    Reports& reports = held.executor->device->reports;
    const std::string& label = held.node->spec.label;
    const Span span(reports, label, held.executor->identity, stream);
    try {
      held.work();
    } catch (...) {
      const Error error = current_error().of("background work of " + label + " failed: ");
      reports.notify({"background", held.executor->identity, stream.id, stream.key, error.what()});
    }
  };
  if (!on_gpu()) return void(stream.push(std::move(task)));
  branches_->detach(stream.handle);
  task();
}

void Call::join(Stream* only) {
  if (on_gpu()) return branches_->join(only ? only->handle : 0);
  // Two streams' work that each joined everything would wait for each other.
  if (!only && Stream::inside_work()) {
    throw Error(
        "launched work cannot join every stream, since it is on one of them; name the stream to "
        "join");
  }
  // Launched work may launch more, so go round until nothing new has come.
  for (;;) {
    std::unique_lock lock(mutex_);
    auto pending = std::ranges::find_if(launches_, [&](auto& last) {
      return (!only || last.first == only) && !last.first->reached(last.second);
    });
    if (pending == launches_.end()) return;
    const auto [stream, ticket] = *pending;
    lock.unlock();
    stream->join(ticket);
  }
}

Event& Call::record(Stream& stream) {
  check_ours(stream);
  std::lock_guard lock(mutex_);
  return events_.emplace_back(Event{stream.shared_from_this(), stream.last(),
                                    on_gpu() ? branches_->gpu.record(stream.handle) : nullptr});
}

void Call::wait(Stream& stream, const Event& event) {
  if (on_gpu()) {
    launch(stream, [&] { branches_->gpu.wait(stream.handle, event.on_gpu); });
  } else {
    launch(stream, [event] { event.stream->join(event.ticket); });
  }
  if (!stream.key) throw_if_failed();
}

void Call::parallel_for(size_t count, const std::function<void(size_t, size_t)>& work) {
  struct Loop {
    Call& call;
    const std::function<void(size_t, size_t)>& work;
    size_t count, ranges;
    size_t start(size_t range) const {
      return count / ranges * range + std::min(range, count % ranges);
    }
  } loop{*this, work, count, std::min(count, job_.threads * kRangesPerThread)};
  if (count == 0) return;
  if (job_.threads == 1 || inside_parallel_for) return work(0, count);
  auto run_range = [](void* data, size_t range) {
    auto& loop = *static_cast<Loop*>(data);
    if (__tsan_acquire) __tsan_acquire(&loop.count);
    const Gpu::Current current(loop.call.on_gpu() ? &loop.call.branches_->gpu : nullptr);
    inside_parallel_for = true;
    try {
      loop.work(loop.start(range), loop.start(range + 1));
    } catch (...) {
      loop.call.fail(current_error());
    }
    inside_parallel_for = false;
    if (__tsan_release) __tsan_release(&loop.ranges);
  };
  if (__tsan_release) __tsan_release(&loop.count);
  engine_.parallel_for(run_range, loop.ranges, &loop);
  if (__tsan_acquire) __tsan_acquire(&loop.ranges);
  throw_if_failed();
}

}  // namespace opstage
