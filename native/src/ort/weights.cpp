#include "ort/weights.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <system_error>

#include "memory/allocator.hpp"
#include "ort/allocator.hpp"
#include "ort/elements.hpp"

namespace opstage::ort {
namespace {

constexpr size_t kSmallestMapped = 64 << 10;
std::atomic<size_t> mapped_count;

[[noreturn]] void fail(int code) { throw std::system_error(code, std::generic_category()); }

struct File {
  ~File() {
    if (number >= 0) close(number);
  }
  const int number;
};

}  // namespace

Blob::Blob(const std::string& path) {
  const File file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status;
  if (file.number < 0 || fstat(file.number, &status)) fail(errno);
  size_ = status.st_size;
  if (size_ >= kSmallestMapped && mapped_count < kMostMapped) {
    void* data = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number, 0);
    if (data == MAP_FAILED) fail(errno);
    data_ = static_cast<char*>(data), mapped_ = true, ++mapped_count;
    return;
  }
  std::unique_ptr<char, void (*)(void*)> copy(
      static_cast<char*>(std::aligned_alloc(kAlignment, round_up(size_ + kOverrun, kAlignment))),
      std::free);
  if (!copy) fail(ENOMEM);
  for (size_t at = 0; at < size_;) {
    const ssize_t count = read(file.number, copy.get() + at, size_ - at);
    if (count <= 0) fail(count ? errno : EIO);
    at += count;
  }
  data_ = copy.release();
}

Blob::~Blob() {
  if (!mapped_) {
    std::free(data_);
    return;
  }
  munmap(data_, size_);
  --mapped_count;
}

void Blob::page_out() const {
  if (mapped_) madvise(data_, size_, MADV_DONTNEED);
}

std::vector<Owned<OrtValue>> lend_weights(const std::vector<Weight>& weights,
                                          OrtSessionOptions* options) {
  const OrtMemoryInfo* host = host_allocator().Info(nullptr);
  std::vector<Owned<OrtValue>> values;
  for (const Weight& weight : weights) {
    const char* name = weight.name.c_str();
    const std::string_view bytes = weight.blob->bytes();
    values.push_back(make(api.ReleaseValue, api.CreateTensorWithDataAsOrtValue, host,
                          const_cast<char*>(bytes.data()), bytes.size(), weight.shape.data(),
                          weight.shape.size(), to_api(weight.type)));
    const OrtValue* value = values.back().get();
    // The first way copies it until it is packed. The second borrows it, and packs into `Packs`.
    check(weight.apart ? api.AddExternalInitializers(options, &name, &value, 1)
                       : api.AddInitializer(options, name, value));
  }
  return values;
}

}  // namespace opstage::ort
