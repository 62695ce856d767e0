#include "schedule/device.hpp"

#include <algorithm>
#include <bit>

#include "schedule/executor.hpp"

namespace opstage {
namespace {

constexpr int64_t kQuickNs = 30'000;
constexpr int64_t kPollNs = 50'000;
// Long enough for a sleeping loop to wake and submit again. After a longer run it would only take a
// core from the loop, or from ONNX Runtime's own spinning pool.
constexpr int64_t kRunnerSpinNs = 200'000;

// How long the runner does without spinning once it has found its CPU in demand: at first, and at
// most if that keeps happening.
constexpr int64_t kShortestRestNs = 250'000, kLongestRestNs = 64'000'000;
// ONNX Runtime's pool spins for a while after a wide run, which slows any that then go side by
// side.
constexpr int64_t kCalmNs = 100'000'000;

bool is_quick(const Executor& executor) {
  return executor.tenant.typical_ns < kQuickNs && !executor.needs_gil() && !executor.device->gpu;
}

}  // namespace

void Histogram::record(int64_t nanoseconds) {
  const uint64_t whole_us = uint64_t(std::max<int64_t>(nanoseconds - 1, 0)) / 1000;
  ++counts[std::min<size_t>(std::bit_width(whole_us), kBounds)];
  total_ns += nanoseconds;
}

Device::Device(std::shared_ptr<Backend> backend, size_t threads, bool spin, int eventfd)
    : backend(std::move(backend)),
      gpu(this->backend->gpu()),
      pool(process::make<Pool>(spin)),
      threads(threads),
      reports(eventfd) {}

Device::Queued Device::submit(Job& job, bool will_poll, size_t max_queue) {
  Tenant& tenant = job.executor->tenant;
  job.queued_at = now_ns();
  Lock lock(lock_);
  if (tenant.closed) throw Error("the executor has stopped");
  if (waiting(tenant) >= max_queue) return Queued::no;
  if (tenant.queue.size() == 0) turns_.push_back(&tenant);
  tenant.queue.push(job);
  ++queued_;
  job.polled = will_poll && pool->may_spin() && is_quick(*job.executor) && (quick_ || free_slots());
  if (!job.polled) {
    fill_slots(lock);
    return Queued::to_signal;
  }
  start_runners(quick_ + idle_runners_ == 0 && job.queued_at >= rest_until_, lock);
  return Queued::to_poll;
}

void Device::poll(Job& job) {
  if (job.state == Job::State::queued) {
    Lock lock(lock_);
    if (quick_ + idle_runners_ == 0) start_runners(1, lock);
  }
  if (spin_until(kPollNs, [&] { return job.state == Job::State::done; })) return;
  Lock lock(lock_);
  job.polled = false;
  fill_slots(lock);  // The one runner is slower than it promised.
}

void Device::cancel(Job& job) {
  Lock lock(lock_);
  if (!job.cancelled.exchange(true)) job.cancelled_at = now_ns();
  job.polled = false;
  if (job.state == Job::State::queued) {
    withdraw(job);
    job.error = cancellation();
    return finish(job, lock);
  }
  if (job.state == Job::State::done) {
    lock.unlock();
    return reports.wake_loop();  // It may have been left for a poll that will not come.
  }
  if (job.lane) ort::check(ort::api.RunOptionsSetTerminate(job.lane->options.get()));
  fill_slots(lock);
}

JobList Device::take_finished() {
  Lock lock(lock_);
  signalled_ = false;
  return std::exchange(finished_, {});
}

void Device::fill_slots(Lock& lock) {
  const size_t wanted = std::min(queued_, free_slots());
  start_runners(wanted - std::min(wanted, idle_runners_), lock);
}

void Device::start_runners(size_t count, Lock& lock) {
  idle_runners_ += count;
  lock.unlock();
  ++submitted_;
  for (; count; --count) {
    if (pool->submit([self = shared_from_this()] { self->serve(); }, false)) continue;
    lock.lock();
    for (--idle_runners_; idle_runners_ + busy_ == 0 && !turns_.empty(); lock.lock()) {
      Job& job = *turns_.front()->queue.first();
      withdraw(job);
      job.error = Error("the system refuses to start a thread for this run");
      job.polled = false;
      finish(job, lock);
    }
    lock.unlock();
  }
}

void Device::serve() {
  Lock lock(lock_);
  for (int64_t patience = 0;;) {
    if (Job* job = next()) {
      const Tenant& tenant = job->executor->tenant;
      patience = pool->may_spin() && tenant.typical_ns < kRunnerSpinNs ? kRunnerSpinNs : 0;
      run(*job, lock);
      lock.lock();
      continue;
    }
    // One spinner is enough, and a second would take the loop's core.
    if (patience == 0 || idle_runners_ + quick_ > 1 || now_ns() < rest_until_) break;
    const uint64_t seen = submitted_;
    // A rest pays when one wake-up then serves several runs. A lone caller would wait for each.
    bool displaced = false;
    bool* const notice = now_ns() < crowded_until_ ? &displaced : nullptr;
    lock.unlock();
    if (!spin_until(patience, [&] { return submitted_ != seen; }, notice)) patience = 0;
    lock.lock();
    if (displaced) rest();
  }
  --idle_runners_;
}

void Device::rest() {
  const int64_t now = now_ns();
  const bool again = now - rest_until_ < std::max(rest_ns_, 4 * kShortestRestNs);
  rest_ns_ = again ? std::min(2 * rest_ns_, kLongestRestNs) : kShortestRestNs;
  rest_until_ = now + rest_ns_;
}

Job* Device::next() {
  if (!free_slots()) return nullptr;
  const auto turn = std::ranges::find_if(turns_, [this](Tenant* t) { return slots_for(*t); });
  if (turn == turns_.end()) return nullptr;
  Tenant* tenant = *turn;
  turns_.erase(turn);
  Job* job = tenant->queue.pop();
  --queued_;
  if (tenant->queue.size()) turns_.push_back(tenant);
  return job;
}

void Device::run(Job& job, Lock& lock) {
  Executor& executor = *job.executor;
  Tenant& tenant = executor.tenant;
  const bool quick = is_quick(executor);
  job.state = Job::State::running;
  const bool alone = busy_ + queued_ == 0 && !job.crowded;
  if (!alone) crowded_until_ = job.queued_at + kCalmNs;
  if (!alone && !quick) calm_at_ = crowded_until_;
  job.threads = alone && job.queued_at >= calm_at_ ? threads : 1;
  tenant.running.push(job);
  --idle_runners_, busy_ += !tenant.quarantined, quick_ += quick;
  if (!tenant.free_lanes.empty()) {
    job.lane = tenant.free_lanes.back();
    tenant.free_lanes.pop_back();
  }
  lock.unlock();
  const int64_t start = now_ns();
  try {
    if (!job.lane) {
      Lane& lane = executor.new_lane();
      std::lock_guard held(lock_);
      job.lane = &lane;
    }
    if (job.cancelled) throw cancellation();
    executor.run(job);
  } catch (...) {
    job.error = job.cancelled ? cancellation() : current_error();
    job.outputs.clear();
  }
  const int64_t duration = now_ns() - start;
  lock.lock();
  tenant.running.remove(job);
  ++idle_runners_, busy_ -= !tenant.quarantined, quick_ -= quick;
  if (Lane* lane = std::exchange(job.lane, nullptr)) {
    if (job.cancelled || job.refusal)
      ort::check(ort::api.RunOptionsUnsetTerminate(lane->options.get()));
    tenant.free_lanes.push_back(lane);
  }
  // Capped, so that one preempted run does not make a quick model look slow.
  const int64_t sample = std::min(duration, 4 * std::max(tenant.typical_ns, kQuickNs));
  tenant.typical_ns += (sample - tenant.typical_ns) / 8;
  if (job.counted) {
    tenant.stats.waits.record(start - job.queued_at);
    tenant.stats.runs.record(duration);
  }
  finish(job, lock);
}

void Device::withdraw(Job& job) {
  Tenant& tenant = job.executor->tenant;
  tenant.queue.remove(job);
  --queued_;
  if (tenant.queue.size() == 0) std::erase(turns_, &tenant);
}

void Device::finish(Job& job, Lock& lock) {
  RunStats& stats = job.executor->tenant.stats;
  ++(job.cancelled ? stats.cancelled : job.error ? stats.failed : stats.completed);
  const bool signal = (!job.polled || loud_) && !std::exchange(signalled_, true);
  const bool watched = watchers_;
  finished_.push(job);
  job.state = Job::State::done;
  lock.unlock();
  if (signal) reports.wake_loop();
  if (watched) changed_.notify_all();
}

size_t Device::slots_for(const Tenant& tenant) const {
  return gpu ? free_slots() && tenant.running.size() == 0 : free_slots();
}

// A job that a free slot is about to take does not count as waiting.
size_t Device::waiting(const Tenant& tenant) const {
  return tenant.queue.size() - std::min(tenant.queue.size(), slots_for(tenant));
}

size_t Device::queued(const Tenant& tenant) {
  Lock lock(lock_);
  return waiting(tenant);
}

RunStats Device::stats(const Tenant& tenant) {
  Lock lock(lock_);
  RunStats stats = tenant.stats;
  stats.queued = tenant.queue.size();
  stats.running = tenant.running.size();
  return stats;
}

int64_t Device::overdue_ns(const Tenant& tenant) {
  Lock lock(lock_);
  int64_t longest = 0;
  for (Job* job = tenant.running.first(); job; job = job->next) {
    if (job->cancelled) longest = std::max(longest, now_ns() - job->cancelled_at);
  }
  return longest;
}

void Device::add_lane(Tenant& tenant, Lane& lane) {
  Lock lock(lock_);
  tenant.free_lanes.push_back(&lane);
}

void Device::join(Tenant& tenant) {
  Lock lock(lock_);
  tenant.closed = true;
  ++watchers_;
  changed_.wait(lock, [&] { return tenant.running.size() + tenant.queue.size() == 0; });
  --watchers_;
}

void Device::quarantine(Tenant& tenant) {
  Lock lock(lock_);
  if (!std::exchange(tenant.quarantined, true)) busy_ -= tenant.running.size();
  fill_slots(lock);
  changed_.notify_all();
}

void Device::pause() {
  Lock lock(lock_);
  paused_ = true;
}

bool Device::wait_idle(double seconds) {
  const std::chrono::duration<double> limit(std::min(seconds, 1e9));
  Lock lock(lock_);
  ++watchers_;
  const bool idle = changed_.wait_for(lock, limit, [this] { return busy_ == 0; });
  --watchers_;
  return idle;
}

void Device::resume() {
  Lock lock(lock_);
  paused_ = false;
  fill_slots(lock);
}

void Device::close() {
  reports.close();
  pool->close();
}

}  // namespace opstage
