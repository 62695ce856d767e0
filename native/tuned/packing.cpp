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
  return {&kernels,
          format,
          gated,
          inputs,
          outputs,
          depth,
          padded(outputs, width) / width,
          kernels.panel * (depth * weight_bytes(format) + 3 * sizeof(float))};
}

Weight lay_out(const Matrix& matrix, Format format, const InstructionSet& set) {
  if (matrix.gated && matrix.columns % 2) {
    throw std::invalid_argument("a gated weight needs an even number of columns");
  }
  return lay_out(*set.kernels, format, matrix.gated, matrix.rows,
                 matrix.columns / (matrix.gated ? 2 : 1));
}

// What to multiply each input by, and divide its weights by, before both are rounded.
//
// Training gives small weights to the inputs that are always large. Those inputs would set the
// scale of every row, while their weights had the fewest levels. Moving about half of each row's
// size over to its input evens out both, and needs no data.
std::vector<float> level(const Matrix& matrix) {
  constexpr double kShare = 0.45, kLeast = 1. / 1024;
  std::vector<double> sizes(matrix.rows);
  auto add = [&](size_t row, size_t column) {
    const double x =
        matrix.data[ptrdiff_t(row) * matrix.row_stride + ptrdiff_t(column) * matrix.column_stride];
    sizes[row] += x * x;
  };
  for (size_t start = 0; start < matrix.columns; start += kRowStep) {  // Quick in either order.
    for (size_t row = 0; row < matrix.rows; ++row) {
      for (size_t i = start; i < std::min(start + kRowStep, matrix.columns); ++i) add(row, i);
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

// Calls `visit` with the places of each group of weights whose products share a 16-bit sum.
template <class Visit>
void for_each_run(size_t depth, size_t run, Visit visit) {
  size_t places[kDepthStep / 2];
  for (size_t start = 0; run && start < depth; start += 4 * run) {
    for (size_t pair : {0, 2}) {
      for (size_t i = 0; i < 2 * run; ++i) places[i] = start + i / 2 * 4 + pair + i % 2;
      visit(std::span(places, 2 * run));
    }
  }
}

// Rounds a column to multiples of the step that it returns. In each run, neither the positive
// weights nor the negative ones add up to more than kRunBudget.
double round_column(std::span<const double> column, size_t run, std::span<int> rounded) {
  double step = 0;
  for (double x : column) step = std::max(step, std::abs(x));
  step /= 127;
  for_each_run(column.size(), run, [&](std::span<const size_t> places) {
    double total = 0, size = 0;
    for (size_t i : places) total += column[i], size += std::abs(column[i]);
    step = std::max(step, (size + std::abs(total)) / (2 * kRunBudget));
  });
  step = float(std::max(step, double(std::numeric_limits<float>::min())));
  if (std::isinf(step)) throw std::invalid_argument("a weight is too large for int8; use float32");
  const double factor = 1 / step;
  for (size_t i = 0; i < column.size(); ++i) rounded[i] = int(column[i] * factor + 128.5) - 128;
  for_each_run(column.size(), run, [&](std::span<const size_t> places) {
    int total = 0, size = 0;
    for (size_t i : places) total += rounded[i], size += std::abs(rounded[i]);
    for (int sign : {1, -1}) {
      auto gain = [&](size_t i) {
        return sign * rounded[i] > 0 ? sign * (rounded[i] - column[i] * factor) : -kRunBudget;
      };
      for (int excess = (size + sign * total) / 2 - kRunBudget; excess > 0; --excess) {
        rounded[std::ranges::max(places, {}, gain)] -= sign;
      }
    }
  });
  return step;
}

uint16_t to_bf16(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return std::isnan(x) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Writes a column into its panel, `kTogether` rows at a time.
template <class Stored, size_t kTogether, class Get>
void interleave(char* panel, size_t width, size_t place, size_t depth, Get get) {
  for (size_t row = 0; row < depth; row += kTogether) {
    Stored values[kTogether];
    for (size_t i = 0; i < kTogether; ++i) values[i] = Stored(get(row + i));
    std::memcpy(panel + (row * width + place * kTogether) * sizeof(Stored), values, sizeof values);
  }
}

}  // namespace

size_t packed_size(const Matrix& matrix, Format format, const InstructionSet& set) {
  return size_of(lay_out(matrix, format, set));
}

void pack(const Matrix& matrix, Format format, const InstructionSet& set, char* out) {
  const Weight weight = lay_out(matrix, format, set);
  const size_t width = set.kernels->panel, depth = weight.depth;
  const size_t outputs_across = width / (weight.gated ? 2 : 1);
  std::memset(out, 0, size_of(weight));
  std::vector<double> column(depth), factors(matrix.rows, 1);
  if (has_integers(format)) {
    const std::vector<float> levelers = level(matrix);
    std::memcpy(out + sizeof(Header), levelers.data(), 4 * levelers.size());
    for (size_t row = 0; row < matrix.rows; ++row) factors[row] = 1. / levelers[row];
  }
  std::vector<int> rounded(depth);
  int heaviest = 1;
  for (size_t index = 0; index < weight.panels * width; ++index) {
    const size_t place = index % width,
                 output = index / width * outputs_across + place % outputs_across;
    if (output >= weight.outputs) continue;
    const size_t source = output + place / outputs_across * weight.outputs;
    const float* from = matrix.data + ptrdiff_t(source) * matrix.column_stride;
    for (size_t row = 0; row < matrix.rows; ++row) {
      column[row] = from[ptrdiff_t(row) * matrix.row_stride] * factors[row];
    }
    char* panel = out + panels_at(weight) + index / width * weight.panel_bytes;
    float tail[] = {0, 0, matrix.bias ? matrix.bias[source] : 0};
    if (format == Format::float32) {
      interleave<float, 1>(panel, width, place, depth, [&](size_t i) { return column[i]; });
    } else if (format == Format::bf16) {
      interleave<uint16_t, 2>(panel, width, place, depth,
                              [&](size_t i) { return to_bf16(column[i]); });
    } else {
      const bool wide = format == Format::int8_wide;
      tail[0] = round_column(column, wide ? 0 : set.kernels->short_run, rounded);
      int total = 0, size = 0;
      for (int x : rounded) total += x, size += std::abs(x);
      tail[1] = -total, heaviest = std::max(heaviest, size);
      auto get = [&](size_t i) { return rounded[i]; };
      wide ? interleave<int8_t, 2>(panel, width, place, depth, get)
           : interleave<int8_t, 4>(panel, width, place, depth, get);
    }
    for (size_t i = 0; i < 3; ++i) {
      std::memcpy(panel + weight.panel_bytes - 4 * ((3 - i) * width - place), &tail[i], 4);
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
