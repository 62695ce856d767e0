#include "ort/prose.hpp"

#include <algorithm>

namespace opstage::ort::prose {
namespace {

// The last two are for an output that is copied to its place from another device.
constexpr const char* kMisfits[] = {
    "OrtValue shape verification failed", "OrtValue provided for output",
    "for output: ", "pre-allocated output shape", "Tensor size mismatch"};

constexpr int kNotImplemented = 9;  // ORT_NOT_IMPLEMENTED

// Empty unless the text has both.
std::string_view between(std::string_view text, std::string_view before, std::string_view after) {
  const size_t end = text.find(after), start = text.rfind(before, end);
  if (end == text.npos || start == text.npos || start + before.size() > end) return {};
  return text.substr(start + before.size(), end - start - before.size());
}

// "domain::name", or only the name for a standard op. Empty if the text says something else.
std::string unknown_op(std::string_view text) {
  std::string op(between(text, "error: ", ") is not a registered"));  // "domain:name(version"
  const size_t colon = op.rfind(':');
  if (colon != op.npos) {
    op.insert(colon, 1, ':');
    return op.substr(0, op.rfind('('));
  }
  return std::string(between(text, "No Op registered for ", " with domain_version"));
}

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

Failure::Failure(int code, const std::string& text) : Error(plain(text)), op(unknown_op(text)) {
  if (code == kNotImplemented) {
    fault = "not implemented";
  } else if (!op.empty()) {  // From here on, the codes are those of countless other faults.
    fault = "unknown op";
  } else if (text.find("Domain already set") != text.npos) {
    fault = "domain taken";
  } else if (text.find("ORT model verification failed") != text.npos) {
    fault = "damaged";
  }
}

}  // namespace opstage::ort::prose
