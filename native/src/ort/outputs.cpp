#include "ort/outputs.hpp"

#include <algorithm>
#include <cstring>

#include "ort/value.hpp"
#include "schedule/executor.hpp"

namespace opstage {
namespace {

void copy(const Value& to, const void* from, Job& job) {
  const size_t size = byte_size(to.type, to.shape);
  if (to.gpu) return job.executor->device->gpu->copy(job.lane->stream->handle, to.data, from, size);
  if (size) std::memcpy(to.data, from, size);
}

void check_fits(const Job::Output& output, std::span<const int64_t> shape, const Job& job) {
  if (std::ranges::equal(shape, output.target->shape)) return;
  throw Error("into['" + job.executor->graph().outputs[output.index] + "'] has the shape " +
                  spell(output.target->shape) + ", and the output has " + spell(shape),
              Error::Kind::input);
}

// Memory beside a target on the GPU, so that its output does not come by way of the host.
const Value& stand_in(Job::Output& output, Job& job) {
  Value& value = output.value = *output.target;
  value.block = job.allocate(byte_size(value.type, value.shape), true);
  value.data = value.block->data;
  // ONNX Runtime writes nothing in the place that it is given for an output that is an input.
  const Executor::Graph& graph = job.executor->graph();
  for (const auto& [index, input] : job.inputs) {
    if (graph.inputs[index].name != graph.outputs[output.index]) continue;
    check_fits(output, input.shape, job);
    copy(value, input.data, job);
  }
  return value;
}

}  // namespace

ort::Owned<ort::OrtValue> place_for(Job::Output& output, Job& job) {
  // ONNX Runtime would copy it across, and its older versions compare only the sizes as they do.
  const auto& on_gpu = job.executor->graph().outputs_on_gpu;
  if (output.target && !on_gpu.empty() && on_gpu[output.index] != output.target->gpu.has_value()) {
    output.direct = false;
    return {nullptr, nullptr};
  }
  if (output.direct) return ort::lend(*output.target);
  if (output.target && output.target->gpu) return ort::lend(stand_in(output, job));
  return {nullptr, nullptr};
}

void take(Job::Output& output, ort::OrtValue* given, Job& job) {
  if (output.direct || output.value.gpu) return;
  output.value = ort::adopt(given, job);
  if (!output.target) return;
  if (output.value.kind != Value::Kind::tensor) {
    throw Error("an output in into= has no value in this run", Error::Kind::input);
  }
  check_fits(output, output.value.shape, job);
}

void fill_target(Job::Output& output, Job& job) {
  if (!output.target) return;
  if (!output.direct) copy(*output.target, output.value.data, job);
  if (output.target->gpu) job.uploads.push_back(output.value.block);
  output.value = {};
}

}  // namespace opstage
