// Weights as the kernels read them. A packed weight is plain bytes that describe themselves.
#pragma once

#include <cstddef>
#include <span>

#include "tuned/sets.hpp"

namespace opstage::tuned {

// Raise it with any change to what `pack` writes.
inline constexpr uint32_t kPackingVersion = 2;

struct Matrix {
  const float* data;
  size_t rows, columns;
  ptrdiff_t row_stride, column_stride;
  const float* bias;    // For each column, or null.
  const float* smooth;  // For each row, or null: what its input is divided by before rounding.
  bool gated;           // Gates in the first half of the columns, and what they multiply after.
};

// These throw std::invalid_argument for what they cannot pack or read.
size_t packed_size(const Matrix& matrix, Format format, const InstructionSet& set);
void pack(const Matrix& matrix, Format format, const InstructionSet& set, char* out);
Weight open_weight(std::span<const char> packed);

inline size_t padded(size_t size, size_t step = kRowStep) {
  return (size + step - 1) / step * step;
}

// The room for one prepared row.
size_t row_bytes(const Weight& weight);

}  // namespace opstage::tuned
