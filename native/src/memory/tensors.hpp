// Make tensors on the host, and copy parts of one to another. Any element type will do.
#pragma once

#include "memory/value.hpp"

namespace opstage {

// Its memory is no model's, and is not initialised.
Value new_tensor(int type, Shape shape);
Value deep_copy(const Value& value);
bool same_contents(const Value& one, const Value& other);
// Sets every element to the one that `element` holds.
void fill(Value& tensor, const Value& element);

// Copies a box with these sizes. On `axis` it starts at the given rows, and on the others at zero.
void copy_box(Value& to, int64_t to_row, const Value& from, int64_t from_row, size_t axis,
              const Shape& box);

}  // namespace opstage
