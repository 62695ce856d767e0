// JSON text, read and written without Python objects, so that none of it needs the GIL.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.hpp"

namespace opstage::json {

// Reads tokens. Beyond JSON it knows NaN and the infinities, which Python's clients write bare.
class Cursor {
 public:
  explicit Cursor(std::string_view text, size_t start = 0) : text_(text), at_(start) {}

  size_t position() const { return at_; }
  bool ended() { return peek(), at_ == text_.size(); }

  // The next character that is not white space, or 0 at the end.
  char peek() {
    while (here() == ' ' || here() == '\n' || here() == '\r' || here() == '\t') ++at_;
    return here();
  }
  bool take(char wanted) { return peek() == wanted && (++at_, true); }
  void expect(char wanted, const char* what) {
    if (!take(wanted)) fail(what);
  }

  // A number or a word, as it is written.
  std::string_view scalar() {
    peek();
    const size_t start = at_;
    const bool negative = skip('-');
    if (skip('0') || digits()) {
      if (skip('.') && !digits()) fail("a digit");
      if (skip('e') || skip('E')) {
        if (!skip('+')) skip('-');
        if (!digits()) fail("a digit");
      }
    } else if (!word("Infinity") &&
               (negative || !(word("true") || word("false") || word("null") || word("NaN")))) {
      fail("a value");
    }
    return text_.substr(start, at_ - start);
  }

  // A string as it is written. Its text is added to `plain`, with no check that it is UTF-8.
  std::string_view string(std::string* plain = nullptr) {
    expect('"', "a string");
    const size_t start = at_ - 1;
    for (;;) {
      const size_t run = at_;
      while (uint8_t(here()) >= ' ' && here() != '"' && here() != '\\') ++at_;
      if (plain) plain->append(text_.substr(run, at_ - run));
      if (skip('"')) return text_.substr(start, at_ - start);
      if (!skip('\\')) fail("the end of the string");
      const uint32_t code = escape();
      if (plain) append_utf8(*plain, code);
    }
  }

  [[noreturn]] void fail(const std::string& wanted) const {
    throw Error(at_ == text_.size()
                    ? "its JSON ends where it needs " + wanted
                    : "its JSON needs " + wanted + " at byte " + std::to_string(at_));
  }

 private:
  char here() const { return at_ < text_.size() ? text_[at_] : '\0'; }
  bool skip(char wanted) { return here() == wanted && (++at_, true); }
  bool word(std::string_view wanted) {
    return text_.substr(at_).starts_with(wanted) && (at_ += wanted.size(), true);
  }
  bool digits() {
    const size_t start = at_;
    while (here() >= '0' && here() <= '9') ++at_;
    return at_ != start;
  }

  // Half of a surrogate pair comes out as it is, and so makes text that is not UTF-8.
  uint32_t escape() {
    if (!skip('u')) {
      const size_t which = std::string_view("\"\\/bfnrt").find(here());
      if (which == std::string_view::npos) fail("an escape");
      return ++at_, "\"\\/\b\f\n\r\t"[which];
    }
    const uint32_t high = hex();
    if (high >> 10 != 0x36 || !word("\\u")) return high;
    const uint32_t low = hex();
    return low >> 10 == 0x37 ? 0x10000 + ((high & 0x3ff) << 10) + (low & 0x3ff) : high;
  }
  uint32_t hex() {
    const std::string_view four = text_.substr(at_, 4);
    uint32_t code = 0;
    if (std::from_chars(four.data(), four.data() + four.size(), code, 16).ptr - four.data() != 4)
      fail("four hex digits");
    return at_ += 4, code;
  }
  static void append_utf8(std::string& to, uint32_t code) {
    const int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    to += char("\x00\xc0\xe0\xf0"[more] | code >> 6 * more);
    for (int left = more; left--;) to += char(0x80 | (code >> 6 * left & 0x3f));
  }

  std::string_view text_;
  size_t at_;
};

// Checks a request's JSON, and copies all of it but white space and its tensors' data. In place of
// each `data` stands [start, end]: where it is in the text.
class Outline {
 public:
  Outline(std::string_view text, size_t limit)
      : in_(text, text.starts_with("\xef\xbb\xbf") ? 3 : 0), limit_(limit) {
    out_.reserve(256);
  }

  std::string make() && {
    value<true>(0);
    if (!in_.ended()) in_.fail("to end");
    return std::move(out_);
  }

 private:
  static constexpr int kTensorDepth = 2;  // The request, its list of inputs, and one of those.
  static constexpr int kMaxDepth = 128;

  template <bool keep>
  void value(int depth) {
    const char first = in_.peek();
    if (first == '"') return put<keep>(in_.string());
    if (first != '[' && first != '{') {
      const std::string_view text = in_.scalar();
      return put<keep>(text.back() == 'N' || text.back() == 'y' ? "null" : text);
    }
    if (depth == kMaxDepth) in_.fail("less nesting");
    const char last = first == '[' ? ']' : '}';
    in_.take(first);
    put<keep>({&first, 1});
    if (!in_.take(last)) {
      do first == '[' ? value<keep>(depth + 1) : member<keep>(depth);
      while (in_.take(',') && (put<keep>(","), true));
      in_.expect(last, first == '[' ? "',' or ']'" : "',' or '}'");
    }
    put<keep>({&last, 1});
  }

  template <bool keep>
  void member(int depth) {
    std::string key;
    put<keep>(in_.string(keep && depth == kTensorDepth ? &key : nullptr));
    in_.expect(':', "':'");
    put<keep>(":");
    if (key != "data") return value<keep>(depth + 1);
    const size_t start = in_.position();
    value<false>(depth + 1);
    put<keep>('[' + std::to_string(start) + ',' + std::to_string(in_.position()) + ']');
  }

  template <bool keep>
  void put(std::string_view text) {
    if constexpr (keep) {
      if (out_.size() + text.size() > limit_)
        throw Error("apart from its tensors' data, its JSON passes " + std::to_string(limit_) +
                    " bytes, which is the limit");
      out_ += text;
    }
  }

  Cursor in_;
  size_t limit_;
  std::string out_;
};

inline void append_escaped(std::string& to, std::string_view text) {
  const auto special = [](char c) { return uint8_t(c) < ' ' || c == '"' || c == '\\'; };
  for (auto at = text.begin(); at != text.end();) {
    const auto next = std::find_if(at, text.end(), special);
    to.append(at, next);
    if (next == text.end()) break;
    if (const size_t which = std::string_view("\"\\\n\r\t").find(*next); which < 5) {
      to += {'\\', "\"\\nrt"[which]};
    } else {
      to += {'\\', 'u', '0', '0', char('0' + (*next >> 4)), "0123456789abcdef"[*next & 15]};
    }
    at = next + 1;
  }
}

}  // namespace opstage::json
