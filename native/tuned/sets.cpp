#include "tuned/sets.hpp"

#include <array>
#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace opstage::tuned {
namespace {

using Sets = std::array<InstructionSet, 5>;

Sets detect() {
  Sets sets{{{"avx512_bf16"}, {"avx512_vnni"}, {"avx_vnni"}, {"avx2"}, {"portable", &portable}}};
#ifdef __x86_64__
  // These also check that the system saves the registers.
  const bool has_256 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_512 = has_256 && __builtin_cpu_supports("avx512f") &&
                       __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                       __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  // Older compilers have no names for the two newest.
  constexpr unsigned kAvxVnni = 1 << 4, kAvx512Bf16 = 1 << 5;
  unsigned subleaves = 0, newest = 0, unused;
  __get_cpuid_count(7, 0, &subleaves, &unused, &unused, &unused);
  if (subleaves) __get_cpuid_count(7, 1, &newest, &unused, &unused, &unused);
#ifdef OPSTAGE_EMULATED
  const bool emulated = has_256;
#else
  const bool emulated = false;
#endif
  if (emulated || (has_512 && newest & kAvx512Bf16)) sets[0].kernels = &avx512_bf16;
  if (emulated || has_512) sets[1].kernels = &avx512_vnni;
  if (emulated || (has_256 && newest & kAvxVnni)) sets[2].kernels = &avx_vnni;
  if (has_256) sets[3].kernels = &avx2;
#endif
  return sets;
}

const Sets sets = detect();

}  // namespace

std::span<const InstructionSet> instruction_sets() { return sets; }

const InstructionSet& instruction_set(std::string_view name) {
  std::string offered;
  for (const InstructionSet& set : sets) {
    if (!set.kernels) continue;
    if (name.empty() || set.name == name) return set;
    offered.append(offered.empty() ? "" : ", ").append(set.name);
  }
  throw std::invalid_argument("this CPU has no instruction set '" + std::string(name) +
                              "'; use one of " + offered);
}

size_t choose(std::string_view what, std::string_view name,
              std::initializer_list<std::string_view> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found != names.end()) return found - names.begin();
  std::string offered;
  for (std::string_view each : names) offered.append(offered.empty() ? "" : ", ").append(each);
  throw std::invalid_argument("there is no " + std::string(what) + " '" + std::string(name) +
                              "'; use one of " + offered);
}

}  // namespace opstage::tuned
