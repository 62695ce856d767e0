#include "memory/tensors.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace opstage {
namespace {

void copy_elements(Value& to, size_t at, const Value& from, size_t source, size_t count) {
  if (to.type == OPSTAGE_STRING) {
    std::copy_n(from.strings.begin() + source, count, to.strings.begin() + at);
    return;
  }
  auto* out = static_cast<uint8_t*>(to.data);
  auto* in = static_cast<const uint8_t*>(from.data);
  const size_t bits = element_bits(to.type);
  if (bits >= 8) {
    std::memcpy(out + at * bits / 8, in + source * bits / 8, count * bits / 8);
    return;
  }
  const unsigned mask = (1u << bits) - 1;
  for (at *= bits, source *= bits; count--; at += bits, source += bits) {
    out[at / 8] = (out[at / 8] & ~(mask << at % 8)) | (in[source / 8] >> source % 8 & mask)
                                                          << at % 8;
  }
}

struct BoxCopy {
  Value& to;
  const Value& from;
  const Shape& box;
  size_t axis;
  int64_t to_row, from_row;
  size_t last;   // After this axis, both tensors have the box's sizes.
  size_t inner;  // The elements in those axes.

  void along(size_t at, size_t to_index, size_t from_index) const {
    to_index = to_index * to.shape[at] + (at == axis ? to_row : 0);
    from_index = from_index * from.shape[at] + (at == axis ? from_row : 0);
    if (at == last) {
      return copy_elements(to, to_index * inner, from, from_index * inner, box[at] * inner);
    }
    for (int64_t i = 0; i < box[at]; ++i) along(at + 1, to_index + i, from_index + i);
  }
};

}  // namespace

Value new_tensor(int type, Shape shape) {
  Value tensor{Value::Kind::tensor, type, std::move(shape)};
  if (type == OPSTAGE_STRING) {
    tensor.strings.resize(element_count(tensor.shape));
    return tensor;
  }
  const size_t size = byte_size(type, tensor.shape) + kOverrun + kAlignment;
  tensor.heap = std::make_shared_for_overwrite<char[]>(size);
  tensor.data = reinterpret_cast<void*>(round_up(uintptr_t(tensor.heap.get()), kAlignment));
  if (element_bits(type) < 8) std::memset(tensor.heap.get(), 0, size);
  return tensor;
}

Value deep_copy(const Value& value) {
  if (value.kind != Value::Kind::tensor) {
    Value copy{value.kind};
    for (const Value& item : value.items) copy.items.push_back(deep_copy(item));
    return copy;
  }
  Value copy = new_tensor(value.type, value.shape);
  if (const size_t count = element_count(value.shape)) copy_elements(copy, 0, value, 0, count);
  return copy;
}

bool same_contents(const Value& one, const Value& other) {
  if (one.kind != other.kind || one.type != other.type || one.shape != other.shape) return false;
  if (one.kind != Value::Kind::tensor) {
    return std::ranges::equal(one.items, other.items, same_contents);
  }
  const size_t size = byte_size(one.type, one.shape);
  return one.strings == other.strings && (!size || !std::memcmp(one.data, other.data, size));
}

void fill(Value& tensor, const Value& element) {
  const size_t count = element_count(tensor.shape);
  if (count) copy_elements(tensor, 0, element, 0, 1);
  for (size_t done = 1; done < count; done *= 2) {
    copy_elements(tensor, done, tensor, 0, std::min(done, count - done));
  }
}

void copy_box(Value& to, int64_t to_row, const Value& from, int64_t from_row, size_t axis,
              const Shape& box) {
  if (element_count(box) == 0) return;
  size_t last = box.size() - 1, inner = 1;
  while (last > axis && box[last] == to.shape[last] && box[last] == from.shape[last]) {
    inner *= box[last--];
  }
  BoxCopy{to, from, box, axis, to_row, from_row, last, inner}.along(0, 0, 0);
}

}  // namespace opstage
