#include "ort/prose.hpp"

#include <algorithm>

namespace opstage::ort::prose {
namespace {

// The last two are for an output that is copied to its place from another device.
constexpr const char* kMisfits[] = {
    "OrtValue shape verification failed", "OrtValue provided for output",
    "for output: ", "pre-allocated output shape", "Tensor size mismatch"};

// Where the next space outside any brackets is.
size_t end_of_word(const std::string& text, size_t at) {
  for (int depth = 0; at < text.size() && (depth || text[at] != ' '); ++at) {
    depth += (text[at] == '(' || text[at] == '[') - (text[at] == ')' || text[at] == ']');
  }
  return at;
}

}  // namespace

std::string plain(std::string text) {
  for (size_t start; (start = text.find("/onnxruntime_src/")) != text.npos;) {
    const size_t arguments = text.find('(', start);
    size_t end = end_of_word(text, arguments == text.npos ? start : arguments);
    for (const std::string_view more : {" const", " [with"}) {
      if (text.compare(end, more.size(), more) == 0) end = end_of_word(text, end + 1);
    }
    text.erase(start, end + 1 - start);
  }
  return text.erase(text.find_last_not_of(" \n") + 1);
}

bool is_misfit(std::string_view text) {
  return std::ranges::any_of(kMisfits, [&](auto words) { return text.find(words) != text.npos; });
}

}  // namespace opstage::ort::prose
