#include "ops/node.hpp"

#include <algorithm>

#include "schedule/executor.hpp"

namespace opstage {
namespace {
constexpr size_t kProfileEntries = 64;
// A run that waits longer than the first gives its slot to other models.
constexpr std::chrono::milliseconds kBriefWait{1}, kCancellationPoll{10};
}  // namespace

void Node::destroy() {
  set_kernels({});
  replaced_.clear();
  persistent.clear();
}

void Node::enter(Job& job) {
  if (thread_safe_) return;
  std::unique_lock lock(gate_);
  auto may_go_on = [&] { return !entered_ || job.cancelled; };
  if (!may_go_on() && !left_.wait_for(lock, kBriefWait, may_go_on)) {
    job.executor->scheduler->set_aside(job, true);
    while (!left_.wait_for(lock, kCancellationPoll, may_go_on)) continue;
    job.executor->scheduler->set_aside(job, false);
  }
  if (job.cancelled) {
    left_.notify_one();  // The wake-up may have been meant for whoever enters next.
    throw cancellation();
  }
  entered_ = true;
}

void Node::leave() {
  if (thread_safe_) return;
  std::lock_guard lock(gate_);
  entered_ = false;
  left_.notify_one();
}

// When the table is full, a newcomer takes the place and the count of the rarest entry. That keeps
// whatever makes up more than one in `kProfileEntries` of the calls, however late it comes.
std::shared_ptr<const Kernel> Node::observe(std::span<const TensorView> inputs) {
  thread_local InputKey key;
  key.clear();
  for (const TensorView& input : inputs) {
    key.insert(key.end(), {input.type, input.rank});
    key.insert(key.end(), input.shape, input.shape + input.rank);
  }
  std::lock_guard lock(tables_);
  if (auto found = std::ranges::find(seen_, key, &Seen::key); found != seen_.end()) {
    ++found->count;
  } else if (seen_.size() < kProfileEntries) {
    seen_.push_back({key, 1, 0});
  } else {
    Seen& rarest = *std::ranges::min_element(seen_, {}, &Seen::count);
    rarest.key = key;
    rarest.inherited = rarest.count++;
  }
  auto kernel = std::ranges::find(kernels_, key, &Kernel::key);
  return kernel == kernels_.end() ? nullptr : *kernel;
}

std::vector<std::pair<InputKey, uint64_t>> Node::profile() {
  std::vector<std::pair<InputKey, uint64_t>> profile;
  std::lock_guard lock(tables_);
  for (const Seen& seen : seen_) profile.emplace_back(seen.key, seen.count - seen.inherited);
  return profile;
}

void Node::set_kernels(std::vector<std::shared_ptr<const Kernel>> kernels) {
  {
    std::lock_guard lock(tables_);
    kernels_.swap(kernels);
  }
  if (!may_hold_pointers()) return;
  for (auto& old : kernels) replaced_.emplace(old->op.execute, old->library);
}

}  // namespace opstage
