#include "schedule/grouping.hpp"

#include <cmath>
#include <span>
#include <tuple>

namespace opstage {
namespace {

// Padded tokens that a batch may always have. By then a CPU has gained what it can.
constexpr double kTokenBudget = 384;
// A batch may have more, if the model gets through that many in this time.
constexpr double kBudgetNs = 10e6;
// The padding that is worth saving one run, as a share of the budget.
constexpr double kRunCost = 1.0 / 24;
// Work is spread over idle slots, but not in batches smaller than either of these.
constexpr double kSpreadNs = 1e6, kSpreadTokens = 32;
// A step is light if it adds less than this to a batch. Then the least that such batches are cut
// to.
constexpr double kLightStepNs = 200e3, kStepBatchNs = 750e3, kStepBatchRows = 8;
// These bound the search, which holds the scheduler's lock: the requests looked at in each queue
// beyond one batch's worth, and the distinct lengths on each side of the first request's.
constexpr int64_t kLookAhead = 128;
constexpr size_t kNeighbours = 12;

struct Length {
  int64_t length, rows;
};

bool may_pad(int64_t length, int64_t to) { return to <= most_padded(length); }

void find_mates(Ticket& first, const Room& room, std::vector<Ticket*>& mates) {
  const Tenant& tenant = *first.tenant;
  const bool padded = tenant.joining == Tenant::Joining::padded;
  for (const TicketList& queue : tenant.flows[first.priority].queues) {
    int64_t left = kLookAhead + std::min<int64_t>(tenant.most_rows, INT32_MAX);
    for (Ticket* other = queue.first(); other && left--; other = other->next) {
      const auto [shorter, longer] = std::minmax(first.length, other->length);
      if (other == &first || other->key != first.key || is_split(*other)) continue;
      if (other->most_in_run != first.most_in_run || other->deadline <= room.now) continue;
      if (padded ? may_pad(shorter, longer) : shorter == longer) mates.push_back(other);
    }
  }
}

// The shortest and longest lengths that should run with `own`: its part of the cheapest way to cut
// the sorted lengths into runs and padding.
std::pair<int64_t, int64_t> band(std::span<const Length> all, int64_t own, double run_cost,
                                 double budget, int64_t most_rows) {
  const size_t at = std::ranges::lower_bound(all, own, {}, &Length::length) - all.begin();
  const size_t from = at - std::min(at, kNeighbours);
  const auto near = all.subspan(from, std::min(all.size(), at + kNeighbours + 1) - from);
  // Of the best cut of each prefix, and where its last part starts.
  std::array<double, 2 * kNeighbours + 2> costs{};
  std::array<size_t, 2 * kNeighbours + 1> starts{};
  for (size_t end = 0; end < near.size(); ++end) {
    const int64_t longest = near[end].length;
    const double per_run = std::clamp<double>(std::floor(budget / longest), 1, most_rows);
    double rows = 0, padding = 0;
    costs[end + 1] = INFINITY;
    for (size_t start = end + 1; start--;) {
      const double added = double(longest - near[start].length) * near[start].rows;
      if (added > run_cost || !may_pad(near[start].length, longest)) break;
      rows += near[start].rows, padding += added;
      const double cost = costs[start] + padding + run_cost * std::ceil(rows / per_run);
      if (cost < costs[end + 1]) costs[end + 1] = cost, starts[end] = start;
    }
  }
  size_t end = near.size() - 1;
  while (near[starts[end]].length > own) end = starts[end] - 1;
  return {near[starts[end]].length, near[end].length};
}

// Keeps those in the band: of the first request's length, then shorter, then longer; nearest first.
void choose_lengths(const Ticket& first, double most, double budget, std::vector<Ticket*>& mates) {
  thread_local std::vector<Length> lengths;
  lengths.assign(1, {first.length, first.rows});
  for (const Ticket* mate : mates) {
    auto at = std::ranges::lower_bound(lengths, mate->length, {}, &Length::length);
    if (at == lengths.end() || at->length != mate->length) at = lengths.insert(at, {mate->length});
    at->rows += mate->rows;
  }
  if (lengths.size() == 1) return;
  const auto range = band(lengths, first.length, most * kRunCost, budget, first.tenant->most_rows);
  std::erase_if(mates,
                [&](Ticket* t) { return t->length < range.first || t->length > range.second; });
  std::ranges::sort(mates, {}, [&](Ticket* t) {
    return std::tuple(t->length > first.length, std::abs(t->length - first.length), t->due);
  });
}

void add_mates(Ticket& first, const Room& room, double per_token, Plan& plan) {
  const Tenant& tenant = *first.tenant;
  thread_local std::vector<Ticket*> mates;
  mates.clear();
  find_mates(first, room, mates);
  if (mates.empty()) return;
  const double speed = tenant.costs.best_rate() / per_token;
  const double most = tenant.counts_tokens ? std::max(kTokenBudget, speed * kBudgetNs) : INFINITY;
  double budget = most;
  if (room.idle_slots > 1 && speed && (room.requests == SIZE_MAX || !tenant.gathering)) {
    double tokens = double(first.rows) * first.length;
    for (const Ticket* mate : mates) tokens += double(mate->rows) * mate->length;
    const double least = std::max(speed * kSpreadNs, tenant.counts_tokens ? kSpreadTokens : 1);
    budget = std::min(most, std::max(least, std::ceil(tokens / room.idle_slots)));
  }
  choose_lengths(first, most, budget, mates);
  int64_t deadline = first.deadline;
  const size_t requests = std::min(first.most_in_run, room.requests);
  for (Ticket* mate : mates) {
    if (plan.rows == tenant.most_rows || plan.tickets.size() == requests) break;
    const int64_t rows = plan.rows + mate->rows, length = std::max(plan.length, mate->length);
    const int64_t cost = tenant.costs.estimate(int64_t(per_token * rows * length));
    const int64_t soonest = std::min(deadline, mate->deadline);
    if (rows > tenant.most_rows || double(rows) * length > budget) continue;
    if (cost > room.nanoseconds || room.now + time_needed(cost) > soonest) continue;
    plan.tickets.push_back(mate);
    plan.rows = rows, plan.length = length, deadline = soonest;
    plan.largest = std::max(plan.largest, mate->size);
  }
}

}  // namespace

// The event loop's part in a light step is a fair share of its cost. With two batches for each
// thread, one is ready to run while the loop hands out the answers of the other.
size_t most_in_batch(const Ticket& ticket, size_t threads) {
  if (!ticket.peers) return SIZE_MAX;
  const Tenant& tenant = *ticket.tenant;
  const double steps_a_ns = tenant.costs.best_rate() / ticket.size;
  if (steps_a_ns * kLightStepNs < 1) return SIZE_MAX;
  const size_t batches = 2 * std::min(threads, tenant.most_runs);
  const size_t least = std::max(kStepBatchRows, steps_a_ns * kStepBatchNs);
  return std::min<size_t>(tenant.most_rows,
                          std::max(least, (ticket.peers + batches - 1) / batches));
}

void group(Ticket& first, const Room& room, Plan& plan) {
  const Tenant& tenant = *first.tenant;
  plan.tickets.assign(1, &first);
  plan.first_row = first.taken, plan.rows = first.rows, plan.length = first.length;
  plan.largest = plan.size = first.size;
  const bool split = is_split(first);
  if (!split && (!first.key || tenant.joining == Tenant::Joining::none)) return;
  const double per_token = double(first.size) / first.rows / first.length;
  if (split) {
    plan.rows = std::min(first.rows - first.taken, tenant.most_rows);
  } else {
    add_mates(first, room, per_token, plan);
  }
  plan.size = std::max<int64_t>(1, per_token * plan.rows * plan.length);
}

}  // namespace opstage
