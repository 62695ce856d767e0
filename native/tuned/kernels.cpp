// The kernels. This file is compiled once for each header in sets/, which OPSTAGE_SET_HEADER names.
//
// All but the table at the end is private to each build, and the standard library is not used, so
// the linker cannot hand code with wider instructions to the rest of the core.
//
// A row's result has the same bits wherever the row falls. Every sum has one fixed order, padding
// adds exact zeros, and the compiler is told to fuse no operations of its own accord.
#include OPSTAGE_SET_HEADER

#define OPSTAGE_UNROLL _Pragma("GCC unroll 32")

namespace opstage::tuned {
namespace {

constexpr size_t kPanel = kLanes * kTileVectors, kTileRows = 6;
// Heads are often only 32 wide, and queries few, so attention has panels of two vectors on any set.
constexpr size_t kHeadPanel = 2 * kLanes;
// How far ahead a tile asks for its weights. It gains 3% on a batch, and 6% on one short query.
constexpr size_t kPrefetchBytes = 2048, kCacheLine = 64;
constexpr float kInfinity = __builtin_inff(), kNan = __builtin_nanf("");
constexpr float kLog2e = 1.44269504f;
// Adding this leaves a number's nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

// Arithmetic

constexpr size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

// These give `b` if either is NaN.
template <class T>
OPSTAGE_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}
template <class T>
OPSTAGE_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

OPSTAGE_INLINE Floats magnitude(Floats x) { return Floats(Bits(x) & 0x7FFFFFFF); }
OPSTAGE_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// The integers nearest to `x * factor + offset`, where `offset` is one itself.
OPSTAGE_INLINE Ints nearest(Floats x, float factor, float offset = 0) {
  return Ints(Bits(multiply_add(x, all(factor), all(kRounder + offset))) - Bits(all(kRounder)));
}

// The place may be past the end of anything.
OPSTAGE_INLINE void prefetch(const void* base, size_t offset) {
  __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(base) + offset));
}

enum class Fold { sum, largest };

template <Fold fold, class Vector>
OPSTAGE_INLINE auto across(Vector x) {
  typedef decltype(+x[0]) Four __attribute__((vector_size(16)));
  auto join = [](Four a, Four b) { return fold == Fold::sum ? a + b : a > b ? a : b; };
  auto part = [x](int i) { return Four{x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]}; };
  Four y = part(0);
  if constexpr (kLanes > 4) y = join(y, part(1));
  if constexpr (kLanes > 8) y = join(y, join(part(2), part(3)));
  y = join(y, Four{y[2], y[3], y[0], y[1]});
  return join(y, Four{y[1], y[0], y[3], y[2]})[0];
}

__attribute__((noinline, cold)) Floats load_few(const float* from, size_t count, float rest) {
  Floats x = all(rest);
  __builtin_memcpy(&x, from, count * sizeof(float));
  return x;
}

// The vector at `at` in a row of `size`, with `rest` for what is past its end.
OPSTAGE_INLINE Floats read(const float* row, size_t at, size_t size, float rest = 0) {
  if (__builtin_expect(at + kLanes <= size, true)) return load(row + at);
  return at < size ? load_few(row + at, size - at, rest) : all(rest);
}

__attribute__((noinline, cold)) void store_few(float* to, size_t count, Floats x) {
  __builtin_memcpy(to, &x, count * sizeof(float));
}

OPSTAGE_INLINE void write(float* row, size_t at, size_t size, Floats x) {
  if (__builtin_expect(at + kLanes <= size, true)) return store(row + at, x);
  if (at < size) store_few(row + at, size - at, x);
}

// A polynomial is one long chain of dependent steps, so these take several vectors at once, and
// the CPU always has another step to start.
#define OPSTAGE_EACH(i) OPSTAGE_UNROLL for (size_t i = 0; i < kCount; ++i)

template <size_t kCount, class... Rest>
OPSTAGE_INLINE void polynomial(Floats (&sums)[kCount], const Floats (&x)[kCount], float highest,
                               Rest... rest) {
  OPSTAGE_EACH(i) sums[i] = all(highest);
  OPSTAGE_UNROLL
  for (const float next[] = {rest...}; float each : next) {
    OPSTAGE_EACH(i) sums[i] = multiply_add(sums[i], x[i], all(each));
  }
}

