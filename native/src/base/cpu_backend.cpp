#include <sys/mman.h>

#include <atomic>
#include <cstdlib>

#include "base/backend.hpp"

namespace opstage {
namespace {
// A mapping leaves RSS when it is freed; malloc would keep the pages, or pin their neighbours.
constexpr size_t kMapFrom = 128 << 10;
constexpr size_t kHugePage = 2 << 20;
std::atomic<uintptr_t> next_stream{1};
}  // namespace

uintptr_t CpuBackend::create_stream() { return next_stream++; }

uintptr_t CpuBackend::allocate(size_t size) {
  if (size < kMapFrom) {
    return uintptr_t(std::aligned_alloc(kAlignment, round_up(size + kOverrun, kAlignment)));
  }
  void* data =
      mmap(nullptr, size + kOverrun, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return 0;
  if (size >= 2 * kHugePage) madvise(data, size, MADV_HUGEPAGE);
  return uintptr_t(data);
}

void CpuBackend::free(uintptr_t address, size_t size) {
  void* data = reinterpret_cast<void*>(address);
  size < kMapFrom ? std::free(data) : void(munmap(data, size + kOverrun));
}

}  // namespace opstage
