#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace opstage {

// Sets for a while whether this thread takes denormal numbers for zero. The mode belongs to the
// thread, and a new thread inherits it, so one that serves several models sets it for each piece of
// work. Like ONNX Runtime's setting, it is for x86 alone.
class Denormals {
 public:
  explicit Denormals(bool as_zero) : before_(mode()) { set(as_zero ? kAsZero : 0); }
  ~Denormals() { set(before_); }
  Denormals(const Denormals&) = delete;

  static bool are_zero() { return mode() == kAsZero; }

 private:
  static constexpr unsigned kAsZero = 0x8040;  // MXCSR's bits for results and for operands.
#ifdef __x86_64__
  static unsigned mode() { return _mm_getcsr() & kAsZero; }
  static void set(unsigned wanted) {
    if (mode() != wanted) _mm_setcsr((_mm_getcsr() & ~kAsZero) | wanted);
  }
#else
  static unsigned mode() { return 0; }
  static void set(unsigned) {}
#endif

  const unsigned before_;
};

}  // namespace opstage