// Replaces x, which is at most 88.8, by e to its power: to within 3e-7, or roughly to within 1e-4.
// It is exactly 0 below -87.7.
template <bool kRoughly = false, size_t kCount>
OPSTAGE_INLINE void exponentiate(Floats (&x)[kCount]) {
  Floats biased[kCount], sums[kCount];
  OPSTAGE_EACH(i) x[i] = larger(all(-88.f), x[i]);
  OPSTAGE_EACH(i) biased[i] = multiply_add(x[i], all(kLog2e), all(kRounder + 127));
  OPSTAGE_EACH(i) x[i] = multiply_add(x[i], all(kLog2e), (kRounder + 127) - biased[i]);
  if constexpr (kRoughly) {
    polynomial(sums, x, 5.500893e-2f, 2.4221096e-1f, 6.9328293e-1f, 1.f);
  } else {
    polynomial(sums, x, 1.3264727e-3f, 9.6715126e-3f, 5.5507337e-2f, 2.4022242e-1f, 6.9314698e-1f,
               1.f);
  }
  OPSTAGE_EACH(i) x[i] = sums[i] * Floats(Bits(biased[i]) << 23);
}

constexpr size_t kActivatedAtOnce = 4;

// In place, on at least `size` numbers: there must be whole groups of kActivatedAtOnce vectors.
template <Activation activation>
void activate(float* numbers, size_t size, float alpha) {
  constexpr size_t kCount = kActivatedAtOnce;
  for (float* at = numbers; at < numbers + size; at += kCount * kLanes) {
    auto x = [at](size_t i) { return load(at + i * kLanes); };
    Floats y[kCount];
    if constexpr (activation == Activation::relu) {
      OPSTAGE_EACH(i) y[i] = larger(Floats{}, x(i));
    } else if constexpr (activation == Activation::gelu) {
      // Abramowitz and Stegun 7.1.28, scaled so that the normal tail beyond t is 1 / y^16.
      Floats t[kCount];
      OPSTAGE_EACH(i) t[i] = smaller(magnitude(x(i)), all(12.f));
      polynomial(y, t, 5.6212997e-6f, 5.1055209e-5f, 3.9686137e-5f, 3.4227392e-3f, 2.2076998e-2f,
                 5.2075163e-2f, 1.0442738f);
      OPSTAGE_UNROLL
      for (int squarings = 0; squarings < 4; ++squarings) {
        OPSTAGE_EACH(i) y[i] *= y[i];
      }
      OPSTAGE_EACH(i) y[i] = larger(Floats{}, x(i)) - t[i] / y[i];
    } else {  // Both of the others are x times a sigmoid.
      constexpr float kSlope = -2 * 0.79788456f;
      OPSTAGE_EACH(i) {
        const Floats slope = activation == Activation::silu
                                 ? all(-alpha)
                                 : multiply_add(x(i) * x(i), all(0.044715f * kSlope), all(kSlope));
        y[i] = smaller(all(88.8f), x(i) * slope);
      }
      exponentiate(y);
      OPSTAGE_EACH(i) y[i] = x(i) / (1.f + y[i]);
    }
    OPSTAGE_EACH(i) store(at + i * kLanes, y[i]);
  }
}

// Rows

void normalize(const float* row, size_t size, const Norm& norm, float* out) {
  float mean = 0;
  if (!norm.rms) {
    Floats even{}, odd{};
    for (size_t i = 0; i < size; i += 2 * kLanes) {
      even += read(row, i, size), odd += read(row, i + kLanes, size);
    }
    mean = across<Fold::sum>(even + odd) / float(size);
  }
  Floats even{}, odd{};
  for (size_t i = 0; i < size; i += 2 * kLanes) {
    const Floats a = read(row, i, size, mean) - mean, b = read(row, i + kLanes, size, mean) - mean;
    even = multiply_add(a, a, even), odd = multiply_add(b, b, odd);
  }
  const float variance = across<Fold::sum>(even + odd) / float(size);
  const float factor = 1 / __builtin_sqrtf(variance + norm.epsilon);
  const float *scale = norm.scale, *bias = norm.bias;
  for (size_t i = 0; i < size; i += kLanes) {
    const Floats x = (read(row, i, size) - mean) * factor;
    write(out, i, size,
          multiply_add(x, read(scale, i, size), bias ? read(bias, i, size) : Floats{}));
  }
}

void finish(float* row, size_t size, const float* residual, const Norm& norm) {
  for (size_t i = 0; residual && i < size; i += kLanes) {
    write(row, i, size, read(row, i, size) + read(residual, i, size));
  }
  if (norm.scale) normalize(row, size, norm, row);
}

// As integers, the bits of magnitudes have the same order, and NaN is above them all.
OPSTAGE_INLINE Ints widest(Ints so_far, Floats x) { return larger(so_far, Ints(magnitude(x))); }

// What to round in multiples of. It is NaN if a number was not finite, so that results are too.
OPSTAGE_INLINE float step_for(Ints widest, float limit) {
  const float size = __builtin_bit_cast(float, across<Fold::largest>(widest));
  return larger(__FLT_MIN__, size / limit + (size - size));
}

