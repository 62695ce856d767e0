// Weights that sessions borrow, so that any number of them cost one copy and one mapping.
#pragma once

#include <cstdint>
#include <string_view>

#include "ort/environment.hpp"

namespace opstage::ort {

inline constexpr size_t kMostMapped = 16384;  // A quarter of the usual vm.max_map_count.

// The bytes of a file that never changes. It holds no descriptor. Any thread may use it.
//
// A large file is mapped. A small one is read, and so is any once the process has a great many
// mapped, since mappings run out at vm.max_map_count.
class Blob {
 public:
  explicit Blob(const std::string& path);
  ~Blob();
  Blob(const Blob&) = delete;

  std::string_view bytes() const { return {data_, size_}; }
  // Takes a mapping's pages out of the process. They come back when they are next read.
  void page_out() const;

 private:
  char* data_ = nullptr;
  size_t size_ = 0;
  bool mapped_ = false;
};

// Where sessions leave their packed matrices for each other. Nothing leaves it until it ends.
struct Packs {
  const Owned<OrtPrepackedWeightsContainer> handle =
      make(api.ReleasePrepackedWeightsContainer, api.CreatePrepackedWeightsContainer);
};

// Stands for an initializer that the main graph marks as external.
struct Weight {
  std::string name;
  int type;
  std::vector<int64_t> shape;
  std::shared_ptr<Blob> blob;
  bool packed;  // Kernels keep a packed form, and do not read it again.
  bool apart;   // That form is the session's own, and stays out of its `Packs`.
};

// The values must outlive the session. Its graph must not be optimised, which edits them in place.
std::vector<Owned<OrtValue>> lend_weights(const std::vector<Weight>& weights,
                                          OrtSessionOptions* options);

}  // namespace opstage::ort
