// demo::Twice, which doubles its input on the GPU in the way that its attribute `how` says. nvcc
// compiles it for a real GPU, and a C++ compiler for the simulated one.
#include <unistd.h>

#include <algorithm>
#include <opstage/op.hpp>

#include "calls.hpp"

// to = a + b, after a wait that is long enough for unordered work to overtake it.
#ifdef __CUDACC__
__global__ void add_kernel(float* to, const float* a, const float* b, size_t count, int wait_ms) {
  for (int i = 0; i < wait_ms; ++i) __nanosleep(1000000);
  for (size_t i = 0; i < count; ++i) to[i] = a[i] + b[i];
}
void launch(void* stream, float* to, const float* a, const float* b, size_t count, int wait_ms) {
  add_kernel<<<1, 1, 0, cudaStream_t(stream)>>>(to, a, b, count, wait_ms);
}
#else
void launch(void* stream, float* to, const float* a, const float* b, size_t count, int wait_ms) {
  auto memory =
      reinterpret_cast<float* (*)(const float*, size_t)>(driver_symbol("simulated_memory"));
  on_stream(stream, [=] {
    usleep(wait_ms * 1000);
    float *sum = memory(to, 4 * count), *x = memory(a, 4 * count), *y = memory(b, 4 * count);
    for (size_t i = 0; sum && x && y && i < count; ++i) sum[i] = x[i] + y[i];
  });
}
#endif

void add(opstage::Stream stream, float* to, const float* a, const float* b, size_t count,
         int wait_ms) {
  launch(stream.handle(), to, a, b, count, wait_ms);
}

extern "C" void write_to_null(void* stream) { launch(stream, nullptr, nullptr, nullptr, 1, 0); }

void need_context() {
  void* context = nullptr;
  cu("cuCtxGetCurrent", &context);
  if (!context) throw std::runtime_error("this thread has no context");
}

struct Twice {
  std::string how;
  void* own = nullptr;

  explicit Twice(const opstage::Attributes& attrs) : how(attrs.get<std::string>("how", "main")) {
    if (how == "own") cu("cuMemAlloc_v2", &own, size_t(64));
  }
  ~Twice() {
    if (own) cu("cuMemFree_v2", own);
  }

  void execute(opstage::Context& ctx) {
    auto y = ctx.output<float>(0, ctx.input<float>(0).shape());
    std::fill(y.begin(), y.end(), -1.0f);
  }

  void execute_cuda(opstage::Context& ctx) {
    const auto input = ctx.input<float>(0);
    const size_t n = input.size();
    const float* x = input.data();
    float* y = ctx.output<float>(0, input.shape()).data();
    const auto main = ctx.stream();
    if (n == 0) return;
    if (how == "main" || how == "own") return add(main, y, x, x, n, 5);
    if (how == "crash") return add(main, nullptr, x, x, n, 0);
    if (how == "parallel") {
      ctx.parallel_for(64, [](size_t) { need_context(), usleep(200); });
      return add(main, y, x, x, n, 0);
    }
    const auto a = ctx.attached_stream("a");
    if (how == "raw") return add(a, y, x, x, n, 20);
    if (how == "arguments") {
      std::vector<float> tens(n, 10.0f);
      add(main, y, x, x, n, 20);
      const float* block = ctx.arguments(tens.data(), n).data();
      std::fill(tens.begin(), tens.end(), 0.0f);
      return add(a, y, y, block, n, 0);
    }
    if (how == "sum" || how == "background") {
      float* total = ctx.persistent<float>("total", n).data();
      add(a, total, total, x, n, 0);
      add(a, y, total, total, n, 5);
      if (how == "sum") return;
      return ctx.launch_background(a, [=] { add(a, total, total, total, n, 100); });
    }
    float* scratch = ctx.workspace<float>(n).data();
    if (how == "events") {
      const auto b = ctx.attached_stream("b");
      ctx.launch(a, [=] { add(a, scratch, x, x, n, 20); });
      ctx.wait(b, ctx.record(a));
      ctx.launch(b, [=] { add(b, y, scratch, scratch, n, 0); });
    } else if (how == "round trip") {
      add(main, scratch, x, x, n, 20);
      ctx.launch(a, [=] { add(a, scratch, scratch, scratch, n, 20); });
      ctx.join(a);
      add(main, y, scratch, scratch, n, 0);
    } else if (how == "throws") {
      ctx.launch(a, [=] { add(a, scratch, x, x, n, 50); });
      throw std::runtime_error("with work in flight");
    }
  }
};
OPSTAGE_OP(Twice, "demo", "Twice", "float32 -> float32");
