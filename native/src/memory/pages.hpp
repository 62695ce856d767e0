// Host memory straight from the system, for state that several sequences must show to a run as one
// tensor. A page takes memory only once it is written, and can change its address without a copy.
#pragma once

#include "memory/value.hpp"

namespace opstage {

// It starts as zeros. Whoever uses it charges an account for the part that is written.
class Pages {
 public:
  static size_t page_size();
  // Gives them addresses that follow one another, in this order. They are of one size, which is a
  // whole number of pages, and nobody else may be using them.
  static void line_up(std::span<Pages* const> all);

  explicit Pages(size_t size);
  ~Pages();
  Pages(const Pages&) = delete;

  char* data() const { return data_; }

 private:
  char* data_;
  const size_t size_;
};

// Moves tensors of one size so that each follows the last, unless they do already. Each still gives
// its own memory back when it goes.
void pack(std::span<Value* const> tensors, Account& account);

}  // namespace opstage
