// Which waiting requests share a run.
#pragma once

#include "schedule/ticket.hpp"

namespace opstage {

// The most requests like this one that should share a run, whatever their rows.
size_t most_in_batch(const Ticket& ticket, size_t threads);

struct Room {
  size_t idle_slots;
  int64_t now, nanoseconds;  // The longest that a batch may take. One request may always run.
  size_t requests;
};

// The time that a run of this cost must have left, to be answered before a deadline.
inline int64_t time_needed(int64_t cost) { return cost + cost / 4 + 500'000; }

inline int64_t most_padded(int64_t length) { return 2 * length + 16; }

// Whether it runs a part at a time, between other requests.
inline bool is_split(const Ticket& ticket) {
  const Tenant& tenant = *ticket.tenant;
  const bool may = ticket.key && tenant.joining != Tenant::Joining::none;
  return ticket.taken || (may && ticket.rows > tenant.most_rows);
}

// Fills in the plan's requests and extent: `first`, and those of its flow that suit it.
void group(Ticket& first, const Room& room, Plan& plan);

}  // namespace opstage