// Rounds a row to multiples of `step`, and pads it with zeros to two whole vectors.
OPSTAGE_INLINE void round_to_shorts(const float* row, size_t size, float step, char* out) {
  if (step != step) return void(__builtin_memset(out, 0, 2 * round_up(size, 2 * kLanes)));
  const float factor = 1 / step;
#pragma GCC unroll 4
  for (size_t i = 0; i < size; i += 2 * kLanes) {
    store_shorts(out + 2 * i, nearest(read(row, i, size), factor),
                 nearest(read(row, i + kLanes, size), factor));
  }
}

[[maybe_unused]] OPSTAGE_INLINE Ints round_to_bf16(Floats x) {
  const Bits rounded = Bits(x) + 0x7FFF + (Bits(x) >> 16 & 1);
  return (x == x ? Ints(rounded) : Ints(all(kNan))) >> 16;
}

void prepare(const Weight& weight, const Norm& norm, const float* row, char* prepared,
             float* spare) {
  const size_t size = weight.inputs, padded = round_up(size, kRowStep);
  auto& header = *reinterpret_cast<RowHeader*>(prepared);
  char* out = prepared + sizeof header;
  if (norm.scale) normalize(row, size, norm, spare), row = spare;
#ifdef OPSTAGE_DOT_BF16
  if (weight.format == Format::bf16) {
    for (size_t i = 0; i < padded; i += 2 * kLanes) {
      store_shorts(out + 2 * i, round_to_bf16(read(row, i, size)),
                   round_to_bf16(read(row, i + kLanes, size)));
    }
    return;
  }
#endif
  if (weight.format == Format::bf16 || weight.format == Format::float32) {
    for (size_t i = 0; i < padded; i += kLanes) store(out + 4 * i, read(row, i, size));
    return;
  }
  // The range of the row, and of zero. Negative numbers are the highest as unsigned bits.
  Ints high{};
  Bits low{};
  const float* levelers = weight.levelers;
  for (size_t i = 0; i < padded; i += 2 * kLanes) {
    const Floats a = read(row, i, size) * load(levelers + i),
                 b = read(row, i + kLanes, size) * load(levelers + i + kLanes);
    high = larger(high, larger(Ints(a), Ints(b))), low = larger(low, larger(Bits(a), Bits(b)));
    store(spare + i, a), store(spare + i + kLanes, b);
  }
  const Ints depth = larger(Ints{}, Ints(low ^ 0x80000000));
  if (weight.format == Format::int8_wide) {
    header = {step_for(larger(high, depth), weight.largest_input), 0};
    return round_to_shorts(spare, padded, header.scale, out);
  }
  const float below = __builtin_bit_cast(float, across<Fold::largest>(depth));
  const float step = step_for(high, 255) + step_for(depth, 255);
  const float factor = 1 / step, zero = (below * factor + kRounder) - kRounder;
  header = {step, zero};
  for (size_t i = 0; i < padded; i += 4 * kLanes) {
    Ints rounded[4];
    OPSTAGE_UNROLL
    for (int j = 0; j < 4; ++j) rounded[j] = nearest(load(spare + i + j * kLanes), factor, zero);
    store_bytes(out + i, rounded);
  }
}

// Tiles
//
// A tile is up to six rows by one panel. In each step it takes four bytes of each row, and the
// weights that they multiply. Each struct here is one way to do that.

struct Float32 {
  using Sum = Floats;
  static constexpr size_t kInputs = 1;       // In a step.
  static constexpr size_t kWeightBytes = 4;  // For a column, in a step.
  static constexpr int kRun = 1;             // The steps in a turn of the loop.
  static constexpr bool kShort = false;      // Whether a turn sums in 16 bits.
  static OPSTAGE_INLINE Floats weights(const char* panel, int index, int /* vectors */) {
    return load(panel + index * sizeof(Floats));
  }
  static OPSTAGE_INLINE Floats dot(Floats sum, Ints inputs, Floats weights) {
    return multiply_add(Floats(inputs), weights, sum);
  }
};

struct Int16 {
  using Sum = Ints;
  static constexpr size_t kInputs = 2, kWeightBytes = 4;
  static constexpr int kRun = 1;
  static constexpr bool kShort = false;
  static OPSTAGE_INLINE Ints weights(const char* panel, int index, int) {
    return load<Ints>(panel + index * sizeof(Ints));
  }
  static OPSTAGE_INLINE Ints dot(Ints sum, Ints inputs, Ints weights) {
    return dot_shorts(sum, inputs, weights);
  }
};

struct Int8Wide : Int16 {
  static constexpr size_t kWeightBytes = 2;
  static constexpr int kRun = 2;
  static OPSTAGE_INLINE Ints weights(const char* panel, int index, int) {
    return widen_bytes(panel + index * sizeof(Ints) / 2);
  }
};

