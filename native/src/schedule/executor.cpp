#include "schedule/executor.hpp"

#include <algorithm>
#include <cstring>

#include "base/denormals.hpp"
#include "schedule/steps.hpp"

namespace opstage {
namespace {

bool borrows_from_gpu(const Arguments& arguments) {
  return std::ranges::any_of(arguments.inputs, [](auto& i) { return i.value.gpu.has_value(); }) ||
         std::ranges::any_of(arguments.outputs, [](auto& o) { return o.target && o.target->gpu; });
}

int64_t elements(const Value& value) {
  int64_t count = value.kind == Value::Kind::tensor ? element_count(value.shape) : 0;
  for (const Value& item : value.items) count += elements(item);
  return count;
}

}  // namespace

std::shared_ptr<Block> Job::allocate(size_t size, bool on_gpu) {
  return executor->allocate(size, *lane->stream, on_gpu);
}

Error Job::explain(const Error& reported) const {
  if (reported.kind == Error::Kind::input && !refusal) return reported;  // No op is to blame.
  const bool says_why = error && (!refusal || std::strstr(error->what(), refusal->what()));
  return says_why ? *error : refusal.value_or(reported);
}

Executor::Executor(std::shared_ptr<Scheduler> scheduler, std::shared_ptr<Allocator> allocator,
                   Identity identity, Settings settings)
    : scheduler(std::move(scheduler)),
      device(this->scheduler->device),
      identity(std::move(identity)),
      settings_(settings),
      account_(Account::open(allocator, settings.memory_limit)),
      host_account_(allocator->host ? Account::open(allocator->host, SIZE_MAX) : account_),
      remaining_(account_) {
  // On a GPU it has one main stream, so its runs take turns.
  client.most_runs = device->gpu ? 1 : settings.max_concurrency;
}

const Stream& Executor::first_stream() {
  if (lanes_.empty()) scheduler->add_lane(client, new_lane());
  return *lanes_.front().stream;
}

void Executor::start(std::unique_ptr<const Graph> graph) {
  graph_ = std::move(graph);
  first_stream();
}

void Executor::batch(Layout layout, int64_t max_size, bool proved) {
  client.most_rows = max_size;
  client.counts_tokens =
      std::ranges::any_of(layout.inputs, [](auto& axes) { return !axes.padded.empty(); });
  batcher_ = std::make_unique<Batcher>(std::move(layout), proved);
}

void Executor::carry(StatePlan plan) {
  const auto batcher = std::move(batcher_);
  sequencer_ = std::make_unique<Sequencer>(std::move(plan),
                                           batcher ? std::optional(batcher->layout) : std::nullopt,
                                           graph_->inputs.size());
  sequencer_->claims->of_all = device->claimed;
}

bool Executor::measure(const Arguments& request, Ticket& ticket) const {
  if (batcher_) return batcher_->layout.measure(request, ticket);
  for (const Input& input : request.inputs) ticket.size += elements(input.value);
  return true;
}

void Executor::run(Job& job) try {
  Request& first = job.request(0);
  if (first.sequence) return run_steps(*sequencer_, job);
  if (!first.experiment.empty()) return batcher_->experiment(job, first), first.completed();
  if (!job.as_it_came()) return batcher_->run(job);
  for (Output& output : first.outputs)
    output.value = {};  // A batch that failed may have left some.
  run_graph(job, first);
  first.completed();
} catch (const Error& error) {
  // A batch is tried again in halves, and an experiment fails nobody's request.
  if (error.kind == Error::Kind::memory && job.tickets.size() == 1 && job.request(0).counted) {
    device->reports.notify({"memory", identity, 0, std::nullopt, error.what()});
  }
  throw;
}

void Executor::run_graph(Job& job, Arguments& arguments) {
  static const std::string kRun = "run";
  const Span span(device->reports, kRun, identity, *job.lane->stream);
  const Job::Scope scope(job);
  const Denormals denormals(graph_->denormals_are_zero);
  try {
    if (device->backend->gone()) throw Error("the device is gone");
    device->gpu ? run_and_wait(job, arguments) : graph_->run(job, arguments);
  } catch (...) {
    if (device->backend->gone()) throw Error(current_error().what(), Error::Kind::lost);
    throw job.explain(current_error());
  }
}

// Even after a failure, the GPU may still be using what the job borrows.
void Executor::run_and_wait(Job& job, Arguments& arguments) {
  const Gpu::Current current(device->gpu);
  std::exception_ptr failure;
  try {
    // A tensor's library has only our stream wait for its work. ONNX Runtime copies between that
    // tensor and the host on the legacy stream, which waits for neither.
    if (borrows_from_gpu(arguments)) device->gpu->synchronize(job.lane->stream->handle);
    graph_->run(job, arguments);
  } catch (...) {
    failure = std::current_exception();
  }
  if (!device->backend->gone()) device->gpu->synchronize(job.lane->stream->handle);
  job.uploads.clear();
  if (failure) std::rethrow_exception(failure);
  if (device->backend->gone()) throw Error("the device is gone");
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
  if (!key || !settings_.bind_streams) return stream;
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
  auto brake = settings_.new_brake();
  auto stream = create_stream(std::nullopt);
  std::lock_guard lock(streams_);
  return lanes_.emplace_back(Lane{std::move(stream), std::move(brake)});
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

size_t Executor::room(size_t free_on_host) const { return account_->room(free_on_host); }

MemoryStats Executor::memory_stats() const {
  auto account = remaining_.lock();
  return account ? account->stats() : Counters().read();
}

void Executor::join() {
  scheduler->join(client);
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
