#pragma once

#include <deque>
#include <set>

#include "ops/node.hpp"
#include "ort/environment.hpp"

namespace opstage::ort {

inline constexpr char kCudaProvider[] = "CUDAExecutionProvider";

// A model's nodes as one session's custom ops. It must outlive that session.
//
// Each node has an op type of its own, so a kernel needs no look-up to find its instance, and the
// optimiser never merges two stateful nodes. Each binding of its types is one overload, and
// one more on a GPU if the op has a CUDA kernel.
class CustomOps {
 public:
  struct Overload : OrtCustomOp {
    CustomOps* owner;
    Node* node;
    const NodeSpec::Types* types;
    bool on_gpu;
  };

  void add(const std::vector<std::shared_ptr<Node>>& nodes, bool with_gpu,
           OrtSessionOptions* options);

  std::optional<Error> failure;    // The first in `infer_shapes`, while the session is made.
  std::set<std::string> inferred;  // Each shape that it gave then.

 private:
  std::deque<Overload> overloads_;
  Owned<OrtCustomOpDomain> domain_{nullptr, nullptr};
};

}  // namespace opstage::ort