struct Int8 : Int16 {
  static constexpr size_t kInputs = 4;
#ifdef OPSTAGE_SHORT_SUMS
  static constexpr int kRun = kDepthStep / kInputs;
  static constexpr bool kShort = true;
#endif
  static OPSTAGE_INLINE Ints dot(Ints sum, Ints inputs, Ints weights) {
    return dot_bytes(sum, inputs, weights);
  }
};

#ifdef OPSTAGE_DOT_BF16
struct Bf16 : Int16 {
  using Sum = Floats;
  static OPSTAGE_INLINE Floats dot(Floats sum, Ints inputs, Ints weights) {
    return dot_bf16(sum, inputs, weights);
  }
};
#else
// A lane holds the weights of two steps.
struct Bf16 : Float32 {
  static constexpr size_t kWeightBytes = 2;
  static constexpr int kRun = 2;
  static OPSTAGE_INLINE Floats weights(const char* panel, int index, int vectors) {
    const Bits pair = load<Bits>(panel + index % vectors * sizeof(Bits));
    return Floats(index < vectors ? pair << 16 : pair & 0xFFFF0000);
  }
};
#endif

// Has a vector computed by here. Otherwise GCC regroups integer sums, and runs out of registers.
template <class Vector>
OPSTAGE_INLINE void settle([[maybe_unused]] Vector& x) {
#if defined(__AVX2__) && defined(__OPTIMIZE__) && !defined(OPSTAGE_EMULATED)
  asm volatile("" : "+v"(x));
#endif
}

struct Tile {
  const char* rows;
  size_t row_bytes;
  const char* panel;
  size_t depth;
  float* sums;  // Those of integers are stored as their bits.
  size_t sums_stride;
};

// One turn of the loop, on one panel. Short sums leave their totals in `out`.
template <class Way, int kRows, int kVectors>
OPSTAGE_INLINE void sum_turn(typename Way::Sum (&sums)[kRows][kVectors], const char* rows,
                             size_t row_bytes, const char* panel, float* out) {
  OPSTAGE_UNROLL
  for (int step = 0; step < Way::kRun; ++step) {
    decltype(Way::weights(panel, 0, 0)) weights[kVectors];
    OPSTAGE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = Way::weights(panel, step * kVectors + v, kVectors);
      settle(weights[v]);
    }
    OPSTAGE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Ints inputs = all(load<int32_t>(rows + r * row_bytes + 4 * step));
      OPSTAGE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        auto sum =
            Way::dot(Way::kShort && !step ? typename Way::Sum{} : sums[r][v], inputs, weights[v]);
        settle(sum);
        sums[r][v] = sum;
      }
    }
  }
  if constexpr (Way::kShort) {  // The 16-bit sums fill the registers, so the totals stay in memory.
    Ints multipliers[kVectors];
    OPSTAGE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      multipliers[v] = widen_bytes(panel + kDepthStep * kPanel + 2 * v * kLanes);
    }
    OPSTAGE_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const Ints run = sums[i / kVectors][i % kVectors];
      store(out + i * kLanes,
            dot_shorts(load<Ints>(out + i * kLanes), run, multipliers[i % kVectors]));
    }
    asm volatile("" ::: "memory");
  }
}

// With several streams, it takes a panel at each of `offsets`, and their sums follow one another.
template <class Way, int kRows, int kVectors, int kStreams = 1>
__attribute__((noinline)) void sum_tile(const Tile& tile, const size_t* offsets) {
  constexpr size_t kTurnBytes =
      kVectors * kLanes * (Way::kRun * Way::kWeightBytes + (Way::kShort ? 2 : 0));
  const size_t row_bytes = tile.row_bytes, stride = Way::kShort ? kPanel : tile.sums_stride;
  const char *rows = tile.rows, *panel = tile.panel;
  const char* const end = rows + tile.depth / Way::kInputs * 4;
  float* const out = tile.sums;
  typename Way::Sum sums[kStreams][kRows][kVectors];
  size_t starts[kStreams];
  OPSTAGE_UNROLL
  for (int s = 0; s < kStreams; ++s) {
    starts[s] = s ? offsets[s] : 0;
    OPSTAGE_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[s][i / kVectors][i % kVectors] = typename Way::Sum{};
      if (Way::kShort) store(out + s * kRows * kPanel + i * kLanes, Ints{});
    }
  }
  do {
    OPSTAGE_UNROLL
    for (size_t line = 0; line < (kStreams == 1 ? kTurnBytes : 0); line += kCacheLine) {
      prefetch(panel, line + kPrefetchBytes);
    }
    OPSTAGE_UNROLL
    for (int s = 0; s < kStreams; ++s) {
      sum_turn<Way>(sums[s], rows, row_bytes, panel + starts[s], out + s * kRows * kPanel);
    }
    rows += 4 * Way::kRun, panel += kTurnBytes;
  } while (rows != end);
  OPSTAGE_UNROLL
  for (int r = 0; r < (Way::kShort ? 0 : kStreams * kRows); ++r) {
    OPSTAGE_UNROLL
    for (int v = 0; v < kVectors; ++v)
      store(out + r * stride + v * kLanes, sums[r / kRows][r % kRows][v]);
  }
}

