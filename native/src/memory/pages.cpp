#include "memory/pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace opstage {
namespace {

Error refusal(size_t size) {
  return Error("cannot map " + std::to_string(size) +
                   " bytes for a sequence's state: " + std::generic_category().message(errno),
               Error::Kind::memory);
}

char* map(size_t size, int access) {
  void* data = mmap(nullptr, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return data == MAP_FAILED ? throw refusal(size) : static_cast<char*>(data);
}

template <class T, class Address>
bool in_line(std::span<T* const> all, size_t size, Address address) {
  auto apart = [&](T* one, T* next) { return address(one) + size != address(next); };
  return std::ranges::adjacent_find(all, apart) == all.end();
}

}  // namespace

size_t Pages::page_size() { return sysconf(_SC_PAGESIZE); }

Pages::Pages(size_t size) : data_(map(size, PROT_READ | PROT_WRITE)), size_(size) {
  madvise(data_, size_, MADV_NOHUGEPAGE);  // Or the first token would take two megabytes.
}

Pages::~Pages() { munmap(data_, size_); }

// The place is always a new one, since any thread may have mapped a gap that an earlier move left.
void Pages::line_up(std::span<Pages* const> all) {
  const size_t size = all[0]->size_;
  if (in_line(all, size, [](Pages* pages) { return uintptr_t(pages->data_); })) return;
  char* const place = map(size * all.size(), PROT_NONE);
  for (size_t i = 0; i < all.size(); ++i) {
    char* const to = place + i * size;
    if (mremap(all[i]->data_, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to) == MAP_FAILED) {
      const Error error = refusal(size);
      munmap(to + size, (all.size() - i - 1) * size);  // Its own part may be a gap by now.
      throw error;
    }
    all[i]->data_ = to;
  }
}

void pack(std::span<Value* const> tensors, Account& account) {
  const size_t size = byte_size(tensors[0]->type, tensors[0]->shape);
  if (in_line(tensors, size, [](Value* tensor) { return uintptr_t(tensor->data); })) return;
  const auto whole = std::make_shared<Pages>(size * tensors.size() + kOverrun);
  char* to = whole->data();
  for (Value* tensor : tensors) {
    auto release = [whole, size, charge = account.charge(size)](char* data) {
      const size_t page = Pages::page_size();
      const uintptr_t from = round_up(uintptr_t(data), page);
      const uintptr_t end = (uintptr_t(data) + size) / page * page;
      if (from < end) madvise(reinterpret_cast<void*>(from), end - from, MADV_DONTNEED);
    };
    std::shared_ptr<char[]> own(to, std::move(release));
    tensor->data = std::memcpy(to, tensor->data, size);
    tensor->block.reset(), tensor->heap = std::move(own);
    to += size;
  }
}

}  // namespace opstage
