#include "schedule/carrier.hpp"

#include <cstring>

#include "memory/tensors.hpp"
#include "schedule/executor.hpp"

namespace opstage {

Carrier::Carrier(Job& job) : gpu(job.executor->device->gpu), job_(job) {}

Value Carrier::allocate(int type, Shape shape, bool zeros) const {
  Value tensor{Value::Kind::tensor, type, std::move(shape)};
  const size_t size = byte_size(type, tensor.shape);
  tensor.block = job_.allocate(size, gpu);
  tensor.data = tensor.block->data;
  if (gpu) tensor.gpu = gpu->ordinal;
  if (zeros && gpu) gpu->zero(job_.lane->stream->handle, tensor.data, size);
  if (zeros && !gpu) std::memset(tensor.data, 0, size);
  return tensor;
}

void Carrier::copy(const Carry& carry, const Shape& box, const Value& to, Corner at,
                   const Value& from, Corner source) const {
  if (element_count(box) == 0) return;
  const bool padded = carry.length && to.shape[*carry.length] != from.shape[*carry.length];
  const size_t last = std::max(*carry.rows, padded ? *carry.length : 0);
  const size_t unit = byte_size(carry.type, std::span(box).subspan(last + 1));
  auto along = [&](auto& deeper, size_t axis, size_t out, size_t in) -> void {
    auto start = [&](Corner corner) {
      return axis == carry.rows ? corner.row : axis == carry.length ? corner.place : 0;
    };
    out = out * to.shape[axis] + start(at), in = in * from.shape[axis] + start(source);
    if (axis == last) {
      move(static_cast<char*>(to.data) + out * unit, static_cast<char*>(from.data) + in * unit,
           box[axis] * unit);
    } else {
      for (int64_t i = 0; i < box[axis]; ++i) deeper(deeper, axis + 1, out + i, in + i);
    }
  };
  along(along, 0, 0, 0);
}

Value Carrier::to_device(const Value& value) const {
  if (!gpu || value.gpu) return value;
  Value there = allocate(value.type, value.shape, false);
  move(there.data, value.data, byte_size(value.type, value.shape));
  finish();
  return there;
}

Value Carrier::to_host(const Value& value) const {
  if (!value.gpu) return value;
  Value here = new_tensor(value.type, value.shape);
  move(here.data, value.data, byte_size(value.type, value.shape));
  finish();
  return here;
}

void Carrier::finish() const {
  if (gpu) gpu->synchronize(job_.lane->stream->handle);
}

void Carrier::move(void* to, const void* from, size_t size) const {
  if (gpu) return gpu->copy(job_.lane->stream->handle, to, from, size);
  if (size) std::memcpy(to, from, size);
}

}  // namespace opstage
