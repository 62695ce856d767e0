#pragma once

#include <memory>

#include "memory/allocator.hpp"
#include "ort/api.hpp"

namespace opstage::ort {

// The allocators that ONNX Runtime knows, which last as long as the process. Each charges the model
// whose run is on this thread. Outside any run, which is where weights are made, they charge
// nobody.
OrtAllocator& host_allocator();
OrtAllocator& gpu_allocator(int ordinal);

// The block that starts here, if ONNX Runtime holds one.
std::shared_ptr<Block> find_block(const void* data);

}  // namespace opstage::ort
