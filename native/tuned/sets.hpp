// The instruction sets, and which of them this CPU runs.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <string_view>

#include "tuned/kernels.hpp"

namespace opstage::tuned {

struct InstructionSet {
  std::string_view name;
  const Kernels* kernels;  // Null if this CPU lacks it.
};

// Best first. The last runs anywhere.
std::span<const InstructionSet> instruction_sets();
// An empty name is the best. Throws std::invalid_argument for a set that cannot run here.
const InstructionSet& instruction_set(std::string_view name);

// The place of `name` among `names`. Throws std::invalid_argument if it has none.
size_t choose(std::string_view what, std::string_view name,
              std::initializer_list<std::string_view> names);

inline Format format_named(std::string_view name) {
  return Format(choose("format", name, {"int8", "int8_wide", "bf16", "float32"}));
}

}  // namespace opstage::tuned
