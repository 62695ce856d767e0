// Drives the policy with a simulated clock and no engine. See test_policy.py for what it reads.
#include <iostream>
#include <list>
#include <memory>

#include "schedule/policy.hpp"

using namespace opstage;

namespace {

constexpr int64_t kTickNs = 4'000'000;
constexpr uint64_t kConvoyKey = 99, kStepKey = 98;

struct Model : Tenant {
  int64_t fixed_ns, ns_an_element;
};

struct Call : Ticket {
  int64_t arrives, leaves;  // Its caller cancels at `leaves`.
};

struct Run : Plan {
  int64_t ends;
};

class Simulation {
 public:
  explicit Simulation(size_t threads) : policy_(threads) {}

  void read(size_t models, size_t calls) {
    for (size_t i = 0; i < models; ++i) {
      Model& model = *models_.emplace_back(std::make_unique<Model>());
      int joining;
      std::cin >> model.fixed_ns >> model.ns_an_element >> model.most_runs >> model.most_rows >>
          joining;
      model.joining = Tenant::Joining(joining);
      model.counts_tokens = model.joining == Tenant::Joining::padded;
    }
    calls_.resize(calls);
    for (Call& call : calls_) {
      size_t model;
      std::cin >> call.arrives >> model >> call.priority >> call.rows >> call.length >> call.key >>
          call.deadline >> call.leaves;
      call.tenant = models_.at(model).get();
      call.convoy = call.key == kConvoyKey;
      call.peers = call.key == kStepKey ? 64 : 0;
      call.size = call.rows * call.length;
    }
  }

  void play() {
    for (; now_ != kNever; now_ = next_event()) {
      std::erase_if(runs_, [this](Run& run) {
        if (run.ends <= now_) policy_.finish(run, now_, true);
        return run.ends <= now_;
      });
      for (; next_ < calls_.size() && calls_[next_].arrives <= now_; ++next_) {
        policy_.add(calls_[next_], now_);
        if (calls_[next_].leaves != kNever) leaving_.push_back(&calls_[next_]);
      }
      std::erase_if(leaving_, [this](Call* call) { return call->leaves <= now_ && cancel(*call); });
      policy_.recall(now_);
      while (start()) continue;
    }
  }

 private:
  bool cancel(Call& call) {
    if (call.place == Ticket::Place::out) return true;
    std::cout << (call.place == Ticket::Place::shelved ? "dropped " : "cancelled ") << now_ << ' '
              << &call - calls_.data() << '\n';
    policy_.remove(call);
    return true;
  }

  bool start() {
    const bool promised = policy_.may_start_any(now_);
    Run& run = runs_.emplace_back();
    if (!policy_.choose(now_, run)) return runs_.pop_back(), false;
    if (!promised) throw std::logic_error("no runner would have been woken for this run");
    const Model& model = static_cast<Model&>(*run.tenant);
    run.ends = now_ + model.fixed_ns + model.ns_an_element * run.rows * run.length;
    std::cout << "run " << now_ << ' ' << run.ends << ' ' << run.threads << ' ' << run.first_row
              << ' ' << run.rows << ' ' << run.length;
    for (Ticket* ticket : run.tickets)
      std::cout << ' ' << static_cast<Call*>(ticket) - calls_.data();
    std::cout << '\n';
    return true;
  }

  int64_t next_event() const {
    int64_t next = next_ < calls_.size() ? calls_[next_].arrives : kNever;
    for (const Run& run : runs_) next = std::min(next, run.ends);
    for (const Call* call : leaving_) next = std::min(next, call->leaves);
    return policy_.depends_on_time() ? std::min(next, now_ + kTickNs) : next;
  }

  Policy policy_;
  std::vector<std::unique_ptr<Model>> models_;
  std::vector<Call> calls_;
  std::vector<Call*> leaving_;
  std::list<Run> runs_;
  size_t next_ = 0;
  int64_t now_ = 0;
};

}  // namespace

int main() {
  size_t threads, models, calls;
  std::cin >> threads >> models >> calls;
  Simulation simulation(threads);
  simulation.read(models, calls);
  simulation.play();
}
