#include "ort/custom_op.hpp"

#include <algorithm>

#include "ops/call.hpp"
#include "ort/elements.hpp"
#include "ort/types.hpp"
#include "ort/value.hpp"
#include "schedule/executor.hpp"

namespace opstage::ort {
namespace {

constexpr char kDomain[] = "opstage.node";  // As in loader/ops/registry.py.
constexpr uint32_t kFirstWithShapeInference = 17;

const CustomOps::Overload& ours(const void* op) {
  return *static_cast<const CustomOps::Overload*>(op);
}

// Stands a negative number in for each named dimension. They lie far apart, so that an op's
// arithmetic on one does not land on another, and a product of two is too large to be a size.
class Symbols {
 public:
  int64_t token(const std::string& name) {
    if (name.empty()) return -1;
    const int64_t index = std::ranges::find(names_, name) - names_.begin();
    if (size_t(index) == names_.size()) names_.push_back(name);
    return token_at(index);
  }
  std::string name(int64_t size, const Node& node, size_t output, size_t axis) const {
    if (size >= 0 && size < (int64_t(1) << 48)) return "";
    for (size_t i = 0; i < names_.size(); ++i) {
      if (size == token_at(i)) return names_[i];
    }
    return std::string(kUnnamed) + node.spec.type + "/" + std::to_string(output) + "/" +
           std::to_string(axis);
  }

