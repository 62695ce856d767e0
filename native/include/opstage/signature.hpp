// Checks an op's signature as it is compiled. op.hpp includes this, and nothing in it is for ops.
#ifndef OPSTAGE_SIGNATURE_HPP
#define OPSTAGE_SIGNATURE_HPP

#include <string_view>

namespace opstage::detail::signature {

using Text = std::string_view;
enum class Fault { none, arrow, no_output, type, variadic, unbound, constraint };

constexpr Text trim(Text text) {
  const auto blank = [](char c) { return c == ' ' || (c >= '\t' && c <= '\r'); };
  while (!text.empty() && blank(text.front())) text.remove_prefix(1);
  while (!text.empty() && blank(text.back())) text.remove_suffix(1);
  return text;
}

// The library's own search is no constant expression under a sanitizer.
constexpr size_t find(Text text, Text mark) {
  for (size_t at = 0; at + mark.size() <= text.size(); ++at) {
    size_t same = 0;
    while (same < mark.size() && text[at + same] == mark[same]) ++same;
    if (same == mark.size()) return at;
  }
  return Text::npos;
}

constexpr bool equal(Text a, Text b) { return a.size() == b.size() && find(a, b) == 0; }

/// The pieces of a text between its marks, each trimmed.
struct Pieces {
  constexpr Text next() {
    const size_t at = find(rest, mark);
    const Text piece = trim(rest.substr(0, at));
    more = at != Text::npos;
    rest.remove_prefix(more ? at + mark.size() : rest.size());
    return piece;
  }
  Text rest, mark;
  bool more = true;
};

constexpr bool is_type(Text name) {
  Pieces all{
      "float32 float64 float16 bfloat16 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool "
      "string float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz",
      " "};
  while (all.more) {
    if (equal(all.next(), name)) return true;
  }
  return false;
}

constexpr bool is_variable(Text name) {
  for (const char c : name) {
    const bool letter = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
    if (!letter && c != '_' && (c < '0' || c > '9')) return false;
  }
  return !name.empty() && name[0] >= 'A' && name[0] <= 'Z';
}

constexpr bool ends_with(Text text, Text end) {
  return text.size() >= end.size() && equal(text.substr(text.size() - end.size()), end);
}

/// An input or output, without its `?` or `...`.
constexpr Text name_of(Text slot) {
  slot.remove_suffix(ends_with(slot, "...") ? 3 : ends_with(slot, "?") ? 1 : 0);
  return trim(slot);
}

constexpr bool binds(Text inputs, Text name) {
  for (Pieces slots{inputs, ","}; slots.more;) {
    if (equal(name_of(slots.next()), name)) return is_variable(name);
  }
  return false;
}

constexpr Fault check_slots(Text side, Text inputs) {
  for (Pieces slots{side, ",", !side.empty()}; slots.more;) {
    const Text slot = slots.next(), name = name_of(slot);
    if (!is_type(name) && !is_variable(name)) return Fault::type;
    if (slots.more && ends_with(slot, "...")) return Fault::variadic;
    if (!is_type(name) && !binds(inputs, name)) return Fault::unbound;
  }
  return Fault::none;
}

constexpr Fault check_constraints(Pieces clauses, Text inputs) {
  while (clauses.more) {
    Pieces clause{clauses.next(), ":"};
    if (clause.rest.empty()) continue;
    const Text name = clause.next();
    if (!clause.more || !binds(inputs, name)) return Fault::constraint;
    for (Pieces later = clauses; later.more;) {
      if (equal(Pieces{later.next(), ":"}.next(), name)) return Fault::constraint;
    }
    for (Pieces types{clause.rest, "|"}; types.more;) {
      if (!is_type(types.next())) return Fault::type;
    }
  }
  return Fault::none;
}

/// It accepts what the loader does.
constexpr Fault check(Text text) {
  Pieces clauses{text, ";"};
  Pieces sides{clauses.next(), "->"};
  const Text inputs = sides.next();
  if (!sides.more) return Fault::arrow;
  const Text outputs = sides.next();
  if (sides.more) return Fault::arrow;
  if (outputs.empty()) return Fault::no_output;
  Fault fault = check_slots(inputs, inputs);
  if (fault == Fault::none) fault = check_slots(outputs, inputs);
  return fault == Fault::none ? check_constraints(clauses, inputs) : fault;
}

/// `Site` makes each op's check its own, so that each wrong one is reported.
template <class Site, Fault fault>
struct Require {
  static_assert(fault != Fault::arrow,
                "a signature has one -> between its inputs and outputs: float32, int64 -> float32");
  static_assert(fault != Fault::no_output, "a signature needs an output: float32 -> float32");
  static_assert(fault != Fault::type,
                "a signature lists types between commas: float32, float64, float16, bfloat16, int8 "
                "to int64, uint8 to uint64, bool, string, float8_e4m3fn and its kin, or a variable "
                "such as T. An optional one ends in ? and a variadic one in ...");
  static_assert(fault != Fault::variadic,
                "a signature may have ... only after its last input and its last output");
  static_assert(fault != Fault::unbound,
                "a signature's output may have a type variable only if an input has it: T -> T");
  static_assert(fault != Fault::constraint,
                "a signature may constrain each variable of its inputs once: T -> T; T: int8|bool");
};

}  // namespace opstage::detail::signature

#endif
