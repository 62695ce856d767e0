// AVX2 with the 256-bit dot products: Alder Lake and later.
#pragma once

#include "tuned/sets/256.hpp"

namespace opstage::tuned {
namespace {

OPSTAGE_INLINE Ints dot_bytes(Ints sum, Ints inputs, Ints weights) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(inputs), __m256i(weights)));
}

OPSTAGE_INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
}

}  // namespace
}  // namespace opstage::tuned
