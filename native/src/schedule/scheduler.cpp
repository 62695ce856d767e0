#include "schedule/scheduler.hpp"

#include <thread>

#include "schedule/executor.hpp"
#include "schedule/grouping.hpp"

namespace opstage {
namespace {

constexpr int64_t kQuickNs = 30'000;
constexpr int64_t kPollNs = 50'000;
// Long enough for a sleeping loop to wake and submit again. After a longer run it would only take a
// core from the loop.
constexpr int64_t kRunnerSpinNs = 200'000;
// How long the runner does without spinning once it has found its CPU in demand: at first, and at
// most if that keeps happening. It looks for that while requests have lately overlapped.
constexpr int64_t kShortestRestNs = 250'000, kLongestRestNs = 64'000'000, kCrowdedNs = 100'000'000;
// How often the policy is asked again, while time alone may change its answer.
constexpr std::chrono::milliseconds kTick{4};

// The longest that a run yields at once. It then runs for a quarter as long, so it always gets on.
constexpr std::chrono::milliseconds kLongestYield{40};

const std::string kQueued[kPriorities] = {"queued: high", "queued: normal", "queued: low"};
const std::string kDropped = "dropped for its deadline";

Client& client_of(const Ticket& ticket) { return static_cast<Client&>(*ticket.tenant); }

void end_gathering(Request& request) {
  if (request.gathers) request.gathers = false, request.tenant->gathering = 0;
}

// A run that needs the GIL would wait for the caller that polls.
bool is_brief(const Request& request) {
  const Executor& executor = *request.executor;
  return executor.client.typical_ns < kRunnerSpinNs && !executor.graph().needs_gil &&
         !executor.device->gpu;
}

// A wait is on no stream.
void trace_wait(const Request& request, const std::string& name, int64_t end) {
  const Executor& executor = *request.executor;
  if (!executor.device->reports.tracing() || !request.counted) return;
  executor.device->reports.trace({name, executor.identity.model, 0, {}, request.queued_at, end});
}

}  // namespace

Scheduler::Scheduler(std::shared_ptr<Device> device, size_t threads)
    : device(std::move(device)), policy_(threads) {}

Scheduler::Queued Scheduler::submit(Request& request, bool will_poll, size_t max_queue) {
  Client& client = request.executor->client;
  request.tenant = &client;
  const int64_t now = client.last_request = request.queued_at = now_ns();
  Lock lock(lock_);
  if (client.closed) throw Error("the executor has stopped");
  if (count_waiting(client, request.priority) >= max_queue) return Queued::no;
  // Requests that come in one turn of the loop are seen together, or the first would run alone.
  const bool gathers = will_poll && request.key && request.peers != 1 &&
                       client.joining != Tenant::Joining::none && client.unstarted == 0;
  policy_.add(request, now);
  if (gathers) request.gathers = true, client.gathering = most_in_batch(request, policy_.threads());
  const bool lone = !client.quick && now < std::exchange(lone_until_, 0) && is_brief(request);
  if (lone && will_poll) request.poll_until = now + 2 * client.typical_ns + kPollNs;
  request.polled = will_poll && device->pool->may_spin() && (client.quick || lone) &&
                   (quick_ || policy_.idle_slots()) && !paused_;
  const Queued queued = request.polled || gathers ? Queued::to_poll : Queued::to_signal;
  if (request.polled) {
    release(lock, quick_ + idle_runners_ == 0 && now >= rest_until_ && !client.gathering, false);
  } else {
    const size_t runners = runners_wanted(policy_.may_start(request, now));
    release(lock, client.gathering ? runners && !idle_runners_ : runners);
  }
  return queued;
}

bool Scheduler::poll(Request& request, bool patient) {
  if (request.done) return false;
  if (!request.started || request.gathers) {
    Lock lock(lock_);
    end_gathering(request);
    if (!request.polled) return fill_slots(lock), false;
    release(lock, quick_ + idle_runners_ == 0, false);
  }
  const bool spins = request.polled && (patient || !request.poll_until);
  if (spins && spin_until(kPollNs, [&] { return request.done.load(); })) return false;
  Lock lock(lock_);
  const bool alone = policy_.queued() + policy_.running().size() == 1;
  if (spins && alone && request.polled && now_ns() < request.poll_until) return true;
  request.polled = false;
  fill_slots(lock);  // The one runner is slower than it promised.
  return false;
}

void Scheduler::cancel(Request& request) {
  Lock lock(lock_);
  request.polled = false;
  end_gathering(request);
  if (request.done) {
    signal_due_ = true;  // It may have been left for a poll that will not come.
    return fill_slots(lock);
  }
  const bool dropped = request.place == Ticket::Place::shelved;
  request.cancelled = true;
  request.dropped = dropped;
  if (request.place != Ticket::Place::out) policy_.remove(request);
  request.runs ? stop_unwanted_runs(request) : finish(request);
  fill_slots(lock);
  if (dropped) trace_wait(request, kDropped, now_ns());
}

void Scheduler::watch(Request& request) {
  Lock lock(lock_);
  request.tenant = &request.executor->client;
  watches_.emplace_back(&request, request.tenant->moves);
}

void Scheduler::end_watches(Client& client) {
  Lock lock(lock_);
  ++client.moves;
  release(lock, 0);
}

TicketList Scheduler::take_finished() {
  Lock lock(lock_);
  signalled_ = false;
  return std::exchange(finished_, {});
}

size_t Scheduler::runners_wanted(bool may_start) const {
  if (paused_ || !may_start) return 0;
  const size_t wanted = std::max<size_t>(1, std::min(policy_.queued(), policy_.idle_slots()));
  return wanted - std::min(wanted, idle_runners_);
}

void Scheduler::release(Lock& lock, size_t runners, bool may_need_time) {
  std::erase_if(watches_, [this](const auto& watch) {
    const bool moved = watch.first->tenant->moves != watch.second;
    if (moved) finished_.push(*watch.first), signal_due_ = true;
    return moved;
  });
  const bool signal = std::exchange(signal_due_, false) && !std::exchange(signalled_, true);
  const bool timed = may_need_time && !keeping_time_ && policy_.depends_on_time();
  const bool awaited = blocked_;
  keeping_time_ |= timed, idle_runners_ += runners;
  const bool more = policy_.queued();
  lock.unlock();
  if (more) ++submitted_;
  if (signal) device->reports.wake_loop();
  if (awaited) changed_.notify_all();
  auto start = [this](void (Scheduler::*work)()) {
    return device->pool->submit([self = shared_from_this(), work] { (*self.*work)(); }, false);
  };
  while (runners && start(&Scheduler::serve)) --runners;
  if (runners) refuse_queued(runners);
  if (timed && !start(&Scheduler::keep_time)) {
    const Lock again(lock_);
    keeping_time_ = false;
  }
}

// These runners could not be started. Unless another is at work, nobody would take what waits.
void Scheduler::refuse_queued(size_t runners) {
  Lock lock(lock_);
  idle_runners_ -= runners;
  while (idle_runners_ == 0 && policy_.running().empty() && policy_.any()) {
    auto& request = static_cast<Request&>(*policy_.any());
    policy_.remove(request);
    request.error = Error("the system refuses to start a thread for this run; try again later",
                          Error::Kind::shortage);
    request.polled = false;
    finish(request);
  }
  release(lock, 0);
}

void Scheduler::serve() {
  Job job;
  Lock lock(lock_);
  for (int64_t patience = 0;;) {
    if (!paused_ && policy_.choose(now_ns(), job)) {
      const bool brief = static_cast<Client*>(job.tenant)->typical_ns < kRunnerSpinNs;
      patience = device->pool->may_spin() && brief ? kRunnerSpinNs : 0;
      run(job, lock);
      continue;
    }
    // One spinner is enough, and a second would take the loop's core.
    if (patience == 0 || idle_runners_ + quick_ > 1 || now_ns() < rest_until_) break;
    const uint64_t seen = submitted_;
    // A rest pays when one wake-up then serves several runs. A lone caller would wait for each.
    bool displaced = false;
    bool* const notice = now_ns() < crowded_until_ ? &displaced : nullptr;
    const uint64_t own = policy_.queued() > 0;
    release(lock, 0);
    if (!spin_until(patience, [&] { return submitted_ > seen + own; }, notice)) patience = 0;
    lock.lock();
    if (displaced) rest();
  }
  --idle_runners_;
  release(lock, 0);
}

void Scheduler::keep_time() {
  for (bool needed = true; needed;) {
    std::this_thread::sleep_for(kTick);
    Lock lock(lock_);
    policy_.recall(now_ns());
    needed = keeping_time_ = policy_.depends_on_time();
    fill_slots(lock);
  }
}

void Scheduler::rest() {
  const int64_t now = now_ns();
  const bool again = now - rest_until_ < std::max(rest_ns_, 4 * kShortestRestNs);
  rest_ns_ = again ? std::min(2 * rest_ns_, kLongestRestNs) : kShortestRestNs;
  rest_until_ = now + rest_ns_;
}

void Scheduler::run(Job& job, Lock& lock) {
  Client& client = static_cast<Client&>(*job.tenant);
  job.executor = job.request(0).executor.get();
  job.cancelled = job.passed = false;
  job.next_yield_at = 0;
  const int64_t began = job.started;
  const bool quick = client.quick, counted = job.request(0).counted;
  if (policy_.queued() || policy_.running().size() > 1) crowded_until_ = job.started + kCrowdedNs;
  for (size_t i = 0; i < job.tickets.size(); ++i) {
    Request& request = job.request(i);
    ++request.runs, request.run_rows = job.rows;
    if (request.started.exchange(true) || !counted) continue;
    request.began_at = job.started;
    client.stats.waits[request.priority].record(job.started - request.queued_at);
    trace_wait(request, kQueued[request.priority], job.started);
  }
  if (!client.free_lanes.empty()) {
    job.lane = client.free_lanes.back();
    client.free_lanes.pop_back();
  }
  for (Plan* other : policy_.running()) {
    if (other != &job && !quick && !device->gpu) static_cast<Job*>(other)->passed = true;
  }
  const bool lone = job.request(0).poll_until && job.tickets.size() == 1 && job.threads > 1;
  if (lone && client.width.is_narrow()) job.threads = 1;
  --idle_runners_, quick_ += quick;
  release(lock, quick ? 0 : runners_wanted(policy_.may_start_any(job.started)), !quick);

  Outcome outcome = attempt(job);
  const int64_t now = now_ns(), duration = now - began;
  const bool refused = job.refusal.has_value();
  job.error.reset(), job.refusal.reset();

  lock.lock();
  policy_.finish(job, now, !outcome.error);
  ++idle_runners_, quick_ -= quick;
  if (Lane* lane = std::exchange(job.lane, nullptr)) {
    if (job.cancelled || refused) lane->brake->set(false);
    client.free_lanes.push_back(lane);
  }
  // Capped, so that one preempted run does not make a quick model look slow.
  const int64_t sample = std::min(duration, 4 * std::max(client.typical_ns, kQuickNs));
  client.typical_ns += (sample - client.typical_ns) / 8;
  const bool is_quick =
      client.typical_ns < kQuickNs && !job.executor->graph().needs_gil && !device->gpu;
  if (client.quick != is_quick)
    client.quick = is_quick;  // A store would cost the loop a cache miss.
  if (lone) client.width.learn(!job.in_wide_session, duration);
  if (!is_quick && job.tickets.size() == 1 && is_brief(job.request(0)) && !policy_.queued() &&
      policy_.running().empty()) {
    lone_until_ = now + kRunnerSpinNs;
  }
  if (counted) {
    client.stats.runs.record(duration);
    ++client.stats.batch_sizes[job.rows];
  }
  for (size_t i = 0; i < job.tickets.size(); ++i) settle(job.request(i), job, outcome, now);
  if (outcome.error) {
    // An error may hold a Python object, which must not be dropped under the lock.
    release(lock, 0);
    outcome = {};
    lock.lock();
  }
}

Scheduler::Outcome Scheduler::attempt(Job& job) try {
  if (!job.lane) {
    Lane& lane = job.executor->new_lane();
    std::lock_guard held(lock_);
    job.lane = &lane;
  }
  if (job.cancelled) throw cancellation();
  job.executor->run(job);
  return {};
} catch (const Misfit& misfit) {
  return {.misfit = misfit};
} catch (...) {
  return {job.cancelled ? cancellation() : current_error()};
}

void Scheduler::settle(Request& request, const Job& job, const Outcome& outcome, int64_t now) {
  --request.runs, request.ended_at = now;
  if (outcome.error && job.tickets.size() > 1 && !request.cancelled) {
    // The batch is halved until the guilty request fails alone.
    request.most_in_run = (job.tickets.size() + 1) / 2;
    request.urgent = true, request.polled = false;
    return policy_.add(request, now);
  }
  if (request.unfinished && !outcome.error && !request.cancelled) {
    request.polled = false;
    return policy_.add(request, now);
  }
  if ((outcome.error || outcome.misfit) && !request.error && !request.misfit) {
    request.error = outcome.error, request.misfit = outcome.misfit;
    if (request.place != Ticket::Place::out) policy_.remove(request);
    stop_unwanted_runs(request);
  }
  if (request.runs == 0 && request.place == Ticket::Place::out) finish(request);
}

void Scheduler::stop_unwanted_runs(const Request& request) {
  auto unwanted = [&](const Ticket* ticket) {
    return ticket == &request || static_cast<const Request*>(ticket)->cancelled;
  };
  for (Plan* plan : policy_.running()) {
    Job& job = static_cast<Job&>(*plan);
    if (!std::ranges::all_of(job.tickets, unwanted) || job.cancelled.exchange(true)) continue;
    job.cancelled_at = now_ns();
    if (job.lane) job.lane->brake->set(true);
  }
}

void Scheduler::finish(Request& request) {
  RunStats& stats = client_of(request).stats;
  // Whoever checks an answer counts it.
  const bool doubtful = (request.unchecked || request.misfit) && !request.cancelled;
  if (request.counted && !doubtful) {
    ++(request.dropped     ? stats.dropped
       : request.cancelled ? stats.cancelled
       : request.error     ? stats.failed
                           : stats.completed);
  }
  end_gathering(request);  // Its answer may come before its poll, which is then not made.
  signal_due_ |= !request.polled;
  finished_.push(request);
  request.done = true;
}

void Scheduler::set_aside(Job& job, bool aside) {
  Lock lock(lock_);
  policy_.set_aside(job, aside);
  fill_slots(lock);
}

void Scheduler::yield(Job& job) {
  const int64_t began = now_ns();
  if (began < job.next_yield_at) return;
  Lock lock(lock_);
  auto may_go_on = [&] { return job.cancelled || !policy_.should_yield(job, now_ns()); };
  job.yielding = true, ++blocked_;
  job.passed = !changed_.wait_for(lock, kLongestYield, may_go_on);
  job.yielding = false, --blocked_;
  const int64_t now = now_ns();
  job.started += now - began;  // It is no part of the run's cost.
  job.next_yield_at = now + (now - began) / 4;
}

// A request that an idle slot is about to take does not count.
size_t Scheduler::count_waiting(const Client& client, size_t priority) const {
  const size_t queued = client.flows[priority].waiting;
  return queued - std::min(queued, paused_ ? 0 : policy_.idle_slots(client));
}

size_t Scheduler::waiting(const Client& client, size_t priority) {
  Lock lock(lock_);
  return count_waiting(client, priority);
}

RunStats Scheduler::stats(const Client& client) {
  Lock lock(lock_);
  RunStats stats = client.stats;
  stats.queued = client.unstarted;
  for (const Flow& flow : client.flows) {
    for (const TicketList& queue : flow.queues) {
      for (Ticket* ticket = queue.first(); ticket && ticket->urgent; ticket = ticket->next) {
        stats.queued -= !static_cast<Request*>(ticket)->counted;
      }
    }
  }
  for (const Plan* plan : policy_.running()) {
    for (size_t i = 0; plan->tenant == &client && i < plan->tickets.size(); ++i) {
      const Request& request = static_cast<const Job*>(plan)->request(i);
      const bool last_part =
          plan->tickets.size() > 1 || plan->first_row + plan->rows == request.rows;
      stats.running += last_part && request.counted;
    }
  }
  return stats;
}

std::optional<std::tuple<int64_t, int64_t, int64_t>> Scheduler::ran(const Request& request) {
  Lock lock(lock_);
  if (!request.began_at) return {};
  return {{request.began_at, request.runs ? now_ns() : request.ended_at, request.run_rows}};
}

bool Scheduler::at_rest(size_t dozing) {
  auto cancelled = [](const Plan* plan) { return static_cast<const Job*>(plan)->cancelled.load(); };
  Lock lock(lock_);
  const auto running = policy_.running();
  const bool may_start = !paused_ && (dozing ? policy_.may_start_any(now_ns()) : policy_.queued());
  return running.size() == dozing && std::ranges::none_of(running, cancelled) && !may_start &&
         finished_.size() == 0;
}

int64_t Scheduler::overdue_ns(const Client& client) {
  Lock lock(lock_);
  int64_t longest = 0;
  for (const Plan* plan : policy_.running()) {
    const Job& job = static_cast<const Job&>(*plan);
    if (job.tenant == &client && job.cancelled) {
      longest = std::max(longest, now_ns() - job.cancelled_at);
    }
  }
  return longest;
}

void Scheduler::add_lane(Client& client, Lane& lane) {
  Lock lock(lock_);
  client.free_lanes.push_back(&lane);
}

void Scheduler::set_joining(Client& client, Tenant::Joining joining) {
  Lock lock(lock_);
  client.joining = joining;
}

void Scheduler::join(Client& client) {
  Lock lock(lock_);
  client.closed = true;
  ++blocked_;
  changed_.wait(lock, [&] { return client.running + client.unstarted == 0; });
  --blocked_;
  lock.unlock();
  end_watches(client);
}

void Scheduler::quarantine(Client& client) {
  Lock lock(lock_);
  policy_.quarantine(client);
  fill_slots(lock);
}

void Scheduler::pause() {
  Lock lock(lock_);
  paused_ = true;
}

bool Scheduler::wait_idle(double seconds) {
  const std::chrono::duration<double> limit(std::min(seconds, 1e9));
  auto quarantined = [](const Plan* plan) { return plan->tenant->quarantined; };
  Lock lock(lock_);
  ++blocked_;
  const bool idle = changed_.wait_for(
      lock, limit, [&] { return std::ranges::all_of(policy_.running(), quarantined); });
  --blocked_;
  return idle;
}

void Scheduler::resume() {
  Lock lock(lock_);
  paused_ = false;
  fill_slots(lock);
}

void Scheduler::close() {
  device->reports.close();
  device->pool->close();
}

}  // namespace opstage
