#pragma once

#include "schedule/device.hpp"
#include "schedule/job.hpp"
#include "schedule/policy.hpp"
#include "schedule/run_stats.hpp"

namespace opstage {

// What the scheduler keeps for each executor, under its lock.
struct Client : Tenant {
  alignas(64) std::vector<Lane*> free_lanes;
  int64_t typical_ns = 60'000;
  Width width;
  RunStats stats;
  alignas(64) std::atomic<bool> quick{false};  // This one may be read without the lock.
  bool closed = false;
  int64_t last_request = 0;  // Only the thread that submits its requests uses this.
};

// Gives threads to the runs that the policy chooses, and hands finished requests back to the event
// loop. Any thread may call any method.
//
// Waking a thread costs more than a small graph does, so quick runs avoid it both ways. One runner
// serves them all and spins between them; and their submitter polls, in place of being signalled.
// With no core to spare for that, the runner is woken by the first poll, for all that has queued.
// A lone caller that sends brief runs back to back gets the same, and polls between turns of its
// loop.
class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  Scheduler(std::shared_ptr<Device> device, size_t threads);

  // No, if `max_queue` of its model and priority already wait for a slot. After `to_poll`, the
  // submitter owes a call to `poll` or `cancel` in the next turn of its loop.
  enum class Queued { no, to_signal, to_poll };
  Queued submit(Request& request, bool will_poll, size_t max_queue);
  // Waits a moment for a quick request. If that is not enough, it will signal when it is done. But
  // if this is true, which it is only for a `patient` caller, another call is owed in its place.
  bool poll(Request& request, bool patient);
  void cancel(Request& request);
  // Hands this back, without running it, once a request of its executor has moved on.
  void watch(Request& request);
  void end_watches(Client& client);
  TicketList take_finished();

  // For a run that waits for an op which another is inside.
  void set_aside(Job& job, bool aside);

  // For a run that was `passed`, as a node begins. Blocks for a while, if the policy says to.
  void yield(Job& job);

  size_t waiting(const Client& client, size_t priority);
  RunStats stats(const Client& client);
  // When its first run began, when its last ended or else now, and the rows in that one.
  std::optional<std::tuple<int64_t, int64_t, int64_t>> ran(const Request& request);
  // Whether this many runs are all that it has to wait for, and nothing else can start meanwhile.
  bool at_rest(size_t dozing);
  // How long one of its runs has gone on since it was cancelled.
  int64_t overdue_ns(const Client& client);
  void add_lane(Client& client, Lane& lane);
  void set_joining(Client& client, Tenant::Joining joining);
  // Refuses the executor's further requests, and blocks until it has none.
  void join(Client& client);
  void quarantine(Client& client);

  void pause();
  bool wait_idle(double seconds);
  void resume();
  void close();
  // Whether this is a forked child's copy, whose lock a thread of the parent may hold for ever.
  bool inherited() const { return born_ != process::generation(); }

  const std::shared_ptr<Device> device;

 private:
  using Lock = std::unique_lock<SpinLock>;
  struct Outcome {
    std::optional<Error> error;
    std::optional<Misfit> misfit;
  };
  void serve();
  void keep_time();
  void rest();
  void run(Job& job, Lock& lock);
  Outcome attempt(Job& job);
  void settle(Request& request, const Job& job, const Outcome& outcome, int64_t now);
  void stop_unwanted_runs(const Request& request);
  void finish(Request& request);
  size_t count_waiting(const Client& client, size_t priority) const;
  size_t runners_wanted(bool may_start) const;
  // Unlocks, and then wakes runners and whoever else the changes so far concern.
  void release(Lock& lock, size_t runners, bool may_need_time = true);
  void fill_slots(Lock& lock) { release(lock, runners_wanted(policy_.may_start_any(now_ns()))); }
  void refuse_queued(size_t runners);

  const unsigned born_ = process::generation();
  SpinLock lock_;
  Policy policy_;
  std::condition_variable_any changed_;
  size_t blocked_ = 0;                                  // Threads that wait on `changed_`.
  std::vector<std::pair<Request*, uint64_t>> watches_;  // Each with its tenant's moves until then.
  size_t quick_ = 0;                                    // Runners inside a quick run.
  size_t idle_runners_ = 0;                             // Those that are starting, or spinning.
  bool paused_ = false, keeping_time_ = false;
  bool signalled_ = false, signal_due_ = false;
  int64_t rest_until_ = 0, rest_ns_ = 0, crowded_until_ = 0;
  int64_t lone_until_ = 0;  // A request before then follows a brief run that was all alone.
  TicketList finished_;
  alignas(64) std::atomic<uint64_t> submitted_{0};  // What idle runners watch.
};

}  // namespace opstage
