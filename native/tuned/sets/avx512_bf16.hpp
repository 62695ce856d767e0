// AVX-512 with bf16 dot products too: Cooper Lake, Sapphire Rapids, Zen 4 and later.
#pragma once

#include "tuned/sets/avx512_vnni.hpp"

#define OPSTAGE_DOT_BF16

namespace opstage::tuned {
namespace {

// In each lane, adds the products of two pairs. Denormal numbers count as zero, in any mode.
OPSTAGE_INLINE Floats dot_bf16(Floats sum, Ints a, Ints b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}

}  // namespace
}  // namespace opstage::tuned
