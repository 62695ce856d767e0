#pragma once

#include <map>
#include <mutex>

#include "cuda/gpu.hpp"

namespace opstage {

// The attached streams that one call of a CUDA op uses, ordered against its main stream by events.
// The host waits for none of this. Any thread may call any method.
class Branches {
 public:
  Branches(Gpu& gpu, uintptr_t main) : gpu(gpu), main(main) {}

  // The stream's later work follows what the main stream has now, and will be joined.
  void fork(uintptr_t stream);
  // The same for every stream that is forked already, since the op may hold their handles.
  void fork_again();
  // The stream's later work follows what the main stream has now, and will not be joined.
  void detach(uintptr_t stream);
  // The main stream's later work follows that of a stream, or of all if it is zero.
  void join(uintptr_t only);

  Gpu& gpu;
  const uintptr_t main;

 private:
  std::mutex mutex_;
  std::map<uintptr_t, Gpu::Event> ends_;  // Null while the op may add work to be joined.
};

}  // namespace opstage
