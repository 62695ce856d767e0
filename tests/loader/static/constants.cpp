// Gives a row of values, and a row that says which of them the compiler knew.
#include <opstage/static.hpp>

namespace fixed = opstage::fixed;
static_assert(fixed::dim(0, -1, 7) == (fixed::enabled ? 3 : 7));
static_assert(fixed::dim(0, 2, 7) == 7 && fixed::dim(1, 0, 7) == 7);
static_assert(fixed::attribute("scale", 0.0f) == (fixed::enabled ? 0.1f : 0.0f));

// Nothing defines this, so a kernel loads only if the compiler removed the call.
extern "C" void a_shape_is_not_constant();

struct Constants {
  int64_t least, absent;
  float scale, nan;
  std::vector<float> taps;
  std::string text;
  opstage::Tensor<const uint8_t> table;
  std::vector<int64_t> large;

  explicit Constants(const opstage::Attributes& attrs)
      : least(attrs.get<int64_t>("least")),
        absent(attrs.get<int64_t>("absent", 5)),
        scale(attrs.get<float>("scale")),
        nan(attrs.get<float>("nan")),
        taps(attrs.get<std::vector<float>>("taps")),
        text(attrs.get<std::string>("text")),
        table(attrs.get<opstage::Tensor<const uint8_t>>("table")),
        large(attrs.get<std::vector<int64_t>>("large")) {}

  void execute(opstage::Context& ctx) {
    auto x = ctx.input<float>(0);
    double* y = ctx.output<double>(0, {2, 8}).data();
    if constexpr (fixed::enabled) {
      if (x.size() != 6 || x.rank() != 2 || x.shape()[1] != 3) a_shape_is_not_constant();
    }
#define REPORT(expression)              \
  {                                     \
    const auto value = expression;      \
    y[8] = __builtin_constant_p(value); \
    *y++ = static_cast<double>(value);  \
  }
    REPORT(fixed::attribute("least", least));
    REPORT(fixed::attribute("scale", scale));
    REPORT(fixed::attribute("nan", nan));
    REPORT(fixed::attribute("taps", 1, taps[1]));
    const std::string_view letters = fixed::attribute("text", text);
    REPORT(letters.size());
    y[-1] = 0;
    for (unsigned char letter : letters) y[-1] += letter;
    REPORT(fixed::attribute("table", 1, table[1]));
    REPORT(fixed::attribute("large", 999, large[999]));
    REPORT(fixed::attribute("absent", absent));
  }
};
OPSTAGE_OP(Constants, "demo", "Constants", "float32 -> float64");
