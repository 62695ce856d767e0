// What the core has to tell the event loop, other than results. Any thread may call anything here.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "schedule/stream.hpp"

namespace opstage {

struct Identity {
  std::string model;
  int64_t version;
};

// A step in a stream's life, or a failure that no request carries.
struct Notice {
  std::string kind;
  Identity of;
  uint64_t stream;
  std::optional<std::string> key;
  std::string failure;
};

struct Traced {
  std::string name, model;
  uint64_t stream;
  std::optional<std::string> key;
  int64_t start, end;
};

class Reports {
 public:
  // Keeps a descriptor of its own, since quarantined work may outlive the loop's.
  explicit Reports(int eventfd);
  ~Reports() { close(); }

  void wake_loop();
  void close();

  void notify(Notice notice);
  std::vector<Notice> take_notices();

  bool tracing() const { return tracing_.load(std::memory_order_relaxed); }
  bool tracing_nodes() const { return nodes_.load(std::memory_order_relaxed); }
  void start_trace(size_t limit, bool nodes);
  void trace(Traced span);
  // The spans, and how many more there were.
  std::pair<std::vector<Traced>, size_t> stop_trace();

 private:
  std::mutex mutex_;
  int eventfd_;
  std::vector<Notice> notices_;
  std::atomic<bool> has_notices_{false}, tracing_{false}, nodes_{false};
  std::vector<Traced> spans_;
  size_t limit_ = 0, dropped_ = 0;
};

// Traces its own lifetime, if a trace is being taken.
class Span {
 public:
  Span(Reports& reports, const std::string& name, const Identity& of, const Stream& stream);
  ~Span();

 private:
  Reports& reports_;
  std::optional<Traced> traced_;
};

}  // namespace opstage
