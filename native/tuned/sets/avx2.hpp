// AVX2 with FMA: Haswell, Zen and later.
#pragma once

#include "tuned/sets/256.hpp"

// AVX2 multiplies bytes into 16-bit sums, and widening those costs as much again. So weights are
// packed in runs of eight whose products can first be added without overflow. Each run has a
// multiplier of its own, which widening applies for nothing, and which wins back the precision that
// the limit takes. The product goes from 1.6 times float32's speed to 2.6 times.
#define OPSTAGE_SHORT_SUMS

namespace opstage::tuned {
namespace {

// Unlike the other sets, it has a sum in each half of a lane.
OPSTAGE_INLINE Ints dot_bytes(Ints sum, Ints inputs, Ints weights) {
  return Ints(
      _mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(inputs), __m256i(weights))));
}

OPSTAGE_INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
  return sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

}  // namespace
}  // namespace opstage::tuned
