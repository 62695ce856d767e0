// What the two sets with 256-bit vectors share.
#pragma once

#include <immintrin.h>

#include "tuned/kernels.hpp"

namespace opstage::tuned {
namespace {
constexpr size_t kLanes = 8;
constexpr int kTileVectors = 2;  // Six rows of two fill 12 of the 16 registers.
}  // namespace
}  // namespace opstage::tuned

#include "tuned/vectors.hpp"

namespace opstage::tuned {
namespace {

OPSTAGE_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
OPSTAGE_INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }

OPSTAGE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

OPSTAGE_INLINE Ints widen_bytes(const char* from) {
  return Ints(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}

OPSTAGE_INLINE Bits widen_shorts(const char* from) {
  return Bits(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}

// Packing works within each half of a vector, so these two then put the pieces in order.
OPSTAGE_INLINE void store_bytes(char* to, const Ints* from) {
  const __m256i mixed = _mm256_packus_epi16(_mm256_packs_epi32(__m256i(from[0]), __m256i(from[1])),
                                            _mm256_packs_epi32(__m256i(from[2]), __m256i(from[3])));
  store(to, _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

OPSTAGE_INLINE void store_shorts(char* to, Ints first, Ints second) {
  store(to, _mm256_permute4x64_epi64(_mm256_packs_epi32(__m256i(first), __m256i(second)), 0xD8));
}

}  // namespace
}  // namespace opstage::tuned
