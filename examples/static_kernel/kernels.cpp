// Two ops whose inner loops are short, and so gain most from knowing their sizes.
#include <opstage/static.hpp>

// A stack of small matrix products: [batch, n, k] x [batch, k, m]. It is an ordinary op.
struct SmallMatMul {
  static constexpr bool row_wise = true;

  static void multiply(const float* __restrict a, const float* __restrict b, float* __restrict c,
                       int64_t n, int64_t k, int64_t m) {
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t j = 0; j < m; ++j) c[i * m + j] = 0;
      for (int64_t p = 0; p < k; ++p) {
        for (int64_t j = 0; j < m; ++j) c[i * m + j] += a[i * k + p] * b[p * m + j];
      }
    }
  }

  void execute(opstage::Context& ctx) {
    auto a = ctx.input<float>(0), b = ctx.input<float>(1);
    if (a.rank() != 3 || b.rank() != 3 || a.shape()[0] != b.shape()[0] ||
        a.shape()[2] != b.shape()[1]) {
      ctx.fail("the inputs must be [batch, n, k] and [batch, k, m]");
    }
    const int64_t batch = a.shape()[0], n = a.shape()[1], k = a.shape()[2], m = b.shape()[2];
    auto c = ctx.output<float>(0, {batch, n, m});
    for (int64_t i = 0; i < batch; ++i) {
      multiply(a.data() + i * n * k, b.data() + i * k * m, c.data() + i * n * m, n, k, m);
    }
  }
};
OPSTAGE_OP(SmallMatMul, "demo", "SmallMatMul", "float32, float32 -> float32");

// The mean of the last `window` steps of each channel of [steps, channels], with zeros before the
// first. One line makes its attribute a constant too.
struct MovingAverage {
  int64_t window_;
  explicit MovingAverage(const opstage::Attributes& attrs)
      : window_(attrs.get<int64_t>("window", 4)) {
    if (window_ < 1) throw opstage::Error("window must be at least 1");
  }

  static void average(const float* __restrict x, float* __restrict y, int64_t rows,
                      int64_t channels, float weight) {
    for (int64_t c = 0; c < channels; ++c) y[c] = 0;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t c = 0; c < channels; ++c) y[c] += weight * x[row * channels + c];
    }
  }

  void execute(opstage::Context& ctx) {
    const int64_t window = opstage::fixed::attribute("window", window_);
    auto x = ctx.input<float>(0);
    if (x.rank() != 2) ctx.fail("the input must be [steps, channels]");
    const int64_t steps = x.shape()[0], channels = x.shape()[1];
    auto y = ctx.output<float>(0, x.shape());
    const float weight = 1.0f / static_cast<float>(window);
    int64_t t = 0;
    for (; t < steps && t + 1 < window; ++t) {
      average(x.data(), y.data() + t * channels, t + 1, channels, weight);
    }
    for (; t < steps; ++t) {
      const float* first = x.data() + (t + 1 - window) * channels;
      average(first, y.data() + t * channels, window, channels, weight);
    }
  }
};
OPSTAGE_OP(MovingAverage, "demo", "MovingAverage", "float32 -> float32");
