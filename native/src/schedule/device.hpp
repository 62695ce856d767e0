#pragma once

#include <array>
#include <deque>

#include "base/pool.hpp"
#include "cuda/gpu.hpp"
#include "schedule/job.hpp"
#include "schedule/reports.hpp"

namespace opstage {

// Durations, in buckets that double from a microsecond.
struct Histogram {
  static constexpr size_t kBounds = 27;
  static constexpr int64_t bound_ns(size_t bucket) { return int64_t(1000) << bucket; }
  void record(int64_t nanoseconds);
  std::array<uint64_t, kBounds + 1> counts{};
  int64_t total_ns = 0;
};

struct RunStats {
  uint64_t completed = 0, failed = 0, cancelled = 0;
  size_t queued = 0, running = 0;
  Histogram waits, runs;
};

// What the device keeps for each executor, under its lock.
struct Tenant {
  JobList queue, running;
  std::vector<Lane*> free_lanes;
  int64_t typical_ns = 60'000;
  bool quarantined = false, closed = false;
  RunStats stats;
};

// Shares run slots between executors in turn, and hands finished jobs back to the event loop. Any
// thread may call any method.
//
// Waking a thread costs more than a small graph does, so quick runs avoid it both ways. One runner
// serves them all and spins between them; and their submitter polls, in place of being signalled.
// With no core to spare for that, the runner is woken by the first poll, for all that has queued.
class Device : public std::enable_shared_from_this<Device> {
 public:
  Device(std::shared_ptr<Backend> backend, size_t threads, bool spin, int eventfd);

  // No, if `max_queue` of the executor's jobs already wait for a slot. After `to_poll`, the
  // submitter owes a call to `poll` or `cancel`.
  enum class Queued { no, to_signal, to_poll };
  Queued submit(Job& job, bool will_poll, size_t max_queue);
  // Waits a moment for the job. If that is not enough, it will signal the loop when it is done.
  void poll(Job& job);
  void cancel(Job& job);
  JobList take_finished();
  void set_loud(bool loud) { loud_ = loud; }
  bool loud() const { return loud_; }

  // How many runs of one executor can go at once.
  size_t slots() const { return gpu ? 1 : threads; }
  size_t queued(const Tenant& tenant);
  RunStats stats(const Tenant& tenant);
  // How long one of its running jobs has gone on since it was cancelled.
  int64_t overdue_ns(const Tenant& tenant);
  void add_lane(Tenant& tenant, Lane& lane);
  // Refuses the executor's further jobs, and blocks until it has none.
  void join(Tenant& tenant);
  // Its running jobs no longer count against the slots.
  void quarantine(Tenant& tenant);

  void pause();
  bool wait_idle(double seconds);
  void resume();
  void close();
  // Whether this is a forked child's copy, whose lock a thread of the parent may hold for ever.
  bool inherited() const { return born_ != process::generation(); }

  const std::shared_ptr<Backend> backend;
  Gpu* const gpu;  // There an executor has one main stream, so its runs take turns.
  const std::shared_ptr<Pool> pool;
  const size_t threads;
  Reports reports;

 private:
  using Lock = std::unique_lock<SpinLock>;
  void serve();
  void rest();
  Job* next();
  void run(Job& job, Lock& lock);
  void withdraw(Job& job);
  // These three leave the lock released.
  void finish(Job& job, Lock& lock);
  void start_runners(size_t count, Lock& lock);
  void fill_slots(Lock& lock);
  size_t free_slots() const { return paused_ || busy_ >= threads ? 0 : threads - busy_; }
  size_t slots_for(const Tenant& tenant) const;
  size_t waiting(const Tenant& tenant) const;

  const unsigned born_ = process::generation();
  SpinLock lock_;
  std::condition_variable_any changed_;
  size_t watchers_ = 0;        // Of `changed_`.
  std::deque<Tenant*> turns_;  // Those with queued jobs.
  size_t queued_ = 0;
  size_t busy_ = 0;          // Slots taken.
  size_t quick_ = 0;         // Runners inside a quick run.
  size_t idle_runners_ = 0;  // Those that are starting, or spinning.
  bool paused_ = false, signalled_ = false;
  int64_t rest_until_ = 0, rest_ns_ = 0, crowded_until_ = 0;
  int64_t calm_at_ = 0;  // When a lone run may take every thread again.
  JobList finished_;
  std::atomic<bool> loud_{false};
  alignas(64) std::atomic<uint64_t> submitted_{0};  // What idle runners watch.
};

}  // namespace opstage
