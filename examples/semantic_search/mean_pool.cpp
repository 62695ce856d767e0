// demo::Pool: a text's embedding is the mean of its tokens' states, leaving out the padding.
#include <algorithm>
#include <opstage/op.hpp>

struct MeanPool {
  static constexpr bool thread_safe = true;
  static constexpr bool row_wise = true;

  void execute(opstage::Context& ctx) {
    auto states = ctx.input<float>(0);
    auto mask = ctx.input<int64_t>(1);
    if (states.shape().size() != 3 || mask.shape() != opstage::Shape(states.shape().data(), 2)) {
      throw opstage::Error("wants states of [texts, tokens, width] and a mask of [texts, tokens]");
    }
    const int64_t texts = states.shape()[0], tokens = states.shape()[1], width = states.shape()[2];
    auto pooled = ctx.output<float>(0, {texts, width});

    for (int64_t text = 0; text < texts; ++text) {
      float* mean = pooled.data() + text * width;
      std::fill_n(mean, width, 0.0f);
      int64_t count = 0;
      for (int64_t token = text * tokens; token < (text + 1) * tokens; ++token) {
        if (!mask[token]) continue;
        ++count;
        for (int64_t i = 0; i < width; ++i) mean[i] += states[token * width + i];
      }
      for (int64_t i = 0; i < width; ++i) mean[i] /= std::max<int64_t>(count, 1);
    }
  }
};
OPSTAGE_OP(MeanPool, "demo", "Pool", "float32, int64 -> float32");
