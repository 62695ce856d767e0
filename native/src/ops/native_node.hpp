#pragma once

#include <deque>

#include "base/turns.hpp"
#include "ops/node.hpp"

namespace opstage {

// A tensor that an op may read for as long as it lives. It must stay where it is.
struct HeldTensor {
  // Copies the value, which may borrow its data.
  explicit HeldTensor(const Value& value);
  // Shares bytes that never change, and that `owner` keeps.
  HeldTensor(int type, Shape shape, std::string_view bytes, std::shared_ptr<void> owner);

  const Shape shape;
  std::shared_ptr<void> owner;
  TensorView view;
};

// A node's attributes, each as one or more tensors.
class Attributes {
 public:
  void add(const std::string& name, const Value& value) { tensors_[name].emplace_back(value); }
  const opstage_tensor* find(std::string_view name, size_t index) const;

 private:
  std::map<std::string, std::deque<HeldTensor>, std::less<>> tensors_;
};

// A node's constant inputs, by their index.
class Constants {
 public:
  const opstage_tensor* find(size_t index) const;

  std::map<size_t, HeldTensor> tensors;
};

// A node whose op is in a library. Each method runs that op's code.
//
// Unless the op is thread-safe, its set-up and teardown take the library's turns. Set-up stops
// waiting once `give_up` says so. Teardown waits for as long as it takes.
class NativeNode final : public Node {
 public:
  NativeNode(NodeSpec spec, const opstage_op& op, std::shared_ptr<Library> library,
             std::unique_ptr<Attributes> attributes, std::shared_ptr<Turns> turns,
             Turns::GiveUp give_up);
  ~NativeNode() override { destroy(); }

  void prepare(std::unique_ptr<Constants> constants);
  std::string serialize();
  void deserialize(std::string_view state);

  void execute(Call& call) override;
  bool has_cuda_kernel() const override { return op_.execute_cuda; }
  bool infers_shapes() const override { return op_.infer_shapes; }
  // An op in C need not give its size.
  bool may_hold_pointers() const override {
    return instance_ && (op_.instance_size == 0 || op_.instance_size >= sizeof(void*));
  }
  void infer_shapes(Shapes& shapes) override;
  void destroy() override;

 private:
  const opstage_op& op() const;
  Turns::Turn take_turn() { return {turns_.get(), give_up_}; }

  const opstage_op op_;
  std::shared_ptr<Library> library_;
  std::unique_ptr<Attributes> attributes_;
  std::unique_ptr<Constants> constants_;
  std::shared_ptr<Turns> turns_;
  Turns::GiveUp give_up_;
  void* instance_ = nullptr;
};

}  // namespace opstage
