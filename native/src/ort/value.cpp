#include "ort/value.hpp"

#include <cstring>

#include "ort/allocator.hpp"
#include "ort/elements.hpp"
#include "schedule/executor.hpp"

namespace opstage::ort {
namespace {

void copy_data(Value& value, Job& job) {
  const size_t size = byte_size(value.type, value.shape);
  auto block = job.allocate(size, value.gpu.has_value());
  if (value.gpu)
    job.executor->device->gpu->copy(job.lane->stream->handle, block->data, value.data, size);
  value.data = value.gpu ? block->data : std::memcpy(block->data, value.data, size);
  value.block = std::move(block);
}

// The number that makes a tensor of this type. Older ONNX Runtimes, such as 1.24, report their own
// numbers and yet take ONNX's here, so make one tensor and see what it turns out to be.
int number_to_create(int type) {
  if (to_api(type) == type) return type;
  static const bool takes_onnx_numbers = [] {
    const int64_t size = 1;
    auto tensor =
        make(api.ReleaseValue, api.CreateTensorAsOrtValue,
             get<OrtAllocator*>(api.GetAllocatorWithDefaultOptions), &size, 1, kUint2.onnx);
    TensorView made;
    view_output(tensor.get(), made);
    return made.type == kUint2.onnx;
  }();
  return takes_onnx_numbers ? type : to_api(type);
}

std::vector<std::string> read_strings(const OrtValue* tensor, size_t count) {
  if (count == 0) return {};
  std::string all(get<size_t>(api.GetStringTensorDataLength, tensor), '\0');
  std::vector<size_t> starts(count + 1, all.size());
  check(api.GetStringTensorContent(tensor, all.data(), all.size(), starts.data(), count));
  std::vector<std::string> strings(count);
  for (size_t i = 0; i < count; ++i) strings[i].assign(all, starts[i], starts[i + 1] - starts[i]);
  return strings;
}

}  // namespace

Owned<OrtValue> lend(const Value& value) {
  if (value.kind != Value::Kind::tensor) {
    std::vector<Owned<OrtValue>> items;
    std::vector<const OrtValue*> pointers;
    for (const Value& item : value.items) pointers.push_back(items.emplace_back(lend(item)).get());
    return make(api.ReleaseValue, api.CreateValue, pointers.data(), pointers.size(),
                value.kind == Value::Kind::map ? kMap : kSequence);
  }
  OrtAllocator& allocator = value.gpu ? gpu_allocator(*value.gpu) : host_allocator();
  if (value.type != OPSTAGE_STRING) {
    return make(api.ReleaseValue, api.CreateTensorWithDataAsOrtValue, allocator.Info(&allocator),
                value.data, byte_size(value.type, value.shape), value.shape.data(),
                value.shape.size(), number_to_create(value.type));
  }
  auto tensor = make(api.ReleaseValue, api.CreateTensorAsOrtValue, &allocator, value.shape.data(),
                     value.shape.size(), number_to_create(value.type));
  for (size_t i = 0; i < value.strings.size(); ++i) write_string(tensor.get(), i, value.strings[i]);
  return tensor;
}

Value adopt(OrtValue* source, Job& job, bool on_gpu) {
  Value value;
  if (!source || !get<int>(api.HasValue, source)) return value;
  const int kind = get<int>(api.GetValueType, source);
  if (kind == kSequence || kind == kMap) {
    value.kind = kind == kMap ? Value::Kind::map : Value::Kind::sequence;
    for (size_t i = 0, count = get<size_t>(api.GetValueCount, source); i < count; ++i) {
      auto item = make(api.ReleaseValue, api.GetValue, source, int(i), &host_allocator());
      value.items.push_back(adopt(item.get(), job));
    }
    return value;
  }
  if (kind != kTensor) throw Error("an output is sparse or opaque, which opstage cannot give");
  TensorView tensor;
  view(source, tensor);
  value.kind = Value::Kind::tensor;
  value.type = tensor.type;
  value.shape.assign(tensor.shape, tensor.shape + tensor.rank);
  if (tensor.type == OPSTAGE_STRING) {
    value.strings = std::move(tensor.strings);
  } else if (tensor.count) {
    value.data = tensor.data;
    if (on_gpu) value.gpu = job.executor->device->gpu->ordinal;
    value.block = find_block(tensor.data);
    if (!value.block) copy_data(value, job);  // It is an input, or a weight.
  }
  return value;
}

void unshare(Value& value, Job& job) {
  for (Value& item : value.items) unshare(item, job);
  if (value.block.use_count() > 1) copy_data(value, job);
}

void view_output(OrtValue* tensor, TensorView& into) {
  int type = 0;
  const int64_t* shape = nullptr;
  const auto rank =
      get<size_t>(api.GetTensorElementTypeAndShapeDataReference, tensor, &type, &shape);
  type = from_api(type);
  into.assign(type, {shape, rank},
              type == OPSTAGE_STRING ? nullptr : get<void*>(api.GetTensorMutableData, tensor));
}

void view(const OrtValue* tensor, TensorView& into) {
  view_output(const_cast<OrtValue*>(tensor), into);
  if (into.type == OPSTAGE_STRING) into.assign_strings(read_strings(tensor, into.count));
}

void write_string(OrtValue* tensor, size_t index, std::string_view text) {
  char* buffer = get<char*>(api.GetResizedStringTensorElementBuffer, tensor, index, text.size());
  text.copy(buffer, text.size());
}

}  // namespace opstage::ort
