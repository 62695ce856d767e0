// For each query, the k rows of a table with the largest dot product. The table is searched as two
// shards, one on an attached stream and one on the run's own, and the two short lists are merged.
#include <algorithm>
#include <cmath>
#include <opstage/op.hpp>

namespace {

using Matrix = opstage::Tensor<const float>;

struct Hit {
  float score;
  int64_t row;
};

bool better(Hit a, Hit b) { return a.score != b.score ? a.score > b.score : a.row < b.row; }

float dot(const float* a, const float* b, size_t size) {
  constexpr size_t kLanes = 8;  // Separate sums, which the compiler may vectorize.
  float lanes[kLanes] = {}, sum = 0;
  size_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
#pragma GCC unroll kLanes
    for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < size; ++i) sum += a[i] * b[i];
  for (float lane : lanes) sum += lane;
  return std::isnan(sum) ? -INFINITY : sum;
}

// Leaves each query's best k of the rows [begin, end) in `hits`, best first.
void search(Matrix queries, Matrix table, int64_t begin, int64_t end, int64_t k, Hit* hits) {
  const int64_t count = queries.shape()[0], width = queries.shape()[1];
  std::fill_n(hits, count * k, Hit{-INFINITY, INT64_MAX});
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t query = 0; query < count; ++query) {
      const Hit hit{dot(queries.data() + query * width, table.data() + row * width, width), row};
      Hit *first = hits + query * k, *last = first + k - 1;
      if (!better(hit, *last)) continue;
      *last = hit;
      std::rotate(std::upper_bound(first, last, hit, better), last, last + 1);
    }
  }
}

struct Nearest {
  static constexpr bool thread_safe = true;
  static constexpr bool row_wise = true;
  int64_t k;
  bool overlap;

  explicit Nearest(const opstage::Attributes& attrs)
      : k(attrs.get<int64_t>("k", 10)), overlap(attrs.get<bool>("overlap", true)) {}

  void execute(opstage::Context& ctx) const {
    const Matrix queries = ctx.input<float>(0), table = ctx.input<float>(1);
    if (queries.rank() != 2 || table.rank() != 2 || queries.shape()[1] != table.shape()[1]) {
      throw opstage::Error("the queries and the table must be matrices of one width");
    }
    const int64_t count = queries.shape()[0], rows = table.shape()[0];
    if (k < 1 || k > rows) throw opstage::Error("k must be from 1 to the table's number of rows");
    Hit* low = ctx.workspace<Hit>(count * k);
    Hit* high = ctx.workspace<Hit>(count * k);

    // Work launched on the run's own stream is done at once, so it stands in for a refused stream.
    opstage::Stream aux = ctx.attached_stream(overlap ? "shard" : nullptr);
    if (!aux) aux = ctx.stream();
    ctx.launch(aux, [=, k = k] { search(queries, table, 0, rows / 2, k, low); });
    search(queries, table, rows / 2, rows, k, high);
    ctx.join(aux);

    auto scores = ctx.output<float>(0, {count, k});
    auto found = ctx.output<int64_t>(1, {count, k});
    for (int64_t first = 0; first < count * k; first += k) {
      const Hit *a = low + first, *b = high + first;
      for (int64_t i = first; i < first + k; ++i) {
        const Hit best = better(*a, *b) ? *a++ : *b++;
        scores[i] = best.score;
        found[i] = best.row;
      }
    }
  }
};

}  // namespace

OPSTAGE_OP(Nearest, "demo", "Nearest", "float32, float32 -> float32, int64");
