// AVX-512 with integer dot products: Cascade Lake, Zen 4 and later.
#pragma once

#include <immintrin.h>

#include "tuned/kernels.hpp"

namespace opstage::tuned {
namespace {
constexpr size_t kLanes = 16;
constexpr int kTileVectors = 4;  // Six rows of four fill 24 of the 32 registers.
}  // namespace
}  // namespace opstage::tuned

#include "tuned/vectors.hpp"

namespace opstage::tuned {
namespace {

// The forms with no mask draw a false warning from GCC 12, and give the same instructions.
OPSTAGE_INLINE Floats larger(Floats a, Floats b) { return _mm512_maskz_max_ps(0xFFFF, a, b); }
OPSTAGE_INLINE Floats smaller(Floats a, Floats b) { return _mm512_maskz_min_ps(0xFFFF, a, b); }

OPSTAGE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}

OPSTAGE_INLINE Ints dot_bytes(Ints sum, Ints inputs, Ints weights) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(inputs), __m512i(weights)));
}

OPSTAGE_INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

OPSTAGE_INLINE Ints widen_bytes(const char* from) {
  return Ints(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}

OPSTAGE_INLINE Bits widen_shorts(const char* from) {
  typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Shorts>(from), Bits);
}

// Packing works within each quarter of a vector, so these two then put the pieces in order.
OPSTAGE_INLINE void store_bytes(char* to, const Ints* from) {
  const __m512i mixed = _mm512_packus_epi16(_mm512_packs_epi32(__m512i(from[0]), __m512i(from[1])),
                                            _mm512_packs_epi32(__m512i(from[2]), __m512i(from[3])));
  const Ints order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  store(to, _mm512_permutex2var_epi32(mixed, __m512i(order), mixed));
}

OPSTAGE_INLINE void store_shorts(char* to, Ints first, Ints second) {
  const __m512i mixed = _mm512_packs_epi32(__m512i(first), __m512i(second));
  const Ints order{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  store(to, _mm512_permutex2var_epi32(mixed, __m512i(order), mixed));
}

}  // namespace
}  // namespace opstage::tuned
