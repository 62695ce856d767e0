#pragma once

#include <atomic>
#include <memory>

#include "base/backend.hpp"
#include "cuda/api.hpp"

namespace opstage {

// The CUDA back end: one GPU's primary context, which ONNX Runtime and PyTorch use too. Any thread
// may call any method, and keeps whichever context it had.
//
// It uses no host callbacks. Those are skipped once the context has failed, so whoever waited for
// one would hang. A thread that waits sleeps on an event instead, which also reports the failure.
class Gpu final : public Backend {
 public:
  // A point in a stream's queue.
  using Event = std::shared_ptr<cuda::Event>;

  // Makes the context this thread's for a while. Does nothing with a null or lost GPU.
  class Current {
   public:
    explicit Current(Gpu* gpu) : pushed_(gpu && gpu->attach_thread()) {}
    ~Current();
    Current(const Current&) = delete;

   private:
    const bool pushed_;
  };

  // There is one for each ordinal, and like a sticky error it lasts as long as the process.
  static std::shared_ptr<Gpu> open(int ordinal);
  explicit Gpu(int ordinal);

  uintptr_t create_stream() override;
  // CUDA has nothing to bind a stream to.
  void bind(uintptr_t) override {}
  void unbind(uintptr_t) override {}
  void synchronize(uintptr_t stream) override;
  void destroy(uintptr_t stream) override;
  uintptr_t allocate(size_t size) override;
  // Waits for all work first, since some may still use the memory.
  void free(uintptr_t address, size_t size) override;
  bool gone() override { return gone_; }
  Gpu* gpu() override { return this; }

  // Makes the context this thread's for good. If that fails, the thread's next call says why.
  bool attach_thread();
  void synchronize_all();
  size_t free_bytes();

  // These queue work on a stream, and return without waiting for it.
  Event record(uintptr_t stream);
  void wait(uintptr_t stream, const Event& event);
  // Either side may be on the host.
  void copy(uintptr_t stream, void* to, const void* from, size_t size);
  void zero(uintptr_t stream, void* data, size_t size);

  const int ordinal;

 private:
  // Calls the driver in this context. Throws, unless the result is success or `tolerated`.
  template <class Call>
  int attempt(Call call, int tolerated = 0);
  Event record(uintptr_t stream, unsigned flags);

  cuda::Context* context_ = nullptr;
  std::atomic<bool> gone_{false};
};

}  // namespace opstage
