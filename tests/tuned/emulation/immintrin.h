// Stands in for the compiler's header in `make test-emulated`, so that the very source of each
// instruction set runs on any CPU with AVX2.
#pragma once

#ifdef INSIDE_SIMDE
#include_next <immintrin.h>
#else
#define INSIDE_SIMDE
#include_next <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// The AVX-VNNI instructions are those of AVX-512 in another encoding.
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#endif
