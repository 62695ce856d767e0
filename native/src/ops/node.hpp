#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "memory/value.hpp"
#include "ops/persistent.hpp"

namespace opstage {

class Call;
struct Job;

// One node of a graph. ONNX Runtime sees only the inputs and outputs that are present.
struct NodeSpec {
  using Types = std::pair<std::vector<int>, std::vector<int>>;  // Of those inputs and outputs.
  std::string type, label;
  std::vector<bool> inputs, outputs;
  std::vector<Types> overloads;
};

// One call of `infer_shapes`.
struct Shapes {
  explicit Shapes(const NodeSpec& spec)
      : sizes(spec.inputs.size()), inputs(spec.inputs.size()), outputs(spec.outputs.size()) {}

  // ONNX Runtime shows an unknown rank as no dimensions, so a scalar has to count as unknown.
  void set_input(size_t slot, int type, const Shape& shape) {
    sizes[slot] = shape;
    const int32_t rank = shape.empty() ? -1 : int32_t(shape.size());
    inputs[slot] = {sizeof(opstage_tensor), nullptr, sizes[slot].data(), 0, rank, type};
  }

  std::vector<Shape> sizes;
  std::vector<opstage_tensor> inputs;  // All zeros where the node leaves one out.
  std::vector<std::optional<Shape>> outputs;
};

// The types and shapes of a node's inputs: for each, its type (0 if absent), its rank, its sizes.
using InputKey = std::vector<int64_t>;

// The same op's `execute`, compiled for one InputKey.
struct Kernel {
  InputKey key;
  opstage_op op;
  std::shared_ptr<Library> library;
};

// One node's instance of an op, which all of a model's sessions share. Any thread may call it.
class Node : public std::enable_shared_from_this<Node> {
 public:
  Node(NodeSpec spec, bool thread_safe) : spec(std::move(spec)), thread_safe_(thread_safe) {}
  virtual ~Node() = default;

  // Throws, or fails the call. The caller joins what was launched.
  virtual void execute(Call& call) = 0;
  virtual bool infers_shapes() const = 0;
  virtual void infer_shapes(Shapes& shapes) = 0;
  virtual bool has_cuda_kernel() const { return false; }
  virtual bool needs_gil() const { return false; }
  // Whether a static kernel could leave a pointer to its own code or data in the instance.
  virtual bool may_hold_pointers() const { return false; }
  // Once no work is left: destroys the instance, and then frees what it may have used.
  virtual void destroy();

  // Waits until no other run is inside, unless the op allows that or the job is cancelled.
  void enter(Job& job);
  void leave();

  // Counts these inputs in the profile, and gives their static kernel if there is one.
  std::shared_ptr<const Kernel> observe(std::span<const TensorView> inputs);
  std::vector<std::pair<InputKey, uint64_t>> profile();
  // One thread at a time. Those that the instance may point into stay mapped for as long as it
  // lives.
  void set_kernels(std::vector<std::shared_ptr<const Kernel>> kernels);

  const NodeSpec spec;
  PersistentMemory persistent;

 private:
  struct Seen {
    InputKey key;
    uint64_t count;
    uint64_t inherited;  // From the entry that it replaced.
  };

  const bool thread_safe_;
  std::mutex gate_;
  std::condition_variable left_;
  bool entered_ = false;

  SpinLock tables_;
  std::vector<Seen> seen_;
  std::vector<std::shared_ptr<const Kernel>> kernels_;

  std::map<decltype(opstage_op::execute), std::shared_ptr<Library>> replaced_;
};

}  // namespace opstage
