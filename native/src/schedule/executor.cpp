#include "schedule/executor.hpp"

#include <algorithm>
#include <cstring>

#include "base/denormals.hpp"
#include "ort/outputs.hpp"
#include "ort/value.hpp"

namespace opstage {
namespace {

using ort::api;
using ort::OrtValue;

// How ONNX Runtime's versions say that an output does not fit the place that it was given.
constexpr const char* kMisfits[] = {"OrtValue shape verification failed",
                                    "OrtValue provided for output", "for output: "};

// The arguments of one Run, kept from run to run so that their storage is too.
struct Arguments {
  std::vector<const char*> input_names, output_names;
  std::vector<OrtValue*> inputs, outputs;

  void release() {
    for (auto* values : {&inputs, &outputs}) {
      for (OrtValue* value : *values) api.ReleaseValue(value);
      values->clear();
    }
    input_names.clear();
    output_names.clear();
  }
};

OrtValue* empty_sequence(const Executor::Input& input) {
  if (!input.empty) throw Error("input '" + input.name + "' cannot be empty", Error::Kind::input);
  const char* name = "empty";
  return ort::get<OrtValue*>(api.Run, input.empty->handle(), nullptr, nullptr, nullptr, 0, &name,
                             1);
}

bool borrows_from_gpu(const Job& job) {
  return std::ranges::any_of(job.inputs, [](auto& i) { return i.value.gpu.has_value(); }) ||
         std::ranges::any_of(job.outputs, [](auto& o) { return o.target && o.target->gpu; });
}

}  // namespace

std::shared_ptr<Block> Job::allocate(size_t size, bool on_gpu) {
  return executor->allocate(size, *lane->stream, on_gpu);
}

Error Job::explain(const Error& reported) const {
  const bool says_why = error && (!refusal || std::strstr(error->what(), refusal->what()));
  if (says_why) return *error;
  if (refusal) return *refusal;
  const std::string_view message = reported.what();
  const bool misfit = std::ranges::any_of(
      kMisfits, [&](auto words) { return message.find(words) != message.npos; });
  if (misfit && std::ranges::any_of(outputs, [](auto& o) { return o.target.has_value(); })) {
    std::string given;
    for (const Output& output : outputs) {
      if (!output.target) continue;
      given += "into['" + executor->graph().outputs[output.index] + "'] has the shape " +
               spell(output.target->shape) + "; ";
    }
    return Error(given + "that does not fit this run: " + std::string(message), Error::Kind::input);
  }
  return reported;
}

Executor::Executor(std::shared_ptr<Device> device, std::shared_ptr<Allocator> allocator,
                   Identity identity, size_t memory_limit, bool bind_streams)
    : device(std::move(device)),
      identity(std::move(identity)),
      bind_streams_(bind_streams),
      account_(Account::open(allocator, memory_limit)),
      host_account_(allocator->host ? Account::open(allocator->host, SIZE_MAX) : account_),
      remaining_(account_) {}

const Stream& Executor::first_stream() {
  if (lanes_.empty()) device->add_lane(tenant, new_lane());
  return *lanes_.front().stream;
}

void Executor::start(Graph graph) {
  graph_ = std::move(graph);
  needs_gil_ = graph_.wide->needs_gil();
  denormals_are_zero_ = graph_.wide->denormals_are_zero();
  if (device->gpu) graph_.outputs_on_gpu = graph_.wide->outputs_on_gpu();
  first_stream();
}

void Executor::run(Job& job) {
  static const std::string kRun = "run";
  const Span span(device->reports, kRun, identity, *job.lane->stream);
  const Job::Scope scope(job);
  const Denormals denormals(denormals_are_zero_);
  try {
    if (device->backend->gone()) throw Error("the device is gone");
    device->gpu ? run_and_wait(job) : run_graph(job);
    for (Job::Output& output : job.outputs) ort::unshare(output.value, job);
  } catch (...) {
    if (device->backend->gone()) throw Error(current_error().what(), Error::Kind::lost);
    const Error error = job.explain(current_error());
    if (error.kind == Error::Kind::memory) {
      device->reports.notify({"memory", identity, 0, std::nullopt, error.what()});
    }
    throw error;
  }
}

// Even after a failure, the GPU may still be using what the job borrows.
void Executor::run_and_wait(Job& job) {
  const Gpu::Current current(device->gpu);
  std::exception_ptr failure;
  try {
    // A tensor's library has only our stream wait for its work. ONNX Runtime copies between that
    // tensor and the host on the legacy stream, which waits for neither.
    if (borrows_from_gpu(job)) device->gpu->synchronize(job.lane->stream->handle);
    run_graph(job);
  } catch (...) {
    failure = std::current_exception();
  }
  if (!device->backend->gone()) device->gpu->synchronize(job.lane->stream->handle);
  job.uploads.clear();
  if (failure) std::rethrow_exception(failure);
  if (device->backend->gone()) throw Error("the device is gone");
}

void Executor::run_graph(Job& job) {
  thread_local Arguments storage;
  const std::unique_ptr<Arguments, void (*)(Arguments*)> arguments(
      &storage, [](Arguments* used) { used->release(); });
  auto& [input_names, output_names, inputs, outputs] = *arguments;
  for (const auto& [index, value] : job.inputs) {
    const Input& input = graph_.inputs[index];
    const bool empty = value.kind == Value::Kind::sequence && value.items.empty();
    input_names.push_back(input.name.c_str());
    inputs.push_back(empty ? empty_sequence(input) : ort::lend(value).release());
  }
  for (Job::Output& output : job.outputs) {
    output_names.push_back(graph_.outputs[output.index].c_str());
    outputs.push_back(place_for(output, job).release());
  }
  const ort::Session& session = job.threads > 1 ? *graph_.wide : *graph_.narrow;
  ort::check(api.Run(session.handle(), job.lane->options.get(), input_names.data(), inputs.data(),
                     inputs.size(), output_names.data(), outputs.size(), outputs.data()));
  if (job.refusal) throw *job.refusal;
  // All are taken before any is copied, since a target may be an input that is an output too.
  for (size_t i = 0; i < outputs.size(); ++i) take(job.outputs[i], outputs[i], job);
  for (Job::Output& output : job.outputs) fill_target(output, job);
}

std::shared_ptr<Stream> Executor::create_stream(std::optional<std::string> key) {
  Backend& backend = *device->backend;
  auto step = [&](const char* kind, uint64_t stream, auto hook) {
    try {
      if (backend.gone()) throw Error("the device is gone");
      return hook();
    } catch (...) {
      const Error error = current_error().of(kind + std::string(" failed: "));
      device->reports.notify({kind, identity, stream, key, error.what()});
      throw error.of("cannot make a stream: ");
    }
  };
  auto stream = std::make_shared<Stream>(
      device->pool, key, step("create", 0, [&] { return backend.create_stream(); }));
  device->reports.notify({"create", identity, stream->id, key});
  if (!key || !bind_streams_) return stream;
  try {
    step("bind", stream->id, [&] { backend.bind(stream->handle); });
  } catch (const Error&) {
    step("destroy", stream->id, [&] { backend.destroy(stream->handle); });
    device->reports.notify({"destroy", identity, stream->id, key});
    throw;
  }
  stream->bound = true;
  device->reports.notify({"bind", identity, stream->id, key});
  return stream;
}

Lane& Executor::new_lane() {
  auto options = ort::make(api.ReleaseRunOptions, api.CreateRunOptions);
  auto stream = create_stream(std::nullopt);
  std::lock_guard lock(streams_);
  return lanes_.emplace_back(Lane{std::move(stream), std::move(options)});
}

Stream* Executor::find_attached(std::string_view key) {
  std::shared_lock lock(streams_);
  auto found = attached_.find(key);
  return found == attached_.end() ? nullptr : found->second.get();
}

Stream* Executor::attached_stream(std::string_view key) {
  if (key.empty()) return nullptr;
  if (Stream* stream = find_attached(key)) return stream;
  std::lock_guard creating(creating_);
  if (Stream* stream = find_attached(key)) return stream;
  try {
    auto stream = create_stream(std::string(key));
    std::lock_guard lock(streams_);
    return attached_.emplace(key, std::move(stream)).first->second.get();
  } catch (const Error&) {
    return nullptr;
  }
}

std::shared_ptr<Block> Executor::allocate(size_t size, const Stream& stream, bool on_gpu) {
  return (on_gpu ? account_ : host_account_)->allocate(size, stream.handle);
}

MemoryStats Executor::memory_stats() const {
  auto account = remaining_.lock();
  return account ? account->stats() : Counters().read();
}

void Executor::join() {
  device->join(tenant);
  if (device->gpu && account_) account_->forget_stream();
}

std::vector<std::shared_ptr<Stream>> Executor::attached_streams() {
  std::vector<std::shared_ptr<Stream>> streams;
  std::shared_lock lock(streams_);
  for (auto& [_, stream] : attached_) streams.push_back(stream);
  std::ranges::sort(streams, {}, &Stream::id);
  return streams;
}

std::vector<std::shared_ptr<Stream>> Executor::main_streams() {
  std::vector<std::shared_ptr<Stream>> streams;
  std::shared_lock lock(streams_);
  for (Lane& lane : lanes_) streams.push_back(lane.stream);
  return streams;
}

void Executor::release_memory() {
  for (auto* held : {&account_, &host_account_}) {
    if (auto account = std::exchange(*held, nullptr)) account->close();
  }
  std::lock_guard lock(streams_);
  attached_.clear();
  lanes_.clear();
}

}  // namespace opstage
