#include "ort/graph.hpp"

#include <algorithm>
#include <cstring>

#include "ort/allocator.hpp"
#include "ort/profile.hpp"
#include "ort/prose.hpp"
#include "ort/value.hpp"
#include "schedule/executor.hpp"

namespace opstage::ort {
namespace {

struct RunOptions final : Brake {
  void set(bool on) override {
    check((on ? api.RunOptionsSetTerminate : api.RunOptionsUnsetTerminate)(handle.get()));
  }
  const Owned<OrtRunOptions> handle = make(api.ReleaseRunOptions, api.CreateRunOptions);
};

// The arguments of one Run, kept from run to run so that their storage is too.
struct Lists {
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

void copy(const Value& to, const void* from, Job& job) {
  const size_t size = byte_size(to.type, to.shape);
  if (to.gpu) return job.executor->device->gpu->copy(job.lane->stream->handle, to.data, from, size);
  if (size) std::memcpy(to.data, from, size);
}

// Only a binding can leave an output on the GPU without knowing its shape.
void run_bound(OrtSession* session, const OrtRunOptions* options, Lists& lists,
               const Arguments& arguments, int ordinal) {
  const auto binding = make(api.ReleaseIoBinding, api.CreateIoBinding, session);
  for (size_t i = 0; i < lists.inputs.size(); ++i) {
    check(api.BindInput(binding.get(), lists.input_names[i], lists.inputs[i]));
  }
  for (size_t i = 0; i < lists.outputs.size(); ++i) {
    const OrtAllocator& place =
        arguments.outputs[i].stays ? gpu_allocator(ordinal) : host_allocator();
    check(api.BindOutputToDevice(binding.get(), lists.output_names[i], place.Info(&place)));
  }
  check(api.RunWithBinding(session, options, binding.get()));
  auto* plain = get<OrtAllocator*>(api.GetAllocatorWithDefaultOptions);
  OrtValue** made = nullptr;
  const size_t count = get<size_t>(api.GetBoundOutputValues, binding.get(), plain, &made);
  lists.outputs.assign(made, made + count);
  check(api.AllocatorFree(plain, made));
}

}  // namespace

std::unique_ptr<Brake> new_brake() { return std::make_unique<RunOptions>(); }

SessionGraph::SessionGraph(std::shared_ptr<Session> wide, std::shared_ptr<Session> narrow)
    : wide_(std::move(wide)), narrow_(std::move(narrow)) {
  needs_gil = wide_->needs_gil();
  denormals_are_zero = wide_->denormals_are_zero();
}

void SessionGraph::run(Job& job, Arguments& arguments) const {
  thread_local Lists storage;
  std::unique_ptr<Lists, void (*)(Lists*)> lists(&storage, [](Lists* used) { used->release(); });
  auto& [input_names, output_names, given, made] = *lists;
  for (const Input& input : arguments.inputs) {
    input_names.push_back(inputs[input.index].name.c_str());
    given.push_back(give(input));
  }
  for (Output& output : arguments.outputs) {
    output_names.push_back(outputs[output.index].c_str());
    made.push_back(place_for(output, arguments, job).release());
  }
  const bool profiled =
      job.executor->device->reports.tracing_nodes() && narrow_->wait_until_ready(job.cancelled);
  job.in_wide_session = !profiled && (job.threads > 1 || !narrow_->ready());
  const Session& session = job.in_wide_session ? *wide_ : *narrow_;
  OrtRunOptions* options = static_cast<RunOptions&>(*job.lane->brake).handle.get();
  try {
    std::optional<Profile> profile;
    if (profiled) profile.emplace(job, session, options);
    if (!arguments.outputs.empty() && arguments.outputs.back().stays) {
      run_bound(session.handle_to_run(), options, *lists, arguments,
                job.executor->device->gpu->ordinal);
    } else {
      check(api.Run(session.handle_to_run(), options, input_names.data(), given.data(),
                    given.size(), output_names.data(), made.size(), made.data()));
    }
  } catch (const Error& reported) {
    throw explain(reported, arguments);
  }
  if (job.refusal) throw *job.refusal;
  // All are taken before any is copied, since a target may be an input that is an output too.
  for (size_t i = 0; i < made.size(); ++i) take(arguments.outputs[i], made[i], job);
  for (Output& output : arguments.outputs) {
    if (!output.target) continue;
    if (!output.direct) copy(*output.target, output.value.data, job);
    output.value = {};
  }
  lists.reset();
  for (Output& output : arguments.outputs) unshare(output.value, job);
}

OrtValue* SessionGraph::give(const Input& input) const {
  const Value& value = input.value;
  if (value.kind != Value::Kind::sequence || !value.items.empty()) return lend(value).release();
  const std::shared_ptr<Session>& empty = empties[input.index];
  if (!empty) {
    throw Error("input '" + inputs[input.index].name + "' cannot be empty", Error::Kind::input);
  }
  const char* name = "empty";
  return get<OrtValue*>(api.Run, empty->handle(), nullptr, nullptr, nullptr, 0, &name, 1);
}

// Where the graph is to write an output. Null leaves that to ONNX Runtime.
Owned<OrtValue> SessionGraph::place_for(Output& output, const Arguments& arguments,
                                        Job& job) const {
  if (output.direct) return lend(*output.target);
  if (!output.target || !output.target->gpu) return {nullptr, nullptr};
  // Memory beside a target on the GPU, so that its output does not come by way of the host.
  Value& value = output.value = *output.target;
  value.block = job.allocate(byte_size(value.type, value.shape), true);
  value.data = value.block->data;
  // ONNX Runtime writes nothing in the place that it is given for an output that is an input.
  for (const auto& [index, input] : arguments.inputs) {
    if (inputs[index].name != outputs[output.index]) continue;
    check_fits(*this, output, input.shape);
    copy(value, input.data, job);
  }
  return lend(value);
}

void SessionGraph::take(Output& output, OrtValue* given, Job& job) const {
  if (output.direct || output.value.gpu) return;
  output.value = adopt(given, job, output.stays);
  if (!output.target) return;
  if (output.value.kind != Value::Kind::tensor) {
    throw Error("an output in into= has no value in this run", Error::Kind::input);
  }
  check_fits(*this, output, output.value.shape);
}

Error SessionGraph::explain(const Error& reported, const Arguments& arguments) const {
  std::string given;
  for (const Output& output : arguments.outputs) {
    if (!output.target) continue;
    given +=
        "into['" + outputs[output.index] + "'] has the shape " + spell(output.target->shape) + "; ";
  }
  if (given.empty() || !prose::is_misfit(reported.what())) return reported;
  return Error(given + "that does not fit this run: " + reported.what(), Error::Kind::input);
}

}  // namespace opstage::ort
