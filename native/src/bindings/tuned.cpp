// Packing weights for the tuned kernels, and what this CPU can do with them.
#include <nanobind/ndarray.h>

#include "bindings/arrays.hpp"
#include "tuned/layers.hpp"
#include "tuned/packing.hpp"

namespace opstage {
namespace {

using Matrix = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using Vector = std::optional<nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>>;

const float* numbers(const Vector& vector, size_t size, const std::string& name) {
  if (!vector || vector->size() == size) return vector ? vector->data() : nullptr;
  throw std::invalid_argument(name + " has " + std::to_string(vector->size()) +
                              " elements, and the weight needs " + std::to_string(size));
}

nb::object pack_weight(const Matrix& weight, const std::string& format_name,
                       const std::string& set_name, const Vector& bias, bool gated,
                       const Vector& smooth) {
  const tuned::Matrix matrix{weight.data(),
                             weight.shape(0),
                             weight.shape(1),
                             weight.stride(0),
                             weight.stride(1),
                             numbers(bias, weight.shape(1), "bias"),
                             numbers(smooth, weight.shape(0), "smooth"),
                             gated};
  const tuned::Format format = tuned::format_named(format_name);
  const tuned::InstructionSet& set = tuned::instruction_set(set_name);
  const int64_t size = tuned::packed_size(matrix, format, set);
  nb::object packed = empty_array(OPSTAGE_UINT8, {&size, 1});
  auto* out = static_cast<char*>(nb::cast<nb::ndarray<>>(packed).data());
  without_gil([&] { tuned::pack(matrix, format, set, out); });
  return packed;
}

double product_rate(const std::string& format_name, const std::string& set_name, size_t rows,
                    size_t inputs, size_t outputs, double seconds) {
  const tuned::Format format = tuned::format_named(format_name);
  const tuned::InstructionSet& set = tuned::instruction_set(set_name);
  if (!rows) throw std::invalid_argument("a product needs at least one row");
  return without_gil([&] {
    std::vector<float> numbers(inputs + outputs);
    for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = float(i % 29) / 13 - 1;
    const tuned::Matrix matrix{numbers.data(), inputs, outputs, 1, 1};
    const size_t size = tuned::packed_size(matrix, format, set);
    std::vector<tuned::RowHeader> aligned(size / sizeof(tuned::RowHeader) + 1);
    char* packed = reinterpret_cast<char*>(aligned.data());
    tuned::pack(matrix, format, set, packed);
    return tuned::product_rate(tuned::open_weight({packed, size}), rows, seconds);
  });
}

}  // namespace

void bind_tuned(nb::module_& module) {
  module.attr("PACKING_VERSION") = tuned::kPackingVersion;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (auto& set : tuned::instruction_sets()) {
      if (set.kernels) names.emplace_back(set.name);
    }
    return names;
  });
  module.def("pack_weight", pack_weight, "weight"_a, "format"_a, "instruction_set"_a,
             "bias"_a.none() = nb::none(), "gated"_a = false, "smooth"_a.none() = nb::none());
  module.def("product_rate", product_rate, "format"_a, "instruction_set"_a, "rows"_a, "k"_a, "n"_a,
             "seconds"_a);
}

}  // namespace opstage
