#pragma once

#include <cstddef>
#include <cstdint>

namespace opstage {

class Gpu;

// What differs between devices. Any thread may call any hook, and a hook fails by throwing.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual uintptr_t create_stream() = 0;
  virtual void bind(uintptr_t stream) = 0;
  virtual void synchronize(uintptr_t stream) = 0;
  virtual void unbind(uintptr_t stream) = 0;
  virtual void destroy(uintptr_t stream) = 0;
  // Aligned to 64 bytes, or 0 to refuse.
  virtual uintptr_t allocate(size_t size) = 0;
  virtual void free(uintptr_t address, size_t size) = 0;
  // Once the device is lost, no other hook is called.
  virtual bool gone() = 0;
  // Null if the device's memory and streams are the host's.
  virtual Gpu* gpu() { return nullptr; }
};

// A CPU stream is its host queue alone, so only memory needs any work.
class CpuBackend final : public Backend {
 public:
  uintptr_t create_stream() override;
  void bind(uintptr_t) override {}
  void synchronize(uintptr_t) override {}
  void unbind(uintptr_t) override {}
  void destroy(uintptr_t) override {}
  uintptr_t allocate(size_t size) override;
  void free(uintptr_t address, size_t size) override;
  bool gone() override { return false; }
};

inline constexpr size_t kAlignment = 64;
// ONNX Runtime's quantized kernels read a little past the end of a buffer.
inline constexpr size_t kOverrun = 64;

constexpr size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

}  // namespace opstage