 private:
  static int64_t token_at(int64_t index) { return -1'000'000'007 - index * 7'654'321; }
  std::vector<std::string> names_;
};

void infer_shapes(Node& node, OrtShapeInferContext* context, std::set<std::string>& inferred) {
  const NodeSpec& spec = node.spec;
  Symbols symbols;
  Shapes shapes(spec);
  std::vector<int> types;
  for (size_t slot = 0; slot < spec.inputs.size(); ++slot) {
    if (!spec.inputs[slot]) continue;
    auto* info = get<OrtTensorTypeAndShapeInfo*>(api.ShapeInferContext_GetInputTypeShape, context,
                                                 types.size());
    Shape shape;
    for (auto& [size, name] : read_dimensions(info)) {
      shape.push_back(size >= 0 ? size : symbols.token(name));
    }
    types.push_back(from_api(get<int>(api.GetTensorElementType, info)));
    shapes.set_input(slot, types.back(), shape);
  }
  auto overload = std::ranges::find(spec.overloads, types, &NodeSpec::Types::first);
  if (overload == spec.overloads.end()) return;  // ONNX Runtime refuses the graph itself.
  node.infer_shapes(shapes);
  for (size_t slot = 0, index = 0; slot < spec.outputs.size(); index += spec.outputs[slot++]) {
    if (!spec.outputs[slot] || !shapes.outputs[slot]) continue;
    Shape& shape = *shapes.outputs[slot];
    inferred.insert(spec.type + "/" + std::to_string(slot) + spell(shape));
    std::vector<std::string> names(shape.size());
    std::vector<const char*> pointers;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      names[axis] = symbols.name(shape[axis], node, slot, axis);
      if (!names[axis].empty()) shape[axis] = -1;
      pointers.push_back(names[axis].c_str());
    }
    auto info = make(api.ReleaseTensorTypeAndShapeInfo, api.CreateTensorTypeAndShapeInfo);
    check(api.SetTensorElementType(info.get(), to_api(overload->second[index])));
    check(api.SetDimensions(info.get(), shape.data(), shape.size()));
    check(api.SetSymbolicDimensions(info.get(), pointers.data(), pointers.size()));
    check(api.ShapeInferContext_SetOutputTypeShape(context, index, info.get()));
  }
}

OrtStatus* infer(const OrtCustomOp* op, OrtShapeInferContext* context) try {
  infer_shapes(*ours(op).node, context, ours(op).owner->inferred);
  return nullptr;
} catch (...) {
  // ONNX Runtime would ignore a status.
  const std::string subject = "infer_shapes of " + ours(op).node->spec.label + ": ";
  if (auto& failure = ours(op).owner->failure; !failure) failure = current_error().of(subject);
  return nullptr;
}

struct KernelContext final : Invocation {
  explicit KernelContext(OrtKernelContext* handle) : handle(handle) {}
  void view_input(size_t index, TensorView& into) override {
    view(get<const OrtValue*>(api.KernelContext_GetInput, handle, index), into);
  }
  void* make_output(size_t index, std::span<const int64_t> shape, TensorView& into) override {
    auto* made =
        get<OrtValue*>(api.KernelContext_GetOutput, handle, index, shape.data(), shape.size());
    view_output(made, into);
    return made;
  }
  void set_string(void* output, size_t element, std::string_view text) override {
    write_string(static_cast<OrtValue*>(output), element, text);
  }
  void parallel_for(void (*work)(void*, size_t), size_t count, void* data) override {
    check(api.KernelContext_ParallelFor(handle, work, count, 0, data));
  }
  OrtKernelContext* const handle;
};

OrtStatus* compute(void* kernel, OrtKernelContext* context) {
  const auto& overload = ours(kernel);
  Job* job = Job::current;
  try {
    if (!job) throw Error("it was called outside a run");
    KernelContext engine(context);
    Call(*overload.node, overload.types->second, overload.on_gpu, *job, engine).run();
    return nullptr;
  } catch (...) {
    const Error error = current_error().of(overload.node->spec.label + " failed: ");
    if (job) job->error = error;
    return api.CreateStatus(kFail, error.what());
  }
}

bool has(const NodeSpec::Types& types, int type) {
  return std::ranges::count(types.first, type) || std::ranges::count(types.second, type);
}

constexpr auto kPlain = [](const OrtCustomOp*, size_t) { return 0; };  // Required; default memory.

const OrtCustomOp kHooks{
    .version = kFirstWithShapeInference,
    .GetName = [](const OrtCustomOp* op) { return ours(op).node->spec.type.c_str(); },
    .GetExecutionProviderType = [](const OrtCustomOp* op) -> const char* {
      return ours(op).on_gpu ? kCudaProvider : "CPUExecutionProvider";
    },
    .GetInputType = [](const OrtCustomOp* op,
                       size_t i) { return to_api(ours(op).types->first[i]); },
    .GetInputTypeCount = [](const OrtCustomOp* op) { return ours(op).types->first.size(); },
    .GetOutputType = [](const OrtCustomOp* op,
                        size_t i) { return to_api(ours(op).types->second[i]); },
    .GetOutputTypeCount = [](const OrtCustomOp* op) { return ours(op).types->second.size(); },
    .KernelDestroy = [](void*) {},
    .GetInputCharacteristic = kPlain,
    .GetOutputCharacteristic = kPlain,
    .GetInputMemoryType = kPlain,
    .CreateKernelV2 = [](const OrtCustomOp* op, const void*, const void*,
                         void** kernel) -> OrtStatus* {
      *kernel = const_cast<OrtCustomOp*>(op);
      return nullptr;
    },
    .KernelComputeV2 = compute,
    .GetStartVersion = [](const OrtCustomOp*) { return 1; },
};

}  // namespace

void CustomOps::add(const std::vector<std::shared_ptr<Node>>& nodes, bool with_gpu,
                    OrtSessionOptions* options) {
  if (nodes.empty()) return;
  domain_ = make(api.ReleaseCustomOpDomain, api.CreateCustomOpDomain, kDomain);
  for (auto& node : nodes) {
    for (auto& types : node->spec.overloads) {
      auto offer = [&](bool on_gpu) {
        Overload& overload =
            overloads_.emplace_back(Overload{kHooks, this, node.get(), &types, on_gpu});
        if (node->infers_shapes()) overload.InferOutputShapeFn = infer;
        check(api.CustomOpDomain_Add(domain_.get(), &overload));
      };
      if (with_gpu && node->has_cuda_kernel() && !has(types, OPSTAGE_STRING)) offer(true);
      offer(false);  // Even so: ONNX Runtime keeps the nodes that compute shapes on the host.
    }
  }
  check(api.AddCustomOpDomain(options, domain_.get()));
}

}  // namespace opstage::ort
