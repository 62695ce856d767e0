#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/process.hpp"
#include "ort/api.hpp"

namespace opstage::ort {

// Filled in by the first environment. The library is never unloaded.
extern Api api;
extern const OrtApiBase* api_base;

// Throws the status as an Error, if there is one.
void check(OrtStatus* status);

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// Calls a function whose last argument receives its result.
template <class T, class... Parameters, class... Arguments>
T get(OrtStatus* (*function)(Parameters...), Arguments... arguments) {
  T result{};
  check(function(arguments..., &result));
  return result;
}

template <class T, class... Parameters, class... Arguments>
Owned<T> make(void (*release)(T*), OrtStatus* (*function)(Parameters...), Arguments... arguments) {
  return {get<T*>(function, arguments...), release};
}

// A reference to the process's one environment. The first sizes its thread pool, and the last ends
// those threads. Any thread may make or destroy one.
class Environment {
 public:
  Environment(const std::string& library, int threads);
  ~Environment();
  Environment(const Environment&) = delete;

  std::vector<std::string> providers() const;
  // Has sessions on this GPU take their memory from us.
  void serve_memory(int ordinal) const;

  OrtEnv* handle = nullptr;
  int threads = 0;  // In the shared pool. None in a child that inherited the environment.

 private:
  process::Busy busy_;
};

}  // namespace opstage::ort
