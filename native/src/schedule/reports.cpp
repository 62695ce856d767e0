#include "schedule/reports.hpp"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "base/error.hpp"
#include "base/spin.hpp"

namespace opstage {

Reports::Reports(int eventfd) : eventfd_(fcntl(eventfd, F_DUPFD_CLOEXEC, 0)) {
  if (eventfd_ < 0) throw Error(std::string("cannot open a descriptor: ") + std::strerror(errno));
}

void Reports::wake_loop() {
  std::lock_guard lock(mutex_);
  if (eventfd_ >= 0) eventfd_write(eventfd_, 1);
}

void Reports::close() {
  std::lock_guard lock(mutex_);
  if (eventfd_ >= 0) ::close(std::exchange(eventfd_, -1));
}

void Reports::notify(Notice notice) {
  std::lock_guard lock(mutex_);
  if (eventfd_ < 0) return;
  notices_.push_back(std::move(notice));
  has_notices_ = true;
  eventfd_write(eventfd_, 1);
}

std::vector<Notice> Reports::take_notices() {
  // Whoever just woke the loop may still hold the mutex.
  if (!has_notices_.exchange(false)) return {};
  std::lock_guard lock(mutex_);
  return std::exchange(notices_, {});
}

void Reports::start_trace(size_t limit, bool nodes) {
  std::lock_guard lock(mutex_);
  limit_ = limit;
  tracing_ = true, nodes_ = nodes;
}

void Reports::trace(Traced span) {
  std::lock_guard lock(mutex_);
  if (!tracing_) return;
  spans_.size() < limit_ ? spans_.push_back(std::move(span)) : void(++dropped_);
}

std::pair<std::vector<Traced>, size_t> Reports::stop_trace() {
  std::lock_guard lock(mutex_);
  tracing_ = nodes_ = false;
  return {std::exchange(spans_, {}), std::exchange(dropped_, 0)};
}

Span::Span(Reports& reports, const std::string& name, const Identity& of, const Stream& stream)
    : reports_(reports) {
  if (reports.tracing()) traced_ = Traced{name, of.model, stream.id, stream.key, now_ns()};
}

Span::~Span() {
  if (!traced_) return;
  traced_->end = now_ns();
  reports_.trace(std::move(*traced_));
}

}  // namespace opstage
