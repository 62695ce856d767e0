#include "ops/native_node.hpp"

#include <cstring>

#include "ops/call.hpp"
#include "ops/host.hpp"

namespace opstage {

HeldTensor::HeldTensor(const Value& value) : shape(value.shape) {
  const size_t size = byte_size(value.type, shape);
  owner = std::make_shared<std::max_align_t[]>(size / sizeof(std::max_align_t) + 1);
  if (size) std::memcpy(owner.get(), value.data, size);
  view.assign(value.type, shape, owner.get());
  if (value.type == OPSTAGE_STRING) view.assign_strings(value.strings);
}

HeldTensor::HeldTensor(int type, Shape sizes, std::string_view bytes, std::shared_ptr<void> keeper)
    : shape(std::move(sizes)), owner(std::move(keeper)) {
  if (type == OPSTAGE_STRING || bytes.size() != byte_size(type, shape)) {
    throw Error("a constant of the shape " + spell(shape) + " has " + std::to_string(bytes.size()) +
                " bytes, which do not fit it");
  }
  view.assign(type, shape, const_cast<char*>(bytes.data()));
}

const opstage_tensor* Constants::find(size_t index) const {
  auto found = tensors.find(index);
  return found == tensors.end() ? nullptr : &found->second.view;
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

void NativeNode::prepare(std::unique_ptr<Constants> constants) {
  if (!op().prepare && !op_.prepare_constants) return;
  const auto turn = take_turn();
  constants_ = std::move(constants);
  check(op_.prepare_constants ? op_.prepare_constants(instance_, opaque(constants_.get()))
                              : op_.prepare(instance_));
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
  constants_.reset();
  library_.reset();
}

}  // namespace opstage
