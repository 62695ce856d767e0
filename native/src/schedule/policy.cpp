#include "schedule/policy.hpp"

#include <optional>
#include <utility>

#include "schedule/grouping.hpp"

namespace opstage {
namespace {

// Shares of run time, when all are wanted: each priority gets a sixteenth of the one above.
constexpr double kWeights[kPriorities] = {256, 16, 1};
// One piece of work is much shorter than another if it takes this part of the time, or less.
constexpr int64_t kRatio = 4;
// Waiting for a run that is shorter than this costs about as much as sharing a CPU with it.
constexpr int64_t kLongNs = 2'000'000;
// What a model is charged for a run until it has finished one.
constexpr int64_t kGuessNs = 1'000'000;
// A request is due this long after it came, unless its deadline is sooner. So near deadlines go
// first, and cannot keep other requests waiting for ever.
constexpr int64_t kPatienceNs = 1'000'000'000;
// By this long after a deadline, a caller that meant it has cancelled.
constexpr int64_t kRecallNs = 100'000'000;
// A cost that is this many run times old is not trusted to refuse work, or nothing would correct
// it.
constexpr int64_t kStaleRuns = 64;
// After runs have overlapped, more are likely within this time, so none takes every thread.
constexpr int64_t kCalmNs = 10'000'000;
// Runs this short overlap by chance.
constexpr int64_t kBriefNs = 30'000;
// How long batches stay short after one has kept a cheaper or more urgent request out; how short.
constexpr int64_t kPressedNs = 1'000'000'000, kShortBatchNs = 10'000'000;
// Runs shorter than this form no convoy, since a wait ends only on a tick of the caller's clock.
constexpr int64_t kConvoyNs = 8'000'000;
// A convoy waits for its callers for this part of its last run's time.
constexpr int64_t kConvoyWait = 8;

bool holds_slot(const Plan& plan) { return !plan.aside && !plan.tenant->quarantined; }

bool has_room(const Tenant& tenant) {
  return tenant.unstarted >= tenant.gathering && !tenant.aside && tenant.running < tenant.most_runs;
}

Flow& flow_of(const Ticket& ticket) { return ticket.tenant->flows[ticket.priority]; }

bool in_convoy(const Ticket& ticket) {
  return ticket.convoy && flow_of(ticket).convoy_ns >= kConvoyNs;
}

// Of its next run, if it had that to itself.
int64_t cost_of(const Ticket& ticket) {
  const Tenant& tenant = *ticket.tenant;
  const bool split = is_split(ticket);
  return tenant.costs.estimate(split ? ticket.size / ticket.rows * tenant.most_rows : ticket.size);
}

// One that could be padded to that size does better to wait for a batch.
bool is_much_smaller(const Ticket& ticket, int64_t size) {
  const bool pads = ticket.key && ticket.tenant->joining == Tenant::Joining::padded;
  if (pads && size <= ticket.size / ticket.length * most_padded(ticket.length)) return false;
  return ticket.size <= size / kRatio;
}

template <class Visit>
void each_head(const Flow& flow, Visit visit) {
  for (unsigned left = flow.occupied; left; left &= left - 1) {
    visit(*flow.queues[std::countr_zero(left)].first());
  }
}

Ticket& oldest(const Flow& flow) {
  Ticket* found = &flow.any();
  each_head(flow, [&](Ticket& ticket) { found = ticket.due < found->due ? &ticket : found; });
  return *found;
}

double share_of(const Ticket& ticket) {
  return (ticket.tenant->costs.known() ? cost_of(ticket) : kGuessNs) / kWeights[ticket.priority];
}

// The clock runs on while a model has no room to start. If its backlog kept that time as credit,
// each later request would wait for all of it to be spent. Its flows keep their distances.
void catch_up(Tenant& tenant, double lag, double virtual_time) {
  for (Flow& flow : tenant.flows) {
    flow.served = std::max(flow.served, std::min(flow.served + lag, virtual_time));
  }
}

bool is_stale(const Tenant& tenant, int64_t cost, int64_t now) {
  return now - tenant.last_start > std::max(kStaleRuns * cost, kPatienceNs);
}

}  // namespace

Policy::Policy(size_t threads) : threads_(threads) { running_.reserve(kSlotsPerThread * threads); }

void Policy::add(Ticket& ticket, int64_t now) {
  Tenant& tenant = *ticket.tenant;
  enqueue(ticket, now);
  ++tenant.unstarted;
  if (ticket.convoy && flow_of(ticket).away) --flow_of(ticket).away;
  if (tenant.running >= tenant.most_runs && equals_running(ticket) < tenant.running) {
    tenant.pressed_until = now + kPressedNs;
  }
}

void Policy::remove(Ticket& ticket) {
  dequeue(ticket);
  --ticket.tenant->unstarted;
}

void Policy::enqueue(Ticket& ticket, int64_t now) {
  Flow& flow = flow_of(ticket);
  if (flow.waiting == 0) {
    flows_.push_back(&flow);
    flow.served = std::max(flow.served, virtual_time_);
    flow.next_cost = 0;
  }
  ticket.due = ticket.urgent ? 0 : std::min(ticket.deadline, now + kPatienceNs);
  ticket.queue = std::min<size_t>(std::bit_width(uint64_t(ticket.size)) / 2, Flow::kQueues - 1);
  TicketList& queue = flow.queues[ticket.queue];
  Ticket* after = queue.last();
  while (after && after->due > ticket.due) after = after->previous;
  queue.insert(ticket, after);
  ticket.place = Ticket::Place::queued;
  flow.occupied |= 1u << ticket.queue;
  ++flow.waiting, ++queued_, convoys_ += ticket.convoy;
}

void Policy::dequeue(Ticket& ticket) {
  ++ticket.tenant->moves;
  if (std::exchange(ticket.place, Ticket::Place::out) == Ticket::Place::shelved) {
    return shelf_.remove(ticket);
  }
  Flow& flow = flow_of(ticket);
  flow.queues[ticket.queue].remove(ticket);
  if (flow.queues[ticket.queue].size() == 0) flow.occupied &= ~(1u << ticket.queue);
  convoys_ -= ticket.convoy;
  if (--queued_, --flow.waiting == 0) std::erase(flows_, &flow);
}

bool Policy::choose(int64_t now, Plan& plan) {
  if (Ticket* ticket = salvageable(now)) dequeue(*ticket), enqueue(*ticket, now);
  for (Limit limit; Ticket* first = best(now, limit);) {
    if (!is_doomed(*first, now)) return start(*first, limit, now, plan), true;
    dequeue(*first);
    first->place = Ticket::Place::shelved;
    shelf_.push(*first);
  }
  return false;
}

Ticket* Policy::best(int64_t now, Limit& found) const {
  if (flows_.empty() || busy_ >= kSlotsPerThread * threads_) return nullptr;
  std::optional<Limit> limits[kPriorities];
  Ticket* chosen = nullptr;
  double soonest = 0;
  for (const Flow* flow : flows_) {
    if (!flow->next_cost && flows_.size() > 1) flow->next_cost = share_of(oldest(*flow));
    const double end = flow->served + flow->next_cost;
    if (chosen && end >= soonest) continue;
    auto& allowed = limits[flow->any().priority];
    if (!allowed) allowed = limit(flow->any().priority, now);
    if (Ticket* ticket = head(*flow, *allowed, now))
      chosen = ticket, soonest = end, found = *allowed;
  }
  return chosen;
}

// The oldest that may start, unless another is much cheaper and small ones have credit left.
Ticket* Policy::head(const Flow& flow, const Limit& limit, int64_t now) const {
  if (!limit.total || !has_room(*flow.any().tenant)) return nullptr;
  Ticket *first = nullptr, *smallest = nullptr;
  each_head(flow, [&](Ticket& ticket) {
    if (!fits(ticket, limit) || waits_for_convoy(ticket, now)) return;
    if (!smallest) smallest = &ticket;
    if (!first || ticket.due < first->due) first = &ticket;
  });
  if (first == smallest || flow.credit < 0 || !is_much_smaller(*smallest, first->size))
    return first;
  const int64_t cost = cost_of(*first);
  return cost >= kLongNs && kRatio * cost_of(*smallest) <= cost ? smallest : first;
}

Policy::Limit Policy::limit(size_t priority, int64_t now) const {
  if (busy_ < threads_) return {kNever, kNever};
  each_.clear(), total_.clear();
  for (const Plan* plan : running_) {
    if (!holds_slot(*plan) || plan->priority > priority) continue;
    const int64_t span = std::max(plan->expected, now - plan->started);
    total_.push_back(plan->priority == priority && span >= kLongNs ? span / kRatio : 0);
    each_.push_back(total_.back() / plan->tickets.size());
  }
  if (total_.size() < threads_) return {kNever, kNever};
  // Work of this cost is held up by all that sort before it, and those are one too few.
  for (auto* costs : {&each_, &total_})
    std::ranges::nth_element(*costs, costs->begin() + threads_ - 1);
  return {each_[threads_ - 1], total_[threads_ - 1]};
}

bool Policy::fits(const Ticket& ticket, const Limit& limit) const {
  const Tenant& tenant = *ticket.tenant;
  if (tenant.running >= threads_ && equals_running(ticket) >= threads_) return false;
  if (limit.each == kNever) return true;
  if (!tenant.costs.known()) return limit.total && tenant.running == 0;  // It may be short.
  const int64_t cost = cost_of(ticket), waiting = flow_of(ticket).queues[ticket.queue].size();
  return cost <= limit.each || cost <= limit.total / waiting;
}

bool Policy::waits_for_convoy(const Ticket& ticket, int64_t now) const {
  if (!in_convoy(ticket) || ticket.urgent) return false;
  const Flow& flow = flow_of(ticket);
  if (std::cmp_greater_equal(flow.queues[ticket.queue].size(), ticket.tenant->most_rows))
    return false;
  if (now + time_needed(2 * flow.convoy_ns) > ticket.deadline) return false;
  if (flow.away && now < flow.convoy_ended + flow.convoy_ns / kConvoyWait) return true;
  return std::ranges::any_of(running_, [&](const Plan* plan) {
    const bool own = plan->tenant == ticket.tenant && plan->priority == ticket.priority;
    return own && plan->convoy && now - plan->started < kRatio * flow.convoy_ns;
  });
}

// Its own model's runs that it has no claim to pass, however long they turn out to be.
size_t Policy::equals_running(const Ticket& ticket) const {
  return std::ranges::count_if(running_, [&](const Plan* plan) {
    if (plan->tenant != ticket.tenant || plan->priority > ticket.priority) return false;
    return plan->priority < ticket.priority || !is_much_smaller(ticket, plan->largest);
  });
}

bool Policy::is_doomed(const Ticket& ticket, int64_t now) const {
  if (ticket.deadline == kNever || ticket.taken || queued_ == 1) return false;
  const Tenant& tenant = *ticket.tenant;
  const size_t slots = std::min(threads_, tenant.most_runs);
  const int64_t cost = cost_of(ticket);
  if (!cost || is_stale(tenant, cost, now)) return false;
  const int64_t whole = is_split(ticket) ? tenant.costs.estimate(ticket.size) / slots : cost;
  if (now + time_needed(whole) > ticket.deadline) return true;
  // If not all can be served, leaving out the soonest loses the fewest, and gives the rest most
  // time.
  const TicketList& queue = flow_of(ticket).queues[ticket.queue];
  const bool joins = ticket.key && tenant.joining != Tenant::Joining::none;
  const int64_t together = joins ? std::max<int64_t>(tenant.most_rows / ticket.rows, 1) : 1;
  const int64_t count = std::min<int64_t>(together, queue.size());
  const double each = double(tenant.costs.estimate(ticket.size * count)) / count;
  const double last_ends = now + each * (queue.size() - 1) / slots + time_needed(cost);
  return queue.last()->deadline >= ticket.deadline && last_ends > queue.last()->deadline;
}

Ticket* Policy::salvageable(int64_t now) const {
  for (Ticket* ticket = shelf_.last(); ticket && !queued_ && idle_slots();
       ticket = ticket->previous) {
    if (now + cost_of(*ticket) < ticket->deadline && idle_slots(*ticket->tenant)) return ticket;
  }
  return nullptr;
}

void Policy::recall(int64_t now) {
  for (Ticket *ticket = shelf_.first(), *next; ticket; ticket = next) {
    next = ticket->next;
    if (now - kRecallNs < ticket->deadline) continue;
    dequeue(*ticket);
    ticket->deadline = kNever;
    enqueue(*ticket, now);
  }
}

void Policy::start(Ticket& first, const Limit& limit, int64_t now, Plan& plan) {
  Tenant& tenant = *first.tenant;
  Flow& flow = flow_of(first);
  const bool in_turn = &first == &oldest(flow);
  const int64_t longest =
      std::min(limit.total, now < tenant.pressed_until ? kShortBatchNs : kNever);
  const bool convoy = in_convoy(first);
  const size_t requests = convoy ? SIZE_MAX : most_in_batch(first, threads_);
  group(first, {convoy ? 1 : idle_slots(tenant), now, longest, requests}, plan);
  plan.tenant = &tenant, plan.priority = first.priority;
  plan.started = now, plan.expected = tenant.costs.estimate(plan.size);
  plan.aside = false, plan.convoy = first.convoy;
  for (Ticket* ticket : plan.tickets) remove(*ticket);
  if (plan.rows < first.rows && (first.taken += plan.rows) < first.rows) {
    // The rest goes to the back, so that other requests get a turn.
    const double served = flow.served;
    add(first, now);
    flow.served = served;
  }
  flow.credit = in_turn ? plan.expected : flow.credit - plan.expected;
  flow.served += (plan.expected ? plan.expected : kGuessNs) / kWeights[plan.priority];
  flow.next_cost = 0;
  if (flow.served < virtual_time_) catch_up(tenant, virtual_time_ - flow.served, virtual_time_);
  virtual_time_ = std::max(virtual_time_, flow.served);
  choose_threads(plan, now);
  plan.afresh = is_stale(tenant, plan.expected, now);
  tenant.last_start = now;
  running_.push_back(&plan);
  ++tenant.running, busy_ += holds_slot(plan);
}

// Runs side by side on a thread each give the most answers, and a lone run is soonest on all.
// Lower priorities do not count, since they will yield.
void Policy::choose_threads(Plan& plan, int64_t now) const {
  auto rival = [&](const Flow* flow) { return flow->any().priority <= plan.priority; };
  bool alone = std::ranges::none_of(flows_, rival), among_equals = !alone;
  for (const Plan* other : running_) {
    if (other->priority > plan.priority) continue;
    const bool brief = other->expected && kRatio * other->expected <= plan.expected;
    if (!holds_slot(*other) || brief) continue;
    alone = false;
    among_equals |= kRatio * plan.expected > other->expected || !plan.expected;
  }
  plan.crowded = among_equals && (plan.expected >= kBriefNs || !plan.expected);
  plan.threads = alone && now >= calm_at_[plan.priority] ? threads_ : 1;
}

void Policy::finish(Plan& plan, int64_t now, bool complete) {
  Tenant& tenant = *plan.tenant;
  std::erase(running_, &plan);
  --tenant.running, ++tenant.moves, busy_ -= holds_slot(plan);
  const int64_t took = now - plan.started;
  if (complete || took > std::max(plan.expected, kLongNs)) {
    tenant.costs.learn(plan.size, took, plan.afresh && took < plan.expected);
  }
  // Time that nobody else wanted is not held against it.
  Flow& flow = tenant.flows[plan.priority];
  flow.served += (took - (plan.expected ? plan.expected : kGuessNs)) / kWeights[plan.priority];
  if (queued_ == flow.waiting) virtual_time_ = std::max(virtual_time_, flow.served);
  if (plan.convoy && complete) {
    flow.convoy_ns = took, flow.convoy_ended = now, flow.away = plan.tickets.size();
  }
  if (plan.crowded) std::fill(calm_at_.begin() + plan.priority, calm_at_.end(), now + kCalmNs);
}

void Policy::set_aside(Plan& plan, bool aside) {
  busy_ -= holds_slot(plan);
  plan.aside = aside;
  busy_ += holds_slot(plan);
  plan.tenant->aside += aside ? 1 : -1;
}

bool Policy::should_yield(const Plan& plan, int64_t now) const {
  const int64_t span = std::max(plan.expected, now - plan.started);
  size_t wanted = plan.threads;
  bool passed = false;
  for (const Plan* other : running_) {
    if (other == &plan || !holds_slot(*other) || other->yielding) continue;
    const int64_t its_span = std::max(other->expected, now - other->started);
    wanted += other->threads;
    passed |= other->priority == plan.priority ? span >= kLongNs && kRatio * its_span <= span
                                               : other->priority < plan.priority;
  }
  return passed && wanted > threads_;
}

void Policy::quarantine(Tenant& tenant) {
  tenant.quarantined = true;
  busy_ = std::ranges::count_if(running_, [](const Plan* plan) { return holds_slot(*plan); });
}

size_t Policy::idle_slots(const Tenant& tenant) const {
  const size_t own = std::min(threads_, tenant.most_runs);
  return tenant.aside ? 0 : std::min(idle_slots(), own - std::min(own, tenant.running));
}

bool Policy::may_start(const Ticket& ticket, int64_t now) const {
  if (ticket.place != Ticket::Place::queued || !has_room(*ticket.tenant)) return false;
  if (waits_for_convoy(ticket, now)) return false;
  return busy_ < kSlotsPerThread * threads_ && fits(ticket, limit(ticket.priority, now));
}

bool Policy::may_start_any(int64_t now) const {
  Limit limit;
  return best(now, limit) || salvageable(now);
}

bool Policy::depends_on_time() const {
  if (convoys_) return true;
  if (shelf_.size() || flows_.empty() || running_.empty()) return shelf_.size();
  const Tenant* one = running_[0]->tenant;
  return one->running < running_.size() || one->unstarted < queued_;
}

}  // namespace opstage
