// Any CPU. It says in plain code what each set must supply.
#pragma once

#include "tuned/kernels.hpp"

namespace opstage::tuned {
namespace {
constexpr size_t kLanes = 4;
constexpr int kTileVectors = 2;  // Across a panel.
}  // namespace
}  // namespace opstage::tuned

#include "tuned/vectors.hpp"

namespace opstage::tuned {
namespace {

OPSTAGE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

// In each lane, adds the products of four unsigned bytes and four signed ones.
OPSTAGE_INLINE Ints dot_bytes(Ints sum, Ints inputs, Ints weights) {
  for (int shift = 0; shift < 32; shift += 8) {
    sum += (inputs >> shift & 255) * (Ints(Bits(weights) << (24 - shift)) >> 24);
  }
  return sum;
}

// In each lane, adds the products of two pairs of signed 16-bit numbers.
OPSTAGE_INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
  return sum + (a >> 16) * (b >> 16) + (Ints(Bits(a) << 16) >> 16) * (Ints(Bits(b) << 16) >> 16);
}

// Loads two signed bytes for each lane, as 16-bit numbers.
OPSTAGE_INLINE Ints widen_bytes(const char* from) {
  typedef int8_t Bytes __attribute__((vector_size(2 * kLanes)));
  typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
  return Ints(__builtin_convertvector(load<Bytes>(from), Shorts));
}

// Loads an unsigned 16-bit number for each lane.
OPSTAGE_INLINE Bits widen_shorts(const char* from) {
  typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Shorts>(from), Bits);
}

// Stores four vectors as bytes, clamped to between 0 and 255.
OPSTAGE_INLINE void store_bytes(char* to, const Ints* from) {
  for (size_t i = 0; i < 4 * kLanes; ++i) {
    const int32_t value = from[i / kLanes][i % kLanes];
    to[i] = char(value < 0 ? 0 : value > 255 ? 255 : value);
  }
}

// Stores two vectors whose numbers fit in 16 signed bits.
OPSTAGE_INLINE void store_shorts(char* to, Ints first, Ints second) {
  typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
  store(to, __builtin_convertvector(first, Shorts));
  store(to + sizeof(Shorts), __builtin_convertvector(second, Shorts));
}

}  // namespace
}  // namespace opstage::tuned
