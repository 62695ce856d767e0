// All that opstage reads in the text of ONNX Runtime's errors, which no version promises to keep.
#pragma once

#include <string>
#include <string_view>

#include "base/error.hpp"

namespace opstage::ort::prose {

// Without the source file and the C++ signature that come before the useful words.
std::string plain(std::string text);
// Whether it says that an output does not fit the place that it was given.
bool is_misfit(std::string_view text);

// An error of ONNX Runtime's, with what a load needs to know of it. `_core.Error` has both fields.
struct Failure : Error {
  Failure(int code, const std::string& text);

  const char* fault = "";
  std::string op;
};

}  // namespace opstage::ort::prose
