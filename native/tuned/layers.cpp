#include "tuned/layers.hpp"

#include <time.h>

#include <algorithm>
#include <vector>

#include "tuned/packing.hpp"
#include "tuned/team.hpp"

namespace opstage::tuned {
namespace {

// With fewer blocks than this for each thread, the threads share each step instead.
constexpr size_t kBlocksAThread = 4;
// The work that is worth waking a thread for, and that is worth claiming, in multiply-adds.
constexpr size_t kWorkAThread = 1 << 20, kWorkATask = 1 << 18;
// Fetching a weight from memory takes as long as using it for this many rows.
constexpr size_t kRowsAFetch = 6;
constexpr size_t kWorkAStream = kRowsAFetch << 20;
constexpr size_t kRowsATask = 4;

size_t pieces(size_t size, size_t piece) { return (size + piece - 1) / piece; }
size_t work_of(const Weight& weight, size_t rows) {
  return weight.depth * weight.panels * weight.kernels->panel * std::max(rows, kRowsAFetch);
}
size_t work_of(const Attention& attention) {
  const Head& head = attention.first;
  return 4 * attention.sequences * attention.heads * attention.query_count * head.key_count *
         head.size;
}
size_t threads_for(size_t work, const Host& host) {
  return std::clamp<size_t>(work / kWorkAThread, 1, host.threads);
}

// Hands out places in a scratch area that is yet to be allocated.
struct Places {
  size_t take(size_t bytes) { return std::exchange(size, size + padded(bytes, 64)); }
  size_t size = 0;
};

template <class Work>
void gather(Host& host, size_t threads, Work work) {
  Team team{threads};
  auto join = [&](size_t thread) {
    Member member(host.stop, threads > 1 ? &team : nullptr);
    work(member, thread);
  };
  threads > 1 ? host.spread(threads, std::ref(join)) : join(0);
}

// Attention

bool is_long(const Attention& attention) { return attention.query_count > 4 * kQueryBlock; }
size_t head_bytes(const Attention& attention) {
  return padded(attention.kernels->head_bytes(attention.first.key_count, attention.first.size), 64);
}
// What a team shares: the packed heads of one long sequence.
size_t shared_bytes(const Attention& attention) {
  return is_long(attention) ? attention.heads * head_bytes(attention) : 0;
}
size_t own_bytes(const Attention& attention) {
  return head_bytes(attention) +
         attention.kernels->attend_bytes(attention.first.key_count, attention.first.size);
}

Head head_at(const Attention& attention, size_t sequence, size_t index, char* packed) {
  Head head = attention.first;
  const size_t column = index * head.size, queries = attention.query_count;
  head.queries += sequence * queries * head.stride + column;
  head.keys += sequence * head.key_count * head.stride + column;
  head.values += sequence * head.key_count * head.stride + column;
  head.out += sequence * queries * head.out_stride + column;
  if (head.mask) {
    head.mask += sequence * attention.mask_sequence_stride + index * attention.mask_head_stride;
  }
  if (head.probabilities) {
    head.probabilities += (sequence * attention.heads + index) * queries * head.key_count;
  }
  head.packed = packed;
  return head;
}

void attend(const Attention& attention, Member& member, char* shared, char* own) {
  const Kernels& kernels = *attention.kernels;
  const size_t heads = attention.heads, bytes = head_bytes(attention);
  const size_t queries = attention.query_count, blocks = pieces(queries, kQueryBlock);
  char* const spare = own + bytes;
  auto attend_block = [&](const Head& head, size_t block) {
    const size_t first = block * kQueryBlock;
    kernels.attend(head, first, std::min(kQueryBlock, queries - first), spare);
  };
  if (member.team_size() == 1 || !is_long(attention)) {
    return member.share(attention.sequences * heads, [&](size_t task) {
      const Head head = head_at(attention, task / heads, task % heads, own);
      kernels.pack_head(head, spare);
      for (size_t block = 0; block < blocks && !member.stopped(); ++block)
        attend_block(head, block);
    });
  }
  for (size_t sequence = 0; sequence < attention.sequences; ++sequence) {
    auto head = [&](size_t i) { return head_at(attention, sequence, i, shared + i * bytes); };
    member.share(heads, [&](size_t i) { kernels.pack_head(head(i), spare); });
    member.share(heads * blocks, [&](size_t i) { attend_block(head(i / blocks), i % blocks); });
  }
}

// Linear

template <class Task>
void share_rows(Member& member, size_t rows, Task task) {
  member.share(pieces(rows, kRowsATask), [&](size_t piece) {
    for (size_t row = piece * kRowsATask; row < std::min(rows, (piece + 1) * kRowsATask); ++row) {
      task(row);
    }
  });
}

// Prepares the rows of `in`, and multiplies them as `product` says.
void multiply(Member& member, const float* in, size_t in_stride, const Norm& norm, Product product,
              char* prepared, float* spare) {
  const Weight& weight = *product.weight;
  const size_t rows = product.row_count, bytes = row_bytes(weight);
  share_rows(member, rows, [&](size_t row) {
    weight.kernels->prepare(weight, norm, in + row * in_stride, prepared + row * bytes, spare);
  });
  const size_t blocks = pieces(rows, kMostRows), block = pieces(rows, blocks);
  // One row reads memory fastest in long streams, so it gets the fewest tasks that are fair.
  const size_t work = work_of(weight, block), threads = member.team_size();
  const size_t most = rows == 1 ? threads * pieces(work, threads * kWorkAStream) : 64;
  const size_t wanted = threads == 1 ? 1 : std::clamp<size_t>(work / kWorkATask, 1, most);
  const size_t panels = pieces(weight.panels, wanted), across = pieces(weight.panels, panels);
  member.share(pieces(rows, block) * across, [&](size_t task) {
    const size_t first = task / across * block;
    Product part = product;
    part.rows = prepared + first * bytes, part.row_bytes = bytes;
    part.row_count = std::min(block, rows - first);
    part.first_panel = task % across * panels;
    part.end_panel = std::min(weight.panels, part.first_panel + panels);
    part.out += first * part.out_stride;
    weight.kernels->multiply(part);
  });
}

// A Linear op on at most `rows` rows at a time, and the scratch that this takes.
class Block {
 public:
  Block(const Linear& linear, size_t rows) : linear_(linear) {
    const Weight& weight = linear.weight;
    const auto& attention = linear.attention;
    const auto& second = linear.second;
    // An odd number of cache lines, so that a column's rows do not all fall in one set of the
    // cache.
    hidden_stride_ = padded(weight.outputs, 32) + 16;
    prepared_ = shared.take(rows * std::max(row_bytes(weight), second ? row_bytes(*second) : 0));
    hidden_ = shared.take(second || attention ? 4 * rows * hidden_stride_ : 0);
    context_ = shared.take(second && attention ? 4 * rows * second->inputs : 0);
    heads_ = shared.take(attention ? shared_bytes(*attention) : 0);
    own.take(std::max(4 * padded(std::max(weight.inputs, weight.outputs)),
                      attention ? own_bytes(*attention) : 0));
  }