// Sums any number of rows, in tiles of nearly equal height.
template <class Way, int kVectors>
OPSTAGE_INLINE void sum_rows(Tile tile, size_t count) {
  static constexpr void (*kTiles[])(const Tile&, const size_t*) = {
      sum_tile<Way, 1, kVectors>, sum_tile<Way, 2, kVectors>, sum_tile<Way, 3, kVectors>,
      sum_tile<Way, 4, kVectors>, sum_tile<Way, 5, kVectors>, sum_tile<Way, 6, kVectors>};
  for (unsigned tiles = (count + kTileRows - 1) / kTileRows; tiles; --tiles) {
    const size_t rows = unsigned(count + tiles - 1) / tiles;
    kTiles[rows - 1](tile, nullptr);
    tile.rows += rows * tile.row_bytes, tile.sums += rows * tile.sums_stride, count -= rows;
  }
}

// Products

// Scales a panel's sums and adds its biases. Each half of a row has a place of its own.
template <bool kIntegers>
void scale_sums(const Product& product, const float* sums, const char* tail, float* first_half,
                float* second_half, size_t stride) {
  constexpr size_t kCount = kTileVectors;
  Floats scales[kCount], totals[kCount], biases[kCount];
  OPSTAGE_EACH(v) {
    scales[v] = load(tail + v * sizeof(Floats));
    totals[v] = load(tail + (kCount + v) * sizeof(Floats));
    biases[v] = load(tail + (2 * kCount + v) * sizeof(Floats));
  }
  const char* header = product.rows;
  const size_t row_bytes = product.row_bytes;
  for (const float* end = sums + product.row_count * kPanel; sums != end; sums += kPanel) {
    Floats x[kCount];
    if constexpr (kIntegers) {
      const Floats scale = all(load<float>(header + offsetof(RowHeader, scale)));
      const Floats zero = all(load<float>(header + offsetof(RowHeader, zero)));
      OPSTAGE_EACH(v)
      x[v] = multiply_add(zero, totals[v], to_floats(load<Ints>(sums + v * kLanes)));
      OPSTAGE_EACH(v) x[v] = multiply_add(x[v] * scales[v], scale, biases[v]);
    } else {
      OPSTAGE_EACH(v) x[v] = load(sums + v * kLanes) + biases[v];
    }
    OPSTAGE_EACH(v)
    store((v < kCount / 2 ? first_half : second_half) + v % (kCount / 2) * kLanes, x[v]);
    header += row_bytes, first_half += stride, second_half += stride;
  }
}

// Copies `columns` of each row of `from`, multiplied by those of `factors` if it is gated.
template <bool kGated>
void write_rows(const float* from, const float* factors, size_t count, float* out, size_t stride,
                size_t columns) {
  constexpr size_t kCount = kTileVectors / (kGated ? 2 : 1), kWidth = kCount * kLanes;
  for (size_t at = 0; at < count * kWidth; at += kWidth, out += stride) {
    OPSTAGE_EACH(v) {
      const Floats x = load(from + at + v * kLanes);
      write(out, v * kLanes, columns, kGated ? x * load(factors + at + v * kLanes) : x);
    }
  }
}

// Turns the sums of one panel, which it overwrites, into results.
void conclude(const Product& product, size_t index, float* sums) {
  static constexpr void (*kActivations[])(float*, size_t, float) = {
      nullptr, activate<Activation::relu>, activate<Activation::gelu>,
      activate<Activation::gelu_tanh>, activate<Activation::silu>};
  const Weight& weight = *product.weight;
  const bool integers = weight.format == Format::int8 || weight.format == Format::int8_wide;
  const auto scale = integers ? scale_sums<true> : scale_sums<false>;
  const auto activation = kActivations[size_t(product.activation)];
  const size_t width = weight.gated ? kPanel / 2 : kPanel, count = product.row_count;
  const size_t columns = smaller(width, weight.outputs - index * width);
  const char* tail = weight.data + (index + 1) * weight.panel_bytes - 3 * kPanel * sizeof(float);
  float* out = product.out + index * width;
  if (!activation && columns == kPanel) {
    return scale(product, sums, tail, out, out + kPanel / 2, product.out_stride);
  }
  alignas(64) float values[kMostRows * kPanel + kActivatedAtOnce * kLanes];
  scale(product, sums, tail, values, weight.gated ? sums : values + kPanel / 2, width);
  if (activation) {
    OPSTAGE_UNROLL
    for (size_t v = 0; v < kActivatedAtOnce; ++v)
      store(values + count * width + v * kLanes, Floats{});
    activation(values, count * width, product.alpha);
  }
  (weight.gated ? write_rows<true> : write_rows<false>)(values, sums, count, out,
                                                        product.out_stride, columns);
}

