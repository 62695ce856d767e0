// Types, as ONNX Runtime describes them.
#pragma once

#include <optional>
#include <string_view>
#include <variant>

#include "ort/environment.hpp"

namespace opstage::ort {

// How the name of a dimension begins when we made it up, only to tell it from others.
inline constexpr std::string_view kUnnamed = "opstage?";

// The type of an input or output.
struct Type {
  using Size = std::optional<std::variant<int64_t, std::string>>;
  std::string kind;
  int element = 0;
  std::optional<std::vector<Size>> shape;
  std::unique_ptr<Type> item;
};

Type read_type(const OrtTypeInfo* info);

// Each one's size, or -1, and its name, or "".
std::vector<std::pair<int64_t, std::string>> read_dimensions(const OrtTensorTypeAndShapeInfo* info);

}  // namespace opstage::ort