  void run(Member& member, size_t first, size_t rows, char* scratch, char* spare) const {
    const Linear& op = linear_;
    const size_t outputs =
        op.second ? op.second->outputs : op.weight.outputs / (op.attention ? 3 : 1);
    float *const out = op.out + first * outputs, *const row = reinterpret_cast<float*>(spare);
    const bool has_more = op.second || op.attention;
    float* hidden = has_more ? reinterpret_cast<float*>(scratch + hidden_) : out;
    size_t stride = has_more ? hidden_stride_ : outputs;
    multiply(member, op.in + first * op.weight.inputs, op.weight.inputs, op.before,
             {.weight = &op.weight,
              .row_count = rows,
              .out = hidden,
              .out_stride = stride,
              .activation = op.activation,
              .alpha = op.alpha},
             scratch + prepared_, row);
    if (op.attention) {
      Attention part = *op.attention;
      Head& head = part.first;
      const size_t width = op.weight.outputs / 3, sequence = first / part.query_count;
      part.sequences = rows / part.query_count;
      head.queries = hidden, head.keys = hidden + width, head.values = hidden + 2 * width;
      head.stride = std::exchange(stride, width);
      head.out = hidden = op.second ? reinterpret_cast<float*>(scratch + context_) : out;
      head.out_stride = width;
      if (head.mask) head.mask += sequence * part.mask_sequence_stride;
      if (head.probabilities) head.probabilities += first * part.heads * head.key_count;
      attend(part, member, scratch + heads_, spare);
    }
    if (op.second) {
      multiply(member, hidden, stride, {},
               {.weight = &*op.second, .row_count = rows, .out = out, .out_stride = outputs},
               scratch + prepared_, row);
    }
    if (!op.residual && !op.after.scale) return;
    share_rows(member, rows, [&](size_t i) {
      const float* residual = op.residual;
      if (residual) residual += (first + i) % op.residual_rows * outputs;
      op.weight.kernels->finish(out + i * outputs, outputs, residual, op.after);
    });
  }