// One row waits for memory, which a core reads 1.6 times as fast from several places at once, and
// with no hints. So its panels are cut into streams, of which the last may overlap the one before.
template <class Way>
void multiply_as(const Product& product) {
  constexpr size_t kStreams = 4;
  const Weight& weight = *product.weight;
  const size_t count = product.row_count, panels = product.end_panel - product.first_panel;
  const size_t streams = count == 1 && panels >= kStreams ? kStreams : 1;
  const size_t length = (panels + streams - 1) / streams;
  size_t starts[kStreams], offsets[kStreams];
  for (size_t s = 0; s < streams; ++s) {
    starts[s] = smaller(s * length, panels - length), offsets[s] = starts[s] * weight.panel_bytes;
  }
  alignas(64) float sums[kMostRows * kPanel];
  for (size_t index = product.first_panel; index < product.first_panel + length; ++index) {
    const Tile tile{product.rows + sizeof(RowHeader),
                    product.row_bytes,
                    weight.data + index * weight.panel_bytes,
                    weight.depth,
                    sums,
                    kPanel};
    streams > 1 ? sum_tile<Way, 1, kTileVectors, kStreams>(tile, offsets)
                : sum_rows<Way, kTileVectors>(tile, count);
    for (size_t s = 0; product.out && s < streams; ++s)
      conclude(product, index + starts[s], sums + s * kPanel);
  }
}

void multiply(const Product& product) {
  static constexpr void (*kWays[])(const Product&) = {multiply_as<Int8>, multiply_as<Int8Wide>,
                                                      multiply_as<Bf16>, multiply_as<Float32>};
  kWays[size_t(product.weight->format)](product);
}

// Attention
//
// Keys and values are packed as panels, so the same tiles multiply them. As 16-bit integers, each
// query, key and value has a scale of its own, and so has each query's row of probabilities.

// A mask this low leaves a key no weight beside any key whose mask is higher.
constexpr float kMasked = -1e38f;
// The sum of a row's rounded probabilities is at most twice the second, so no sum overflows.
constexpr float kLargestValue = 2047, kProbabilityBudget = 1 << 19, kLargestShort = 32767;

struct HeadLayout {
  HeadLayout(size_t key_count, size_t head_size)
      : keys(round_up(key_count, kHeadPanel)), size(round_up(head_size, kHeadPanel)) {}
  char* key_panel(const Head& head, size_t key) const { return head.packed + 4 * key * size; }
  char* value_panel(const Head& head, size_t column) const {
    return head.packed + 4 * keys * (size + column);
  }
  float* key_scales(const Head& head) const {
    return reinterpret_cast<float*>(head.packed) + 2 * keys * size;
  }
  float* value_scales(const Head& head) const { return key_scales(head) + keys; }
  // The largest rounded query or key whose products cannot overflow.
  float largest() const { return smaller(kLargestShort, 46000 / __builtin_sqrtf(float(size))) - 1; }
  const size_t keys, size;
};

size_t head_bytes(size_t key_count, size_t size) {
  const HeadLayout layout(key_count, size);
  return 4 * layout.keys * (2 * layout.size + 2);
}

size_t attend_bytes(size_t key_count, size_t size) {
  const HeadLayout layout(key_count, size);
  return 4 * (layout.keys + kQueryBlock * (layout.keys + kHeadPanel + layout.size));
}

// A head's rows lie too far apart for the CPU to see what comes next.
OPSTAGE_INLINE void prefetch_later_row(const float* row, size_t stride, size_t size) {
  constexpr size_t kRowsAhead = 8;
  for (size_t i = 0; i < 4 * size; i += kCacheLine) prefetch(row, 4 * kRowsAhead * stride + i);
}

// Rounds rows to 16 bits, each with a step of its own. Each pass takes all of the rows, so that the
// CPU does not wait for one row's division. Nearly all heads have one of two sizes, and loops of a
// known length take half the time.
template <size_t kSize = 0>
void round_rows(const float* rows, size_t stride, size_t count, size_t size, float limit,
                float* steps, char* out) {
  if constexpr (kSize) {
    size = kSize;
  } else if (size == 32 || size == 64) {
    return (size == 32 ? round_rows<32> : round_rows<64>)(rows, stride, count, size, limit, steps,
                                                          out);
  }
  for (size_t r = 0; r < count; ++r) {
    prefetch_later_row(rows + r * stride, stride, size);
    Ints so_far{};
#pragma GCC unroll 8
    for (size_t i = 0; i < size; i += kLanes)
      so_far = widest(so_far, read(rows + r * stride, i, size));
    steps[r] = step_for(so_far, limit);
  }
  for (size_t r = 0; r < count; ++r) {
    round_to_shorts(rows + r * stride, size, steps[r], out + 2 * r * round_up(size, kHeadPanel));
  }
}

