#include "base/process.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

namespace opstage::process {
namespace {

std::atomic<unsigned> forks{0};
std::atomic<int> busy{0};
std::atomic<bool> ending{false};
[[maybe_unused]] const int watching = pthread_atfork(nullptr, nullptr, [] { ++forks; });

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

}  // namespace opstage::process
