// Whole ops: how each is cut into tasks for the kernels, and shared among threads.
#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "tuned/kernels.hpp"

namespace opstage::tuned {

// What the engine lends to one call of an op.
class Host {
 public:
  // Aligned to 64 bytes, and kept until the call ends. It is asked for once at most.
  virtual char* scratch(size_t size) = 0;
  // Calls `work` with each number below `count`, side by side if threads are free.
  virtual void spread(size_t count, const std::function<void(size_t)>& work) = 0;

  size_t threads = 1;
  // Or null. Once it is true, the op ends early and leaves its results unfinished.
  const std::atomic<bool>* stop = nullptr;

 protected:
  ~Host() = default;
};

struct Attention {
  const Kernels* kernels;
  size_t sequences, heads, query_count;
  size_t mask_sequence_stride, mask_head_stride;
  Head first;  // The first head of the first sequence.
};

struct Linear {
  const float* in;
  float* out;
  size_t rows;
  Norm before;
  Weight weight;
  Activation activation;
  float alpha;
  // Over the three thirds of the first product. Its inputs, result and strides are filled in here.
  std::optional<Attention> attention;
  std::optional<Weight> second;
  const float* residual;  // Or null. Its rows repeat.
  size_t residual_rows;
  Norm after;
};

// No size may be zero.
void run(const Attention& attention, Host& host);
void run(const Linear& linear, Host& host);

// Multiply-adds in a CPU second of this thread, with nothing before or after the sums.
double product_rate(const Weight& weight, size_t rows, double seconds);

}  // namespace opstage::tuned
