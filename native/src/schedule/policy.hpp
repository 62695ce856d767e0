#pragma once

#include <span>

#include "schedule/ticket.hpp"

namespace opstage {

// Decides which request runs next, with which others, and on how many threads. It has no clock, no
// thread and no lock: its caller gives it the time, and calls one method at a time.
//
// Order      Flows share run time by the weights of their priorities. Within one, the oldest
// request
//            goes first, unless a deadline is near or a request is much cheaper.
// Slots      A run starts when fewer than `threads` others hold it up. Runs of a lower priority,
// and
//            runs that are much longer, do not: it starts beside them, and they yield to it.
// Deadlines  While others wait, a request that would be late, or would make another late, is
//            shelved. It still runs if a slot falls idle in time, or if its caller waits on.
// Convoys    Decoders' tokens share one run on all threads, which reads the weights once. So a
// token
//            waits for the run under way, and then briefly for that run's callers to come back.
class Policy {
 public:
  // The most runs at once, over `threads`.
  static constexpr size_t kSlotsPerThread = 4;

  explicit Policy(size_t threads);

  void add(Ticket& ticket, int64_t now);
  // It must be queued or shelved.
  void remove(Ticket& ticket);
  // False if nothing should start now. The plan must stay where it is until it has finished.
  bool choose(int64_t now, Plan& plan);
  // A run that failed or was cancelled is not `complete`, so it shows only the least that it costs.
  void finish(Plan& plan, int64_t now, bool complete);
  // While a run only waits for an op, it holds no slot, and its model starts no other.
  void set_aside(Plan& plan, bool aside);
  // Whether a run should wait between two nodes, for one that has started beside it.
  bool should_yield(const Plan& plan, int64_t now) const;
  void quarantine(Tenant& tenant);

  bool may_start(const Ticket& ticket, int64_t now) const;
  bool may_start_any(int64_t now) const;
  // Whether time alone, with no other call, may let something start.
  bool depends_on_time() const;
  // Queues again what was shelved for a deadline that its caller has not kept.
  void recall(int64_t now);

  size_t threads() const { return threads_; }
  size_t queued() const { return queued_; }
  // Null if none is queued or shelved.
  Ticket* any() const { return flows_.empty() ? shelf_.first() : &flows_[0]->any(); }
  size_t idle_slots() const { return threads_ - std::min(threads_, busy_); }
  size_t idle_slots(const Tenant& tenant) const;
  std::span<Plan* const> running() const { return running_; }

 private:
  // What may start with no idle slot: a request of this cost, or a whole queue of that.
  struct Limit {
    int64_t each, total;
  };
  Limit limit(size_t priority, int64_t now) const;
  bool fits(const Ticket& ticket, const Limit& limit) const;
  size_t equals_running(const Ticket& ticket) const;
  Ticket* head(const Flow& flow, const Limit& limit, int64_t now) const;
  bool waits_for_convoy(const Ticket& ticket, int64_t now) const;
  Ticket* best(int64_t now, Limit& found) const;
  bool is_doomed(const Ticket& ticket, int64_t now) const;
  Ticket* salvageable(int64_t now) const;
  void enqueue(Ticket& ticket, int64_t now);
  void dequeue(Ticket& ticket);
  void start(Ticket& first, const Limit& limit, int64_t now, Plan& plan);
  void choose_threads(Plan& plan, int64_t now) const;

  const size_t threads_;
  std::vector<Flow*> flows_;  // Those with requests.
  std::vector<Plan*> running_;
  TicketList shelf_;
  size_t queued_ = 0;
  size_t convoys_ = 0;  // Those of them that may be waiting for a convoy.
  size_t busy_ = 0;     // Runs that hold a slot.
  double virtual_time_ = 0;
  std::array<int64_t, kPriorities> calm_at_{};
  mutable std::vector<int64_t> each_, total_;  // Room for `limit` to sort in.
};

}  // namespace opstage
