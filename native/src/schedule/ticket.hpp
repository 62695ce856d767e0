// Requests, models and runs as the policy sees them: plain data, with no engine behind it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <vector>

#include "schedule/costs.hpp"

namespace opstage {

// Times are nanoseconds on a clock that only the policy's caller reads.
inline constexpr int64_t kNever = INT64_MAX;
// High, normal and low, so a smaller number goes first.
inline constexpr size_t kPriorities = 3;

struct Tenant;

// A request.
struct Ticket {
  Tenant* tenant = nullptr;
  size_t priority = 1;
  int64_t deadline = kNever;
  bool urgent = false;  // Another request's answer waits for it, or it has had its turn already.
  // A decoder's next token. Its run costs little more with mates, and its caller soon sends
  // another.
  bool convoy = false;
  int64_t size = 1;  // The elements of its inputs, by which its cost is known.
  uint64_t key = 0;  // Equal for those that may share a run. Zero if it must run as it came.
  int64_t rows = 1, length = 1;
  size_t peers = 0;  // For a step, how many sequences are open. No more steps than that can come.
  size_t most_in_run = SIZE_MAX;  // Halved each time that a batch with it fails.

  // The policy's.
  enum class Place { out, queued, shelved } place = Place::out;
  int64_t due = 0;    // Its place in its queue.
  int64_t taken = 0;  // How many of its rows have gone into runs, if it is being split.
  size_t queue = 0;
  Ticket *previous = nullptr, *next = nullptr;
};

// Tickets in order, any of which can leave at once.
class TicketList {
 public:
  void insert(Ticket& ticket, Ticket* after) {
    ticket.previous = after, ticket.next = after ? after->next : first_;
    (ticket.previous ? ticket.previous->next : first_) = &ticket;
    (ticket.next ? ticket.next->previous : last_) = &ticket;
    ++size_;
  }
  void push(Ticket& ticket) { insert(ticket, last_); }
  void remove(Ticket& ticket) {
    (ticket.previous ? ticket.previous->next : first_) = ticket.next;
    (ticket.next ? ticket.next->previous : last_) = ticket.previous;
    --size_;
  }
  Ticket* first() const { return first_; }
  Ticket* last() const { return last_; }
  size_t size() const { return size_; }

 private:
  Ticket *first_ = nullptr, *last_ = nullptr;
  size_t size_ = 0;
};

// One model's waiting requests of one priority, in a queue for each factor of four in size.
struct alignas(64) Flow {
  static constexpr size_t kQueues = 16;
  unsigned occupied = 0;  // A bit for each queue.
  size_t waiting = 0;
  double served = 0;             // Its run time over its weight, on the policy's virtual clock.
  mutable double next_cost = 0;  // What its next run will add to that; zero until it is needed.
  int64_t credit = 0;  // The run time that small requests may still take ahead of older ones.
  std::array<TicketList, kQueues> queues;
  // Of its last convoy: how long it ran, when it ended, and how many of its callers are not back.
  int64_t convoy_ns = 0, convoy_ended = 0;
  size_t away = 0;

  Ticket& any() const { return *queues[std::countr_zero(occupied)].first(); }
};

// One version of a model.
struct Tenant {
  enum class Joining { none, equal_lengths, padded };

  size_t most_runs = SIZE_MAX;
  int64_t most_rows = 1;
  bool counts_tokens = false;  // Its requests have a length, and long batches gain nothing.
  std::atomic<Joining> joining{Joining::none};
  // More requests may come in this turn of the loop, so none starts until this many wait.
  size_t gathering = 0;
  bool quarantined = false;  // Its runs hold no slots.

  // The policy's. A submitter touches few cache lines of these, since each costs it a miss.
  std::array<Flow, kPriorities> flows;
  size_t unstarted = 0;  // Queued or shelved.
  size_t running = 0, aside = 0;
  uint64_t moves = 0;  // Rises whenever one of its requests leaves a queue or a run.
  int64_t last_start = 0, pressed_until = 0;
  alignas(64) Costs costs;
};

// A run: some whole requests, or some rows of one.
struct Plan {
  Tenant* tenant = nullptr;
  size_t priority = 0;
  std::vector<Ticket*> tickets;
  int64_t first_row = 0, rows = 0, length = 0, size = 0;
  size_t threads = 1;

  bool as_it_came() const { return tickets.size() == 1 && rows == tickets[0]->rows; }

  // The policy's.
  int64_t largest = 0;  // The size of the largest of its requests.
  int64_t started = 0, expected = 0;
  bool crowded = false, aside = false, yielding = false, afresh = false, convoy = false;
};

}  // namespace opstage