  Places shared, own;  // For those who run it together, and for each of them.

 private:
  const Linear& linear_;
  size_t hidden_stride_, prepared_, hidden_, context_, heads_;
};

double cpu_seconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

}  // namespace

void run(const Attention& attention, Host& host) {
  const size_t threads = threads_for(work_of(attention), host);
  const size_t shared = threads > 1 ? shared_bytes(attention) : 0;
  const size_t own = padded(own_bytes(attention), 64);
  char* scratch = host.scratch(shared + threads * own);
  gather(host, threads, [&](Member& member, size_t thread) {
    attend(attention, member, scratch, scratch + shared + thread * own);
  });
}

void run(const Linear& linear, Host& host) {
  const size_t threads =
      threads_for(work_of(linear.weight, linear.rows) +
                      (linear.second ? work_of(*linear.second, linear.rows) : 0) +
                      (linear.attention ? work_of(*linear.attention) : 0),
                  host);
  // Attention needs whole sequences.
  const size_t unit = linear.attention ? linear.attention->query_count : 1;
  const size_t units = linear.rows / unit;
  const size_t wanted = std::min(units, pieces(linear.rows, kMostRows));
  const bool together = threads > 1 && wanted < kBlocksAThread * threads;
  const size_t rows = together ? linear.rows : pieces(units, wanted) * unit;
  const Block block(linear, rows);
  const size_t shared = together ? block.shared.size : 0;
  const size_t own = block.own.size + block.shared.size - shared;
  char* scratch = host.scratch(shared + threads * own);
  gather(host, threads, [&](Member& member, size_t thread) {
    char* mine = scratch + shared + thread * own;
    if (together) return block.run(member, 0, rows, scratch, mine);
    member.share(pieces(linear.rows, rows), [&](size_t i) {
      Member alone(host.stop);
      block.run(alone, i * rows, std::min(rows, linear.rows - i * rows), mine + block.own.size,
                mine);
    });
  });
}

double product_rate(const Weight& weight, size_t rows, double seconds) {
  const size_t bytes = row_bytes(weight);
  std::vector<RowHeader> storage(rows * bytes / sizeof(RowHeader));
  char* prepared = reinterpret_cast<char*>(storage.data());
  std::vector<float> row(weight.inputs), spare(padded(weight.inputs));
  for (size_t i = 0; i < row.size(); ++i) row[i] = float(i % 37) / 7 - 2;
  for (size_t i = 0; i < rows; ++i) {
    weight.kernels->prepare(weight, {}, row.data(), prepared + i * bytes, spare.data());
  }
  // The clock is slow to read, so it is read about a hundred times.
  const size_t turn = 1 + size_t(seconds * 1e9 / work_of(weight, rows));
  const size_t block = pieces(rows, pieces(rows, kMostRows));
  const double start = cpu_seconds();
  double products = 0, took = 0;
  do {
    for (size_t i = 0; i < turn; ++i) {
      for (size_t first = 0; first < rows; first += block) {
        weight.kernels->multiply({&weight, prepared + first * bytes, std::min(block, rows - first),
                                  bytes, 0, weight.panels});
      }
    }
    products += turn, took = cpu_seconds() - start;
  } while (took < seconds);
  return products * rows * weight.inputs * weight.outputs / took;
}

}  // namespace opstage::tuned