// Writes a panel's worth of rows as its columns, four bytes at a time.
void transpose(const char* rows, size_t row_bytes, size_t count, size_t steps, char* panel) {
  if (count < kHeadPanel) __builtin_memset(panel, 0, 4 * steps * kHeadPanel);
  for (; count; --count, rows += row_bytes, panel += 4) {
#pragma GCC unroll 8
    for (size_t i = 0; i < steps; ++i)
      store(panel + 4 * kHeadPanel * i, load<int32_t>(rows + 4 * i));
  }
}

void pack_head(const Head& head, char* spare) {
  const HeadLayout layout(head.key_count, head.size);
  const size_t size = head.size, stride = head.stride, row_bytes = 2 * layout.size;
  const float largest = layout.largest();
  for (size_t first = 0; first < head.key_count; first += kHeadPanel) {
    const size_t count = smaller(kHeadPanel, head.key_count - first);
    const float *keys = head.keys + first * stride, *values = head.values + first * stride;
    char* const key_panel = layout.key_panel(head, first);
    if (!head.int16) {
      transpose(reinterpret_cast<const char*>(keys), 4 * stride, count, size, key_panel);
      for (size_t column = 0; column < size; column += kHeadPanel) {
        char* to = layout.value_panel(head, column) + 4 * kHeadPanel * first;
        for (size_t r = 0; r < count; ++r, to += 4 * kHeadPanel) {
          store(to, read(values + r * stride, column, size));
          store(to + sizeof(Floats), read(values + r * stride, column + kLanes, size));
        }
      }
      continue;
    }
    float *key_scales = layout.key_scales(head) + first,
          *value_scales = layout.value_scales(head) + first;
    store(key_scales, Floats{}), store(key_scales + kLanes, Floats{});
    store(value_scales, Floats{}), store(value_scales + kLanes, Floats{});
    round_rows(keys, stride, count, size, largest, key_scales, spare);
    transpose(spare, row_bytes, count, (size + 1) / 2, key_panel);
    round_rows(values, stride, count, size, kLargestValue, value_scales, spare);
    // A lane holds the values of two keys. An odd one is paired with itself, which gets no weight.

    for (size_t i = 0; i < layout.size; i += kLanes) {
      char* to = layout.value_panel(head, i - i % kHeadPanel) + i % kHeadPanel * 4 +
                 2 * kHeadPanel * first;
      for (size_t r = 0; r < count; r += 2, to += 4 * kHeadPanel) {
        const char* even = spare + r * row_bytes + 2 * i;
        store(to, widen_shorts(even) | widen_shorts(r + 1 < count ? even + row_bytes : even) << 16);
      }
    }
  }
}

// How many keys these queries need: those after them are masked for all.
size_t keys_in_sight(const Head& head, size_t first, size_t count) {
  if (!head.mask) return head.key_count;
  size_t most = 0;
  for (size_t r = 0; r < (head.mask_query_stride ? count : 1); ++r) {
    const float* mask = head.mask + (first + r) * head.mask_query_stride;
    size_t end = head.key_count;
    while (end && mask[(end - 1) * head.mask_key_stride] <= kMasked) --end;
    most = larger(most, end ? end : head.key_count);
  }
  return most;
}

void copy_mask(const Head& head, size_t query, size_t keys, size_t padded, float* out) {
  const float* mask = head.mask ? head.mask + query * head.mask_query_stride : nullptr;
  store(out + padded - kLanes, all(-kInfinity)), store(out + padded - kHeadPanel, all(-kInfinity));
  if (mask && head.mask_key_stride) return void(__builtin_memcpy(out, mask, 4 * keys));
  for (size_t i = 0; i < keys; i += kLanes) write(out, i, keys, all(mask ? *mask : 0.f));
}

