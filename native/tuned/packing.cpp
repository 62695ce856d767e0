#include "tuned/packing.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <vector>

namespace opstage::tuned {
namespace {

// It is followed by a float32 leveler for each padded input, and then by the panels.
struct Header {
  char magic[4] = {'o', 'p', 's', 'w'};
  uint32_t version = kPackingVersion;
  uint32_t set, format, gated, inputs, outputs;
  float largest_input = 0;
  char unused[32] = {};
};
static_assert(sizeof(Header) == 64);

// With more, a 32-bit sum of bytes could overflow.
constexpr size_t kMostIntegerInputs = 65536;
constexpr size_t kMostSize = size_t(1) << 28;
// 255 times this fits in 16 signed bits.
constexpr int kRunBudget = 128;

bool has_integers(Format format) { return format == Format::int8 || format == Format::int8_wide; }
size_t weight_bytes(Format format) {
  return has_integers(format) ? 1 : format == Format::bf16 ? 2 : 4;
}
bool has_runs(const Kernels& kernels, Format format) {
  return format == Format::int8 && kernels.short_sums;
}
size_t panels_at(const Weight& weight) { return sizeof(Header) + 4 * padded(weight.inputs); }
size_t size_of(const Weight& weight) {
  return panels_at(weight) + weight.panels * weight.panel_bytes;
}

Weight lay_out(const Kernels& kernels, Format format, bool gated, size_t inputs, size_t outputs) {
  if (!inputs || !outputs || inputs > kMostSize || outputs > kMostSize) {
    throw std::invalid_argument("a weight needs from 1 to " + std::to_string(kMostSize) +
                                " rows and columns");
  }
  if (has_integers(format) && inputs > kMostIntegerInputs) {
    throw std::invalid_argument("a weight of more than " + std::to_string(kMostIntegerInputs) +
                                " rows cannot be int8; use bf16 or float32");
  }
  const size_t depth = padded(inputs, kDepthStep), width = kernels.panel / (gated ? 2 : 1);
  const size_t multipliers = has_runs(kernels, format) ? 2 * depth / kDepthStep : 0;
  return {&kernels,
          format,
          gated,
          inputs,
          outputs,
          depth,
          padded(outputs, width) / width,
          kernels.panel * (depth * weight_bytes(format) + multipliers + 3 * sizeof(float))};
}

Weight lay_out(const Matrix& matrix, Format format, const InstructionSet& set) {
  if (matrix.gated && matrix.columns % 2) {
    throw std::invalid_argument("a gated weight needs an even number of columns");
  }
  return lay_out(*set.kernels, format, matrix.gated, matrix.rows,
                 matrix.columns / (matrix.gated ? 2 : 1));
}

double at(const Matrix& matrix, ptrdiff_t row, ptrdiff_t column) {
  return matrix.data[row * matrix.row_stride + column * matrix.column_stride];
}

// What to multiply each input by, and divide its weights by, before both are rounded.
//
// Training gives small weights to the inputs that are always large. Those inputs would set the
// scale of every row, while their weights had the fewest levels. Moving about half of each row's
// size over to its input evens out both, and needs no data.
std::vector<float> level(const Matrix& matrix) {
  constexpr double kShare = 0.45, kLeast = 1. / 1024;
  std::vector<double> sizes(matrix.rows);
  for (size_t start = 0; start < matrix.columns; start += kRowStep) {  // Quick in either order.
    const size_t end = std::min(start + kRowStep, matrix.columns);
    for (size_t row = 0; row < matrix.rows; ++row) {
      double sum = 0;
      for (size_t i = start; i < end; ++i) sum += at(matrix, row, i) * at(matrix, row, i);
      sizes[row] += sum;
    }
  }
  double largest = std::numeric_limits<double>::min();
  for (size_t row = 0; row < matrix.rows; ++row) {
    if (!std::isfinite(sizes[row])) {
      throw std::invalid_argument("a weight with NaN or infinity cannot be int8; use float32");
    }
    const double smooth = matrix.smooth ? matrix.smooth[row] : 1;
    if (!(smooth > 0 && std::isfinite(smooth))) {
      throw std::invalid_argument("smooth must be positive and finite");
    }
    largest = std::max(largest, sizes[row] = std::pow(sizes[row], kShare / 2) / smooth);
  }
  std::vector<float> levelers(padded(matrix.rows));
  for (size_t row = 0; row < matrix.rows; ++row) {
    levelers[row] = std::max(sizes[row] / largest, kLeast);  // None is above 1, or overflows.
  }
  return levelers;
}

// A column as integers. A weight is `step * numbers[row] * multipliers[run_of(row)]`.
struct Rounded {
  explicit Rounded(size_t depth) : numbers(depth), multipliers(2 * depth / kDepthStep, 1) {}
  double step = 0;
  std::vector<int> numbers, multipliers;
};

// A run is the weights whose products share a 16-bit sum: of every 16 rows, those that are in the
// first half of a lane, or those that are in the second.
constexpr size_t kRunSize = kDepthStep / 2;
size_t run_of(size_t row) { return row / kDepthStep * 2 + row / 2 % 2; }
size_t row_of(size_t run, size_t i) {
  return run / 2 * kDepthStep + run % 2 * 2 + i / 2 * 4 + i % 2;
}

double usable(double step) {
  if (step > std::numeric_limits<float>::max()) {
    throw std::invalid_argument("a weight is too large for int8; use float32");
  }
  return std::max(float(step), std::numeric_limits<float>::min());
}

int nearest(double x) { return int(x + 128.5) - 128; }

void round_column(std::span<const double> column, Rounded& out) {
  double largest = 0;
  for (double x : column) largest = std::max(largest, std::abs(x));
  const double factor = 1 / (out.step = usable(largest / 127));
  for (size_t i = 0; i < column.size(); ++i) out.numbers[i] = nearest(column[i] * factor);
}

// In each run, neither the positive numbers nor the negative ones add up to more than kRunBudget.
void round_runs(std::span<const double> column, Rounded& out) {
  const size_t runs = out.multipliers.size();
  const int most = std::min<size_t>(127, INT32_MAX / (255 * kRunBudget * runs));
  auto least_step = [&](size_t run) {
    double total = 0, size = 0;
    for (size_t i = 0; i < kRunSize; ++i)
      total += column[row_of(run, i)], size += std::abs(column[row_of(run, i)]);
    return (size + std::abs(total)) * (0.5 / 127);
  };
  double largest = 0;
  for (size_t run = 0; run < runs; ++run) largest = std::max(largest, least_step(run));
  out.step = usable(largest / most);
  for (size_t run = 0; run < runs; ++run) {
    out.multipliers[run] = std::min(int(least_step(run) / out.step) + 1, most);
    const double factor = 1 / (out.step * out.multipliers[run]);
    auto number = [&](size_t i) -> int& { return out.numbers[row_of(run, i)]; };
    auto exact = [&](size_t i) { return column[row_of(run, i)] * factor; };
    int total = 0, size = 0;
    for (size_t i = 0; i < kRunSize; ++i)
      total += number(i) = nearest(exact(i)), size += std::abs(number(i));
    for (int sign : {1, -1}) {  // Rounding may have gone over, so some go the other way.
      auto gain = [&](size_t i) {
        return sign * number(i) > 0 ? sign * (number(i) - exact(i)) : -kRunBudget;
      };
      for (int excess = (size + sign * total) / 2 - kRunBudget; excess > 0; --excess) {
        size_t worst = 0;
        for (size_t i = 1; i < kRunSize; ++i) worst = gain(i) > gain(worst) ? i : worst;
        number(worst) -= sign;
      }
    }
  }
}

uint16_t to_bf16(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return std::isnan(x) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Writes a column into its panel, `kTogether` rows at a time.
template <class Stored, size_t kTogether, class Given>
void interleave(char* panel, size_t width, size_t place, size_t depth, const Given* column) {
  for (size_t row = 0; row < depth; row += kTogether) {
    Stored values[kTogether];
    for (size_t i = 0; i < kTogether; ++i) values[i] = Stored(column[row + i]);
    std::memcpy(panel + (row * width + place * kTogether) * sizeof(Stored), values, sizeof values);
  }
}

// Writes a column into its place in a panel. Returns the sum of its integers' sizes.
int pack_column(const Weight& weight, std::span<const double> column, float bias, char* panel,
                size_t place, Rounded& rounded) {
  const size_t width = weight.kernels->panel, depth = weight.depth;
  const bool runs = has_runs(*weight.kernels, weight.format);
  int total = 0, size = 0;
  if (has_integers(weight.format)) {
    (runs ? round_runs : round_column)(column, rounded);
    for (size_t row = 0; row < depth; ++row) {
      total += rounded.numbers[row] * (runs ? rounded.multipliers[run_of(row)] : 1);
      size += std::abs(rounded.numbers[row]);
    }
  }
  const int* numbers = rounded.numbers.data();
  if (weight.format == Format::float32) {
    interleave<float, 1>(panel, width, place, depth, column.data());
  } else if (weight.format == Format::bf16) {
    std::ranges::transform(column, rounded.numbers.begin(), to_bf16);
    interleave<uint16_t, 2>(panel, width, place, depth, numbers);
  } else if (weight.format == Format::int8_wide) {
    interleave<int8_t, 2>(panel, width, place, depth, numbers);
  } else if (!runs) {
    interleave<int8_t, 4>(panel, width, place, depth, numbers);
  } else {
    for (size_t row = 0; row < depth; row += kDepthStep) {  // Their multipliers follow these rows.
      char* rows = panel + row / kDepthStep * (kDepthStep + 2) * width;
      interleave<int8_t, 4>(rows, width, place, kDepthStep, numbers + row);
      interleave<int8_t, 2>(rows + kDepthStep * width, width, place, 2,
                            &rounded.multipliers[run_of(row)]);
    }
  }
  const float tail[] = {float(rounded.step), float(-total), bias};
  interleave<float, 1>(panel + weight.panel_bytes - sizeof tail * width, width, place, 3, tail);
  return size;
}

}  // namespace

size_t packed_size(const Matrix& matrix, Format format, const InstructionSet& set) {
  return size_of(lay_out(matrix, format, set));
}

void pack(const Matrix& matrix, Format format, const InstructionSet& set, char* out) {
  const Weight weight = lay_out(matrix, format, set);
  const size_t width = set.kernels->panel, across = width / (weight.gated ? 2 : 1);
  std::memset(out, 0, size_of(weight));
  std::vector<float> levelers(matrix.rows, 1);
  if (has_integers(format)) {
    levelers = level(matrix);
    std::memcpy(out + sizeof(Header), levelers.data(), 4 * levelers.size());
  }
  const size_t stride = weight.depth + 8;  // Or the columns might all fall in one set of the cache.
  std::vector<double> columns(across * stride);
  Rounded rounded(weight.depth);
  int heaviest = 1;
  for (size_t first = 0; first < weight.outputs; first += across) {
    char* panel = out + panels_at(weight) + first / across * weight.panel_bytes;
    const size_t count = std::min(across, weight.outputs - first);
    for (size_t half = 0; half < width / across; ++half) {
      const size_t source = first + half * weight.outputs;
      for (size_t row = 0; row < matrix.rows; ++row) {
        const double factor = 1. / levelers[row];
        for (size_t i = 0; i < count; ++i)
          columns[i * stride + row] = at(matrix, row, source + i) * factor;
      }
      for (size_t i = 0; i < count; ++i) {
        const float bias = matrix.bias ? matrix.bias[source + i] : 0;
        heaviest = std::max(heaviest, pack_column(weight, {&columns[i * stride], weight.depth},
                                                  bias, panel, half * across + i, rounded));
      }
    }
  }
  const Header header{.set = uint32_t(&set - instruction_sets().data()),
                      .format = uint32_t(format),
                      .gated = weight.gated,
                      .inputs = uint32_t(weight.inputs),
                      .outputs = uint32_t(weight.outputs),
                      .largest_input = float(std::min(32767, INT32_MAX / heaviest))};
  std::memcpy(out, &header, sizeof header);
}

Weight open_weight(std::span<const char> packed) {
  auto require = [](bool holds) {
    if (holds) return;
    throw std::invalid_argument(
        "a weight was not packed by this version of opstage; load the float32 model again");
  };
  Header header{};
  require(packed.size() >= sizeof header);
  std::memcpy(&header, packed.data(), sizeof header);
  require(!std::memcmp(header.magic, Header{}.magic, 4) && header.version == kPackingVersion &&
          header.set < instruction_sets().size() && header.format <= uint32_t(Format::float32));
  const InstructionSet& set = instruction_sets()[header.set];
  const Kernels* kernels = set.kernels ? set.kernels : instruction_set(set.name).kernels;
  Weight weight =
      lay_out(*kernels, Format(header.format), header.gated, header.inputs, header.outputs);
  require(packed.size() == size_of(weight));
  weight.largest_input = header.largest_input;
  weight.levelers = reinterpret_cast<const float*>(packed.data() + sizeof header);
  weight.data = packed.data() + panels_at(weight);
  return weight;
}

size_t row_bytes(const Weight& weight) {
  const size_t each = weight.format == Format::int8        ? 1
                      : weight.format == Format::int8_wide ? 2
                                                           : 4;
  return sizeof(RowHeader) + each * padded(weight.inputs);
}

}  // namespace opstage::tuned
