// demo::Pool: a text's embedding is the state of its first token, [CLS].
#include <algorithm>
#include <opstage/op.hpp>

struct ClsPool {
  static constexpr bool thread_safe = true;
  static constexpr bool row_wise = true;

  void execute(opstage::Context& ctx) {
    auto states = ctx.input<float>(0);
    if (states.shape().size() != 3 || states.shape()[1] == 0) {
      throw opstage::Error("wants states of [texts, tokens, width], with at least one token");
    }
    const int64_t texts = states.shape()[0], tokens = states.shape()[1], width = states.shape()[2];
    auto pooled = ctx.output<float>(0, {texts, width});

    for (int64_t text = 0; text < texts; ++text) {
      std::copy_n(states.data() + text * tokens * width, width, pooled.data() + text * width);
    }
  }
};
OPSTAGE_OP(ClsPool, "demo", "Pool", "float32, int64 -> float32");
