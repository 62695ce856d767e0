#pragma once

#include <opstage/op.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "memory/allocator.hpp"

namespace opstage {

using Shape = std::vector<int64_t>;

// An input, output or attribute, in a form that needs neither Python nor ONNX Runtime.
struct Value {
  enum class Kind { none, tensor, sequence, map };

  Kind kind = Kind::none;
  int type = 0;
  Shape shape;
  void* data = nullptr;  // Borrowed, unless `block` or `heap` holds it.
  std::shared_ptr<Block> block;
  std::vector<std::string> strings;
  std::vector<Value> items;  // A sequence's, or a map's keys and values.
  std::optional<int> gpu;    // The ordinal of the one that `data` is on.
  std::shared_ptr<char[]> heap;
};

// By ONNX's type number. Types below a byte are packed.
inline size_t element_bits(int type) {
  static constexpr unsigned char bits[] = {0,  32,  8,  8, 16, 16, 32, 64, 0, 8, 16, 64, 32, 64,
                                           64, 128, 16, 8, 8,  8,  8,  4,  4, 4, 8,  2,  2};
  if (type <= 0 || size_t(type) >= sizeof bits) {
    throw Error("opstage does not know ONNX's element type " + std::to_string(type));
  }
  return bits[type];
}

inline std::string spell(std::span<const int64_t> shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + (shape.size() == 1 ? ",)" : ")");
}

inline size_t element_count(std::span<const int64_t> shape) {
  size_t count = 1;
  for (int64_t size : shape) {
    if (size < 0) throw Error("the shape " + spell(shape) + " has a negative size");
    if (__builtin_mul_overflow(count, size_t(size), &count) || count >> 56) {
      throw Error("the shape " + spell(shape) + " is too large for any device",
                  Error::Kind::memory);
    }
  }
  return count;
}

inline size_t byte_size(int type, std::span<const int64_t> shape) {
  return (element_count(shape) * element_bits(type) + 7) / 8;
}

// A tensor as ops see it, with the storage that its pointers need. It must stay where it is.
struct TensorView : opstage_tensor {
  TensorView() : opstage_tensor{} {}
  TensorView(const TensorView&) = delete;

  void assign(int element_type, std::span<const int64_t> sizes, void* elements) {
    static_cast<opstage_tensor&>(*this) = {sizeof(opstage_tensor), elements,
                                           sizes.data(),           element_count(sizes),
                                           int32_t(sizes.size()),  element_type};
  }
  void assign_strings(std::vector<std::string> texts) {
    strings = std::move(texts);
    for (auto& text : strings) views.push_back({text.data(), text.size()});
    data = views.data();
  }
  std::span<const int64_t> sizes() const { return {shape, size_t(rank)}; }
  const opstage_tensor* if_present() const { return struct_size ? this : nullptr; }

  std::vector<std::string> strings;
  std::vector<opstage_string> views;
};

}  // namespace opstage
