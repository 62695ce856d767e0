#pragma once

#include <nanobind/ndarray.h>

#include "bindings/python.hpp"
#include "memory/value.hpp"

namespace opstage {

// A caller's tensor on a GPU, borrowed through DLPack.
struct GpuTensor {
  nb::ndarray<nb::ro> array;
  nb::object source;
  Value value;  // Its type is zero if ONNX has none like it.
};

void bind_gpu_tensors(nb::module_& module);

}  // namespace opstage
