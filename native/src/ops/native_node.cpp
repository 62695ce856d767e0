#include "ops/native_node.hpp"

#include <cstring>

#include "ops/call.hpp"
#include "ops/host.hpp"

namespace opstage {

void Attributes::add(const std::string& name, const Value& value) {
  Tensor& tensor = tensors_[name].emplace_back();
  const size_t size = byte_size(value.type, value.shape);
  tensor.shape = value.shape;
  tensor.data.resize(size / sizeof(std::max_align_t) + 1);
  if (size) std::memcpy(tensor.data.data(), value.data, size);
  tensor.view.assign(value.type, tensor.shape, tensor.data.data());
  if (value.type == OPSTAGE_STRING) tensor.view.assign_strings(value.strings);
}

const opstage_tensor* Attributes::find(std::string_view name, size_t index) const {
  auto found = tensors_.find(name);
  if (found == tensors_.end() || index >= found->second.size()) return nullptr;
  return &found->second[index].view;
}

NativeNode::NativeNode(NodeSpec spec, const opstage_op& op, std::shared_ptr<Library> library,
                       std::unique_ptr<Attributes> attributes, std::shared_ptr<Turns> turns,
                       Turns::GiveUp give_up)
    : Node(std::move(spec), op.flags & OPSTAGE_THREAD_SAFE),
      op_(op),
      library_(std::move(library)),
      attributes_(std::move(attributes)),
      turns_(op.flags & OPSTAGE_THREAD_SAFE ? nullptr : std::move(turns)),
      give_up_(std::move(give_up)) {
  if (!op_.create) return;
  const auto turn = take_turn();
  check(op_.create(opaque(attributes_.get()), &instance_));
}

const opstage_op& NativeNode::op() const {
  return library_ ? op_ : throw Error("the op's instance is destroyed");
}

void NativeNode::prepare() {
  if (!op().prepare) return;
  const auto turn = take_turn();
  check(op_.prepare(instance_));
}

std::string NativeNode::serialize() {
  std::string state;
  if (!op().serialize) return state;
  const auto turn = take_turn();
  check(op_.serialize(instance_, opaque(&state)));
  return state;
}

void NativeNode::deserialize(std::string_view state) {
  if (!op().deserialize) throw Error("the package has state for it, and it has no deserialize");
  const auto turn = take_turn();
  check(op_.deserialize(instance_, state.data(), state.size()));
}

void NativeNode::execute(Call& call) {
  if (call.on_gpu()) return check(op().execute_cuda(instance_, opaque(&call)));
  const opstage_op& chosen = call.kernel ? call.kernel->op : op();
  if (!chosen.execute) throw Error("it has only a CUDA kernel, and this node runs on the CPU");
  check(chosen.execute(instance_, opaque(&call)));
}

void NativeNode::infer_shapes(Shapes& shapes) {
  check(op().infer_shapes(opaque(attributes_.get()), opaque(&shapes)));
}

void NativeNode::destroy() {
  give_up_ = nullptr;
  if (library_ && op_.destroy) {
    const auto turn = take_turn();
    op_.destroy(instance_);
  }
  Node::destroy();
  attributes_.reset();
  library_.reset();
}

}  // namespace opstage
