#include "ort/types.hpp"

#include "memory/value.hpp"
#include "ort/elements.hpp"

namespace opstage::ort {

Type read_type(const OrtTypeInfo* info) {
  auto inner = [](auto function, auto* outer) {
    return std::make_unique<Type>(read_type(make(api.ReleaseTypeInfo, function, outer).get()));
  };
  switch (get<int>(api.GetOnnxTypeFromTypeInfo, info)) {
    case kSequence: {
      auto* sequence = get<const OrtSequenceTypeInfo*>(api.CastTypeInfoToSequenceTypeInfo, info);
      return {"sequence", 0, {}, inner(api.GetSequenceElementType, sequence)};
    }
    case kMap: {
      auto* map = get<const OrtMapTypeInfo*>(api.CastTypeInfoToMapTypeInfo, info);
      return {
          "map", from_api(get<int>(api.GetMapKeyType, map)), {}, inner(api.GetMapValueType, map)};
    }
    case kOptional: {
      auto* optional = get<const OrtOptionalTypeInfo*>(api.CastTypeInfoToOptionalTypeInfo, info);
      return {"optional", 0, {}, inner(api.GetOptionalContainedTypeInfo, optional)};
    }
  }
  auto* tensor = get<const OrtTensorTypeAndShapeInfo*>(api.CastTypeInfoToTensorInfo, info);
  if (!tensor) return {"tensor"};
  Type type{"tensor", from_api(get<int>(api.GetTensorElementType, tensor))};
  if (!api.TensorTypeAndShape_HasShape(tensor)) return type;
  type.shape.emplace();
  for (auto& [size, name] : read_dimensions(tensor)) {
    Type::Size& known = type.shape->emplace_back();
    if (size >= 0) known = size;
    if (size < 0 && !name.empty() && !name.starts_with(kUnnamed)) known = name;
  }
  return type;
}

std::vector<std::pair<int64_t, std::string>> read_dimensions(
    const OrtTensorTypeAndShapeInfo* info) {
  const auto rank = get<size_t>(api.GetDimensionsCount, info);
  Shape sizes(rank);
  std::vector<const char*> names(rank, "");
  check(api.GetDimensions(info, sizes.data(), rank));
  check(api.GetSymbolicDimensions(info, names.data(), rank));
  std::vector<std::pair<int64_t, std::string>> dimensions;
  for (size_t axis = 0; axis < rank; ++axis) dimensions.emplace_back(sizes[axis], names[axis]);
  return dimensions;
}

}  // namespace opstage::ort
