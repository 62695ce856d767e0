// A tensor's elements as JSON's numbers and words. None of it needs the GIL.
#pragma once

#include <locale.h>

#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>

#include "bindings/json_text.hpp"

namespace opstage::json {

struct Half {
  explicit Half(double value) {
    const double size = std::fabs(value);
    if (size < 65520) {  // From there on, it rounds to infinity.
      const int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
      bits = ((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent)));
    } else {
      bits = std::isnan(value) ? 0x7e00 : 0x7c00;
    }
    bits |= std::signbit(value) << 15;
  }
  explicit operator double() const {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                        : exponent     ? std::ldexp(fraction + 1024, exponent - 25)
                                       : std::ldexp(fraction, -24);
    return bits >> 15 ? -size : size;
  }
  uint16_t bits;
};

struct Bfloat {
  explicit Bfloat(double value) {
    const auto wide = std::bit_cast<uint32_t>(float(value));
    bits = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator double() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
  uint16_t bits;
};

// Says what came, to follow "the input has ".
[[noreturn]] inline void misfit(std::string_view token, const std::string& why) {
  throw Error(std::string(token.substr(0, 40)) + (token.size() > 40 ? "..." : "") + ", which is " +
              why);
}

inline double to_double(std::string_view token) {
  if (token[0] == '"') {
    if (token != "\"NaN\"" && token != "\"Infinity\"" && token != "\"-Infinity\"")
      misfit(token, "a string and not a number");
    token = token.substr(1, token.size() - 2);
  }
  if (token == "null") return NAN;
  if (token.back() == 'e') return token == "true";
  double value = 0;
  if (std::from_chars(token.data(), token.data() + token.size(), value).ec == std::errc())
    return value;
  // `from_chars` does not say whether it was too large or too small.
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  value = strtod_l(std::string(token).c_str(), nullptr, plain);
  if (std::isinf(value)) misfit(token, "out of its range");
  return value;
}

template <class T>
T to_element(std::string_view token) {
  if constexpr (std::is_integral_v<T>) {
    using Limits = std::numeric_limits<T>;
    std::conditional_t<Limits::is_signed, int64_t, uint64_t> whole = 0;
    const char* end = token.data() + token.size();
    const auto read = std::from_chars(token.data(), end, whole);
    if (read.ptr == end) {
      if (read.ec == std::errc() && whole == decltype(whole)(T(whole))) return T(whole);
    } else {
      const double value = to_double(token);
      if (value != std::floor(value)) misfit(token, "not a whole number");
      if (value >= double(Limits::min()) && value < std::ldexp(1, Limits::digits)) return T(value);
    }
    misfit(token, "out of its range, " + std::to_string(Limits::min()) + " to " +
                      std::to_string(Limits::max()));
  } else {
    const double value = to_double(token);
    const T narrow(value);
    if (std::isinf(double(narrow)) && !std::isinf(value)) misfit(token, "out of its range");
    return narrow;
  }
}

// A float is written as the double that it equals, so that every reader gets it exactly.
template <class T>
void append_element(std::string& to, T element) {
  char text[32];
  if constexpr (std::is_same_v<T, bool>) {
    to += element ? "true" : "false";
  } else if constexpr (std::is_integral_v<T>) {
    to.append(text, std::to_chars(text, std::end(text), element).ptr - text);
  } else if (const double value(element); std::isfinite(value)) {
    const std::string_view written(text, std::to_chars(text, std::end(text), value).ptr);
    to += written;
    if (value == std::floor(value) && written.find('e') == written.npos) to += ".0";
  } else {
    to += std::isnan(value) ? "\"NaN\"" : value > 0 ? "\"Infinity\"" : "\"-Infinity\"";
  }
}

}  // namespace opstage::json
