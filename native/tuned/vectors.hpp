// Vectors of kLanes numbers, in the compiler's own notation. Each header in sets/ includes this.
#pragma once

namespace opstage::tuned {
namespace {

#define OPSTAGE_INLINE inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

template <class T = Floats>
OPSTAGE_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
OPSTAGE_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

OPSTAGE_INLINE Floats all(float value) { return value - Floats{}; }
OPSTAGE_INLINE Ints all(int32_t value) { return value - Ints{}; }

}  // namespace
}  // namespace opstage::tuned
