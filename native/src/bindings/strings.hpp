// Python's strings to and from UTF-8, in pieces, so that none keeps the GIL for long.
#pragma once

#include <functional>
#include <string_view>

#include "bindings/python.hpp"

namespace opstage {

// Lets other threads have the GIL now and then. One serves a whole tensor. Its caller has the GIL.
class Converter {
 public:
  // About the most text that is handled at a stretch, and the bytes that cost as much as an object.
  static constexpr size_t kPiece = 256 << 10, kBytesAnObject = 16;

  // Raises UnicodeDecodeError if it is not UTF-8.
  nb::object decode(std::string_view text);
  // Of a str, or of bytes as they are.
  std::string encode(nb::handle text);
  void each_piece(nb::handle text, const std::function<void(std::string_view)>& take);
  size_t encoded_size(nb::handle text);
  // Notes work that is worth this many bytes.
  void count(size_t bytes);

 private:
  nb::object decode_piece(std::string_view& rest);

  size_t work_ = 0;
};

}  // namespace opstage
