// Values on their way into and out of ONNX Runtime.
#pragma once

#include <span>
#include <string_view>

#include "memory/value.hpp"
#include "ort/environment.hpp"

namespace opstage {
struct Job;
}

namespace opstage::ort {

// Numbers are borrowed from `value`; strings are copied.
Owned<OrtValue> lend(const Value& value);
// Shares a tensor's block where it has one of ours, and otherwise copies it into one.
Value adopt(OrtValue* value, Job& job, bool on_gpu = false);
// Copies whatever in `value` still shares its block, now that ONNX Runtime has let go.
void unshare(Value& value, Job& job);

// Valid as long as the tensor is.
void view(const OrtValue* tensor, TensorView& into);
// The same, for a tensor that is yet to be written: its strings are not read.
void view_output(OrtValue* tensor, TensorView& into);
void write_string(OrtValue* tensor, size_t index, std::string_view text);

}  // namespace opstage::ort
