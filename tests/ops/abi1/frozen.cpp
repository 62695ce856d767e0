// The source of frozen.bin, which was built with the headers of op ABI 1: never make it again.
//
//   g++ -Os -s -std=c++17 -shared -fPIC -I"$(opstage include-dir)" frozen.cpp -o frozen.bin
#include <opstage/op.hpp>

// Gives x * factor + the number of earlier calls, and greets in a string.
struct Frozen {
  float factor, prepared = 0;
  explicit Frozen(const opstage::Attributes& attrs) : factor(attrs.get<float>("factor")) {}

  static void infer_shapes(const opstage::Attributes&, opstage::Shapes& shapes) {
    shapes.set_output(0, shapes.input(0));
  }
  void prepare() { prepared = factor; }
  std::string serialize() const { return {reinterpret_cast<const char*>(&prepared), 4}; }
  void deserialize(std::string_view state) { std::memcpy(&prepared, state.data(), 4); }

  void execute(opstage::Context& ctx) {
    auto x = ctx.input<float>(0);
    if (x.empty()) ctx.fail("it is empty");
    auto y = ctx.output<float>(0, x.shape());
    auto scaled = ctx.workspace<float>(x.size());
    const float* calls = ctx.arguments(ctx.persistent<float>("calls", 1)[0]++);
    ctx.parallel_for(x.size(), [&](size_t i) { scaled[i] = x[i] * prepared; });
    auto stream = ctx.attached_stream("add");
    ctx.wait(stream, ctx.record(ctx.stream()));
    ctx.launch(stream, [=] {
      for (size_t i = 0; i < x.size(); ++i) y[i] = scaled[i] + *calls;
    });
    ctx.output<std::string>(1, {1})[0] = "hello";
  }
};
OPSTAGE_OP(Frozen, "demo", "Frozen", "float32 -> float32, string");
