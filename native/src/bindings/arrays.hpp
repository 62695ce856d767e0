// Values to and from numpy. All of these need the GIL.
#pragma once

#include "bindings/python.hpp"
#include "memory/value.hpp"

namespace opstage {

// The most Python objects, or work like that, that the event loop converts for one request.
inline constexpr size_t kObjectsATurn = 16384;

void import_arrays();

// Borrows the array's numbers if it is a plain, contiguous, aligned one of this type and shape.
bool try_borrow(PyObject* array, int type, const std::optional<Shape>& shape, Value& value);
// From a clean array, a GpuTensor, a list of values, or a tuple of a map's keys and values. What it
// borrows from is added to `keep`.
Value to_value(nb::handle object, std::vector<nb::object>& keep);

// What `to_python` will cost, in objects. This one needs no GIL.
size_t conversion_cost(const Value& value);
// Takes the value's memory, if it owns that, and otherwise copies.
nb::object to_python(Value&& value);
nb::object empty_array(int type, std::span<const int64_t> shape);
nb::object read_only_copy(const TensorView& tensor);

}  // namespace opstage
