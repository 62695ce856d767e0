// What a fork, or the end of the process, means for native objects. Any thread may call these.
#pragma once

#include <memory>
#include <utility>

namespace opstage::process {

// Rises in the child at each fork.
unsigned generation();

// From now on nothing is destroyed, and the process ends without running static destructors if
// any `Busy` lives: they would pull ONNX Runtime out from under its own threads.
void prepare_exit();
bool exiting();

struct Busy {
  Busy();
  ~Busy();
  Busy(const Busy&) = delete;
};

// Held while a session is made or closed. ONNX Runtime then holds locks of the whole process, which
// a child would find taken for ever. Take it, and call `before_fork`, without the GIL.
struct NoFork {
  NoFork();
  ~NoFork();
  NoFork(const NoFork&) = delete;
};

// The first waits until no other thread holds a `NoFork`, and none can until the second.
void before_fork();
void after_fork_in_parent();

// Whether an object made in this generation must be leaked. A forked child has neither the threads
// that its destructor would wait for, nor those that hold its locks.
inline bool must_leak(unsigned born) { return born != generation() || exiting(); }

template <class T, class... Arguments>
std::shared_ptr<T> make(Arguments&&... arguments) {
  auto object = std::make_unique<T>(std::forward<Arguments>(arguments)...);
  return {object.release(), [born = generation()](T* dying) {
            if (!must_leak(born)) std::default_delete<T>()(dying);
          }};
}

}  // namespace opstage::process
