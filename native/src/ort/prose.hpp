// All that opstage reads in the text of ONNX Runtime's errors, which no version promises to keep.
#pragma once

#include <string>
#include <string_view>

namespace opstage::ort::prose {

// Without the source file and the C++ signature that come before the useful words.
std::string plain(std::string text);
// Whether it says that an output does not fit the place that it was given.
bool is_misfit(std::string_view text);

}  // namespace opstage::ort::prose
