#include "ort/direct.hpp"

#include "base/denormals.hpp"
#include "ort/value.hpp"

namespace opstage::ort {
namespace {

Value copy_of(OrtValue* source) {
  Value value;
  if (!source || !get<int>(api.HasValue, source)) return value;
  if (get<int>(api.GetValueType, source) != kTensor) return value;
  TensorView tensor;
  view_output(source, tensor);
  if (tensor.type == OPSTAGE_STRING) return value;
  value.kind = Value::Kind::tensor;
  value.type = tensor.type;
  value.shape.assign(tensor.shape, tensor.shape + tensor.rank);
  const size_t size = byte_size(value.type, value.shape);
  value.heap.reset(new char[size]);
  value.data = value.heap.get();
  std::copy_n(static_cast<const char*>(tensor.data), size, value.heap.get());
  return value;
}

}  // namespace

std::vector<Value> run_directly(const Session& session, const std::map<std::string, Value>& inputs,
                                const std::vector<std::string>& outputs) {
  const Denormals denormals(session.denormals_are_zero());
  std::vector<Owned<OrtValue>> lent, owned;
  std::vector<const char*> input_names, output_names;
  std::vector<OrtValue*> given, made(outputs.size());
  for (auto& [name, value] : inputs) {
    input_names.push_back(name.c_str());
    given.push_back(lent.emplace_back(lend(value)).get());
  }
  for (auto& name : outputs) output_names.push_back(name.c_str());
  check(api.Run(session.handle(), nullptr, input_names.data(), given.data(), given.size(),
                output_names.data(), made.size(), made.data()));
  for (OrtValue* value : made) owned.emplace_back(value, api.ReleaseValue);
  std::vector<Value> values;
  for (auto& value : owned)
    values.push_back(copy_of(std::exchange(value, {nullptr, nullptr}).get()));
  return values;
}

}  // namespace opstage::ort
