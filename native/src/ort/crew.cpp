#include "ort/crew.hpp"

#include <future>
#include <thread>

#include "ort/environment.hpp"

namespace opstage::ort {

struct Crew::Member {
  void (*work)(void*);
  void* argument;
  std::jthread thread;
};

const void* Crew::enlist(void* crew, void (*work)(void*), void* argument) {
  return static_cast<Crew*>(crew)->members_.emplace_back(new Member{work, argument, {}});
}

void Crew::dismiss(const void* member) { delete static_cast<const Member*>(member); }

void Crew::staff(OrtSessionOptions* options) {
  check(api.SessionOptionsSetCustomCreateThreadFn(options, enlist));
  check(api.SessionOptionsSetCustomThreadCreationOptions(options, this));
  check(api.SessionOptionsSetCustomJoinThreadFn(options, dismiss));
}

void Crew::staff(OrtThreadingOptions* options) {
  check(api.SetGlobalCustomCreateThreadFn(options, enlist));
  check(api.SetGlobalCustomThreadCreationOptions(options, this));
  check(api.SetGlobalCustomJoinThreadFn(options, dismiss));
}

bool Crew::start() {
  if (started_) return true;
  const std::lock_guard lock(mutex_);
  if (started_) return true;
  std::promise<bool> whole;
  const std::shared_future<bool> go = whole.get_future();
  try {
    for (Member* member : members_) {
      member->thread = std::jthread([member, go] {
        if (go.get()) member->work(member->argument);
      });
    }
    started_ = true;
  } catch (const std::exception&) {
    // There may be threads to spare at the next call.
  }
  whole.set_value(started_);
  return started_;
}

}  // namespace opstage::ort
