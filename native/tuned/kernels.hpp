// What each instruction set's build of kernels.cpp offers, and the data that it works on.
//
// These builds have wider flags than the rest of the core. The linker keeps any one copy of an
// inline function, so this header has none, and includes none.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace opstage::tuned {

enum class Format : uint32_t { int8, int8_wide, bf16, float32 };
enum class Activation { none, relu, gelu, gelu_tanh, silu };

// A weight's rows are padded to a multiple of this, and rows in scratch to a multiple of that.
constexpr size_t kDepthStep = 16, kRowStep = 64;
// The rows of one Product. Few enough that what lies between the steps of an op stays in the
// second-level cache, and enough to hide the loading of each weight.
constexpr size_t kMostRows = 60;
// The queries that `attend` takes at once. Their scores stay in the second-level cache.
constexpr size_t kQueryBlock = 24;

struct Kernels;

// A packed weight is cut into panels of `Kernels::panel` columns. A panel holds its columns side by
// side, a few rows at a time, and ends with a float32 scale, sum and bias for each. A gated
// weight's panel has gates in its first half, and what they multiply in its second.
struct Weight {
  const Kernels* kernels;
  Format format;
  bool gated;
  size_t inputs, outputs;
  size_t depth;  // `inputs`, padded.
  size_t panels, panel_bytes;
  float largest_input;    // For int8_wide: with inputs up to this, no sum overflows.
  const float* levelers;  // What each input is multiplied by before it is rounded.
  const char* data;
};

struct Norm {
  const float *scale, *bias;  // No scale, no norm.
  float epsilon;
  bool rms;
};

// The start of a prepared row. The input is `scale * (number - zero)`, for each number that
// follows.
struct alignas(64) RowHeader {
  float scale, zero;
};

struct Product {
  const Weight* weight;
  const char* rows;  // Prepared.
  size_t row_count, row_bytes;
  size_t first_panel, end_panel;
  float* out;  // Null for the bare sums, which are thrown away.
  size_t out_stride;
  Activation activation;
  float alpha;  // SiLU is x * sigmoid(alpha * x).
};

// One head of one sequence. Strides count floats.
struct Head {
  const float *queries, *keys, *values;
  size_t stride, key_count, size;
  float scale;
  bool int16;
  bool zero_if_all_masked;
  const float* mask;  // Or null.
  size_t mask_query_stride, mask_key_stride;
  float* out;
  size_t out_stride;
  float* probabilities;  // Or null.
  char* packed;          // `head_bytes` of scratch, which `pack_head` fills.
};

// Any thread may call these. None allocates, and what one gives for a row depends on no other row.
struct Kernels {
  size_t panel;
  bool short_sums;  // Whether int8 is packed in runs, as sets/avx2.hpp describes.
  // Norms a row and converts it to what the weight multiplies. `spare` has room for a padded row.
  void (*prepare)(const Weight& weight, const Norm& norm, const float* row, char* prepared,
                  float* spare);
  void (*multiply)(const Product& product);
  // Adds the residual, if there is one, and norms the row in place.
  void (*finish)(float* row, size_t size, const float* residual, const Norm& norm);
  size_t (*head_bytes)(size_t key_count, size_t size);
  size_t (*attend_bytes)(size_t key_count, size_t size);
  void (*pack_head)(const Head& head, char* spare);
  // For at most kQueryBlock queries. `spare` has `attend_bytes`, here and for `pack_head`.
  void (*attend)(const Head& head, size_t first_query, size_t count, char* spare);
};

extern const Kernels portable, avx2, avx_vnni, avx512_vnni, avx512_bf16;

}  // namespace opstage::tuned