// Turns a row of sums into the weights of the values, in place. Returns the factor that then turns
// their weighted sum into the result.
template <bool kInt16>
float soften(const Head& head, const HeadLayout& layout, float* row, size_t padded, float scale,
             const float* mask, float* probabilities) {
  const float *key_scales = layout.key_scales(head), *value_scales = layout.value_scales(head);
  Floats top[2] = {all(-kInfinity), all(-kInfinity)};
  for (size_t i = 0; i < padded; i += kHeadPanel) {
    OPSTAGE_UNROLL
    for (size_t v = 0, at = i; v < 2; ++v, at += kLanes) {
      const Floats sum =
          kInt16 ? to_floats(load<Ints>(row + at)) * load(key_scales + at) : load(row + at);
      const Floats score = multiply_add(sum, all(scale), load(mask + at));
      top[v] = larger(score, top[v]);
      store(row + at, score);
    }
  }
  float highest = across<Fold::largest>(larger(top[0], top[1]));
  const bool empty = highest == -kInfinity && head.zero_if_all_masked;
  if (empty) highest = 0;
  Floats total{}, weighted{}, heaviest{};
  // Lanes are summed in the order of the keys, however many vectors are taken at once.
  auto raise = [&]<size_t kCount>(size_t at) __attribute__((always_inline)) {
    Floats x[kCount];
    OPSTAGE_EACH(v) x[v] = load(row + at + v * kLanes) - highest;
    exponentiate<kInt16>(x);
    OPSTAGE_EACH(v) store(row + at + v * kLanes, x[v]);
    OPSTAGE_UNROLL
    for (size_t v = 0; v < kCount; v += 2, at += kHeadPanel) {
      total += x[v] + x[v + 1];
      if constexpr (kInt16) {
        const Floats a = x[v] * load(value_scales + at),
                     b = x[v + 1] * load(value_scales + at + kLanes);
        weighted += a + b, heaviest = larger(larger(a, b), heaviest);
      }
    }
  };
  size_t done = 0;
  for (; done + 2 * kHeadPanel <= padded; done += 2 * kHeadPanel)
    raise.template operator()<4>(done);
  if (done < padded) raise.template operator()<2>(done);
  const float share = empty ? 0 : 1 / across<Fold::sum>(total);
  for (size_t i = 0, keys = head.key_count; probabilities && i < keys; i += kLanes) {
    write(probabilities, i, keys, read(row, i, padded) * share);
  }
  if constexpr (!kInt16) return share;
  const float step = larger(larger(across<Fold::largest>(heaviest) / kLargestShort, __FLT_MIN__),
                            across<Fold::sum>(weighted) / kProbabilityBudget);
  const float factor = 1 / step;
  char* const out = reinterpret_cast<char*>(row);
  if (!(step < kInfinity)) return __builtin_memset(out, 0, 2 * padded), kNan;
  for (size_t i = 0; i < padded; i += kHeadPanel) {
    const size_t j = i + kLanes;
    store_shorts(out + 2 * i, nearest(load(row + i) * load(value_scales + i), factor),
                 nearest(load(row + j) * load(value_scales + j), factor));
  }
  return share * step;
}

template <class Way>
void attend_as(const Head& head, size_t first, size_t count, char* spare) {
  constexpr bool kInt16 = Way::kInputs == 2;
  const HeadLayout layout(head.key_count, head.size);
  const size_t size = head.size, keys = keys_in_sight(head, first, count);
  const size_t padded = round_up(keys, kHeadPanel), stride = padded + kHeadPanel;
  float* const mask = reinterpret_cast<float*>(spare);
  float *const scores = mask + padded, *const sums = scores + count * stride;
  float factors[kQueryBlock];

  Tile tile{reinterpret_cast<const char*>(head.queries + first * head.stride), 4 * head.stride};
  if constexpr (kInt16) {
    char* const rounded = reinterpret_cast<char*>(sums);
    round_rows(head.queries + first * head.stride, head.stride, count, size, layout.largest(),
               factors, rounded);
    tile = {rounded, 2 * layout.size};
  }
  for (size_t key = 0; key < padded; key += kHeadPanel) {
    sum_rows<Way, 2>({tile.rows, tile.row_bytes, layout.key_panel(head, key),
                      round_up(size, Way::kInputs), scores + key, stride},
                     count);
  }
  for (size_t r = 0; r < count; ++r) {
    if (r == 0 || head.mask_query_stride) copy_mask(head, first + r, keys, padded, mask);
    float* probabilities = head.probabilities;
    if (probabilities) probabilities += (first + r) * head.key_count;
    factors[r] = soften<kInt16>(head, layout, scores + r * stride, padded,
                                kInt16 ? head.scale * factors[r] : head.scale, mask, probabilities);
  }
  for (size_t column = 0; column < size; column += kHeadPanel) {
    sum_rows<Way, 2>({reinterpret_cast<char*>(scores), 4 * stride, layout.value_panel(head, column),
                      round_up(keys, Way::kInputs), sums + column, layout.size},
                     count);
  }
  for (size_t r = 0; r < count; ++r) {
    float* out = head.out + (first + r) * head.out_stride;
    for (size_t i = 0; i < size; i += kLanes) {
      const auto sum = load<typename Way::Sum>(sums + r * layout.size + i);
      write(out, i, size, __builtin_convertvector(sum, Floats) * factors[r]);
    }
  }
}

void attend(const Head& head, size_t first_query, size_t count, char* spare) {
  (head.int16 ? attend_as<Int16> : attend_as<Float32>)(head, first_query, count, spare);
}

}  // namespace

const Kernels OPSTAGE_SET{kPanel,     Int8::kShort, prepare,   multiply, finish,
                          head_bytes, attend_bytes, pack_head, attend};

}  // namespace opstage::tuned
