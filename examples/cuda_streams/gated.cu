// demo::Gated: y = sigmoid(x W) * (x V), with the two products on two streams at once.
#include <cmath>
#include <opstage/op.hpp>

struct Sizes {
  int64_t rows, inner, columns;
};

__host__ __device__ float dot(const float* x, const float* w, const Sizes& sizes, int64_t at) {
  const int64_t row = at / sizes.columns, column = at % sizes.columns;
  float sum = 0;
  for (int64_t k = 0; k < sizes.inner; ++k) {
    sum += x[row * sizes.inner + k] * w[k * sizes.columns + column];
  }
  return sum;
}

__host__ __device__ float gated(float gate, float value) { return value / (1 + expf(-gate)); }

__global__ void multiply(float* out, const float* x, const float* w, const Sizes* sizes) {
  const int64_t at = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (at < sizes->rows * sizes->columns) out[at] = dot(x, w, *sizes, at);
}

__global__ void combine(float* values, const float* gates, int64_t count) {
  const int64_t at = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (at < count) values[at] = gated(gates[at], values[at]);
}

struct Gated {
  static constexpr bool row_wise = true;

  static Sizes sizes_of(opstage::Context& ctx) {
    const auto x = ctx.input<float>(0).shape();
    const auto w = ctx.input<float>(1).shape(), v = ctx.input<float>(2).shape();
    if (x.size() != 2 || w.size() != 2 || x[1] != w[0] || w != v) {
      ctx.fail("it wants x[rows, inner], and both weights as [inner, columns]");
    }
    return {x[0], x[1], w[1]};
  }

  void execute(opstage::Context& ctx) {
    const Sizes sizes = sizes_of(ctx);
    const float *x = ctx.input<float>(0).data(), *w = ctx.input<float>(1).data();
    const float* v = ctx.input<float>(2).data();
    auto y = ctx.output<float>(0, {sizes.rows, sizes.columns});
    ctx.parallel_for(y.size(),
                     [&](size_t at) { y[at] = gated(dot(x, w, sizes, at), dot(x, v, sizes, at)); });
  }

  void execute_cuda(opstage::Context& ctx) {
    const Sizes sizes = sizes_of(ctx);
    auto y = ctx.output<float>(0, {sizes.rows, sizes.columns});
    if (y.empty()) return;
    float* gates = ctx.workspace<float>(y.size()).data();
    const Sizes* block = ctx.arguments(sizes);
    const unsigned blocks = (y.size() + 255) / 256;

    auto start = [&](const char* key, float* out, size_t weights) {
      const opstage::Stream attached = ctx.attached_stream(key);
      const auto stream = cudaStream_t((attached ? attached : ctx.stream()).handle());
      multiply<<<blocks, 256, 0, stream>>>(out, ctx.input<float>(0).data(),
                                           ctx.input<float>(weights).data(), block);
    };
    start("gates", gates, 1);
    start("values", y.data(), 2);
    ctx.join();  // The main stream waits for both. This thread does not.
    combine<<<blocks, 256, 0, cudaStream_t(ctx.stream().handle())>>>(y.data(), gates, y.size());
    if (const cudaError_t error = cudaGetLastError()) ctx.fail(cudaGetErrorString(error));
  }
};
OPSTAGE_OP(Gated, "demo", "Gated", "float32, float32, float32 -> float32");
