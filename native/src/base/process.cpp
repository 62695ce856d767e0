#include "base/process.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace opstage::process {
namespace {

std::atomic<unsigned> forks{0};
std::atomic<int> busy{0};
std::atomic<bool> ending{false};

// An op that hangs in a load must not hang the fork as well.
constexpr std::chrono::seconds kForkPatience(10);

struct Gate {
  int inside = 0, forking = 0;
  std::mutex mutex;
  std::condition_variable changed;

  void add(int& count, int step) {
    std::lock_guard lock(mutex);
    count += step;
    changed.notify_all();
  }
}* gate = new Gate;
thread_local int held_here = 0;

[[maybe_unused]] const int watching = pthread_atfork(nullptr, nullptr, [] {
  ++forks;
  gate = new Gate{.inside = held_here};
});

void leave_if_busy(int status, void*) {
  if (busy == 0) return;
  std::fflush(nullptr);
  _exit(status);
}

}  // namespace

unsigned generation() { return forks.load(std::memory_order_relaxed); }

bool exiting() { return ending.load(std::memory_order_relaxed); }

void prepare_exit() {
  // Handlers run last first, so one added this late precedes every static destructor.
  if (!ending.exchange(true)) on_exit(leave_if_busy, nullptr);
}

Busy::Busy() { ++busy; }
Busy::~Busy() { --busy; }

NoFork::NoFork() {
  std::unique_lock lock(gate->mutex);
  gate->changed.wait(lock, [] { return gate->forking == 0; });
  ++gate->inside, ++held_here;
}

NoFork::~NoFork() {
  --held_here;
  gate->add(gate->inside, -1);
}

void before_fork() {
  std::unique_lock lock(gate->mutex);
  gate->changed.wait_for(lock, kForkPatience, [] { return gate->inside == held_here; });
  ++gate->forking;
}

void after_fork_in_parent() { gate->add(gate->forking, -1); }

}  // namespace opstage::process
