#include "ort/tuned_ops.hpp"

#include <cmath>
#include <cstring>
#include <numeric>
#include <thread>

#include "ort/allocator.hpp"
#include "ort/environment.hpp"
#include "schedule/executor.hpp"
#include "tuned/layers.hpp"
#include "tuned/packing.hpp"

namespace opstage::ort {
namespace {

constexpr char kDomain[] = "opstage.tuned";
constexpr uint32_t kFirstWithStatuses = 16;
constexpr int kFloat = 1, kUint8 = 2, kRequired = 0, kOptional = 1;

enum LinearInput {
  kX,
  kW,
  kW2,
  kResidual,
  kPreScale,
  kPreBias,
  kPostScale,
  kPostBias,
  kMask,
  kLinearInputs
};
enum AttentionInput { kQ, kK, kV, kAttentionMask, kAttentionInputs };

// Whether an attribute was read. Only its words say if it is absent or is of another type.
bool found(OrtStatus* status, const char* name, const char* type) {
  if (!status) return true;
  const Owned<OrtStatus> owned(status, api.ReleaseStatus);
  if (!std::strstr(api.GetErrorMessage(status), "type don't match")) return false;
  throw Error(std::string("the attribute '") + name + "' has the wrong type; give it as " + type);
}

// A node's attributes. It has no other state.
struct Settings {
  explicit Settings(const OrtKernelInfo* info) {
    auto text = [&](const char* name, const char* otherwise) {
      size_t size = 0;
      if (!found(api.KernelInfoGetAttribute_string(info, name, nullptr, &size), name, "a string")) {
        return std::string(otherwise);
      }
      std::string value(size, '\0');
      check(api.KernelInfoGetAttribute_string(info, name, value.data(), &size));
      value.pop_back();  // Its size counts the NUL.
      return value;
    };
    auto choice = [&](const char* name, std::initializer_list<std::string_view> names) {
      return tuned::choose(name, text(name, names.begin()->data()), names);
    };
    auto number = [&](const char* name, float otherwise) {
      float value;
      return found(api.KernelInfoGetAttribute_float(info, name, &value), name, "a float")
                 ? value
                 : otherwise;
    };
    auto count = [&](const char* name) {
      int64_t value;
      return found(api.KernelInfoGetAttribute_int64(info, name, &value), name, "an integer")
                 ? size_t(value)
                 : 0;
    };
    activation =
        tuned::Activation(choice("activation", {"none", "relu", "gelu", "gelu_tanh", "silu"}));
    alpha = number("alpha", 1);
    before = {.epsilon = number("pre_epsilon", 1e-5),
              .rms = choice("pre_norm", {"layer", "rms"}) == 1};
    after = {.epsilon = number("post_epsilon", 1e-5),
             .rms = choice("post_norm", {"layer", "rms"}) == 1};
    heads = count("heads");
    scale = number("scale", NAN);
    int16 = choice("attention", {"float32", "int16"}) || choice("format", {"float32", "int16"});
    zero_if_all_masked = count("zero_if_all_masked");
    kernels = tuned::instruction_set(text("instruction_set", "")).kernels;
  }

  tuned::Activation activation;
  float alpha, scale;
  tuned::Norm before, after;
  size_t heads;
  bool int16, zero_if_all_masked;
  const tuned::Kernels* kernels;
};

struct Tensor {
  size_t size() const {
    return std::reduce(shape.begin(), shape.end(), size_t(1), std::multiplies());
  }
  const float* floats() const { return static_cast<const float*>(data); }

  bool given = false;
  std::span<const int64_t> shape;
  const void* data = nullptr;
};

[[noreturn]] void misfit(const char* name, const Tensor& tensor, const std::string& wanted) {
  throw Error(std::string(name) + " has the shape " + spell(tensor.shape) + ", and must " + wanted);
}

class Call final : public tuned::Host {
 public:
  explicit Call(OrtKernelContext* context) : context_(context) {
    static const size_t cpus = std::max(1u, std::thread::hardware_concurrency());
    threads = Job::current ? std::max<size_t>(1, Job::current->threads) : cpus;
    if (Job::current) stop = &Job::current->cancelled;
  }
  ~Call() {
    if (scratch_) host_allocator().Free(&host_allocator(), scratch_);
  }

  Tensor input(size_t index) const {
    if (index >= inputs_) return {};
    const auto* value = get<const OrtValue*>(api.KernelContext_GetInput, context_, index);
    if (!value) return {};
    int type;
    const int64_t* shape = nullptr;
    const auto rank =
        get<size_t>(api.GetTensorElementTypeAndShapeDataReference, value, &type, &shape);
    return {
        true, {shape, rank}, get<void*>(api.GetTensorMutableData, const_cast<OrtValue*>(value))};
  }

  size_t outputs() const { return get<size_t>(api.KernelContext_GetOutputCount, context_); }

  // Null if the node leaves it out.
  float* output(size_t index, std::span<const int64_t> shape) const {
    if (index >= outputs()) return nullptr;
    auto* value =
        get<OrtValue*>(api.KernelContext_GetOutput, context_, index, shape.data(), shape.size());
    return value ? static_cast<float*>(get<void*>(api.GetTensorMutableData, value)) : nullptr;
  }

  char* scratch(size_t size) override {
    scratch_ =
        host_allocator().Alloc(&host_allocator(), size + 64);  // A plug-in may align to less.
    // A wide run is lent what it was refused, and would fail only when the work was done.
    if (Job::current && Job::current->refusal) throw *Job::current->refusal;
    return reinterpret_cast<char*>(tuned::padded(uintptr_t(scratch_), 64));
  }

  void spread(size_t count, const std::function<void(size_t)>& work) override {
    // ONNX Runtime orders these threads too, but not where the Thread sanitizer can see it.
    struct Shared {
      const std::function<void(size_t)>& work;
      std::atomic<size_t> ended;
    } shared{work};
    shared.ended = 0;
    auto one = [](void* data, size_t index) {
      auto& shared = *static_cast<Shared*>(data);
      shared.ended.load();
      shared.work(index);
      ++shared.ended;
    };
    check(api.KernelContext_ParallelFor(context_, one, count, 0, &shared));
    shared.ended.load();
  }

 private:
  OrtKernelContext* const context_;
  const size_t inputs_ = get<size_t>(api.KernelContext_GetInputCount, context_);
  void* scratch_ = nullptr;
};

tuned::Weight weight_of(const Tensor& tensor) {
  if (uintptr_t(tensor.data) % alignof(float)) throw Error("a packed weight is not aligned");
  return tuned::open_weight({static_cast<const char*>(tensor.data), tensor.size()});
}

tuned::Norm norm_of(tuned::Norm norm, const Tensor& scale, const Tensor& bias, size_t size) {
  for (const Tensor* each : {&scale, &bias}) {
    if (each->given && each->size() != size) {
      misfit("a norm's scale or bias", *each, "have " + std::to_string(size) + " elements");
    }
  }
  if (bias.given && !scale.given) throw Error("a norm's bias needs a scale");
  norm.scale = scale.floats(), norm.bias = bias.floats();
  return norm;
}

// All but where the queries, keys, values and results are.
tuned::Attention attention_of(const Settings& settings, const Call& call, const Tensor& mask,
                              const Tensor& queries, int64_t keys, size_t width) {
  if (!settings.heads || !width || width % settings.heads) {
    throw Error("a width of " + std::to_string(width) + " cannot be split into " +
                std::to_string(int64_t(settings.heads)) + " heads");
  }
  const int64_t scores[] = {queries.shape[0], int64_t(settings.heads), queries.shape[1], keys};
  size_t strides[4] = {};
  for (size_t i = 1, stride = 1; i <= mask.shape.size(); ++i) {
    const int64_t size = mask.shape[mask.shape.size() - i];
    if (i > 4 || (size != 1 && size != scores[4 - i])) {
      misfit("the mask", mask, "broadcast to " + spell(scores));
    }
    if (size != 1) strides[4 - i] = std::exchange(stride, stride * size);
  }
  const size_t size = width / settings.heads;
  return {settings.kernels,
          size_t(scores[0]),
          settings.heads,
          size_t(scores[2]),
          strides[0],
          strides[1],
          {.key_count = size_t(keys),
           .size = size,
           .scale = std::isnan(settings.scale) ? 1 / std::sqrt(float(size)) : settings.scale,
           .int16 = settings.int16,
           .zero_if_all_masked = settings.zero_if_all_masked,
           .mask = mask.floats(),
           .mask_query_stride = strides[2],
           .mask_key_stride = strides[3],
           .probabilities = call.output(1, scores)}};
}

// How many rows it has before it repeats.
size_t rows_of_residual(const Tensor& residual, std::span<const int64_t> shape) {
  auto own = residual.shape;
  while (own.size() > 1 && own.size() <= shape.size() && own[0] == 1) own = own.subspan(1);
  if (own.empty() || own.size() > shape.size() ||
      !std::ranges::equal(own, shape.last(own.size()))) {
    misfit("the residual", residual, "match the last axes of " + spell(shape));
  }
  return residual.size() / shape.back();
}

void linear(const Settings& settings, Call& call) {
  const Tensor x = call.input(kX), second = call.input(kW2), residual = call.input(kResidual);
  tuned::Linear op{.in = x.floats(),
                   .weight = weight_of(call.input(kW)),
                   .activation = settings.activation,
                   .alpha = settings.alpha};
  const size_t inputs = op.weight.inputs;
  if (x.shape.empty() || size_t(x.shape.back()) != inputs) {
    misfit("the input", x, "end in " + std::to_string(inputs));
  }
  op.rows = x.size() / inputs;
  op.before = norm_of(settings.before, call.input(kPreScale), call.input(kPreBias), inputs);
  size_t width = op.weight.outputs;
  if (settings.heads) {
    if (x.shape.size() != 3) misfit("the input", x, "have three axes for attention");
    if (width % 3) throw Error("attention needs a weight with three equal parts");
    op.attention = attention_of(settings, call, call.input(kMask), x, x.shape[1], width /= 3);
    op.attention->kernels = op.weight.kernels;
  } else if (call.input(kMask).given || call.outputs() > 1) {
    throw Error("a mask and a second output need the attribute 'heads'");
  }
  if (second.given) {
    op.second = weight_of(second);
    if (op.second->inputs != width || op.second->gated) {
      throw Error("the second weight must have " + std::to_string(width) + " rows, and no gate");
    }
    width = op.second->outputs;
  }
  op.after = norm_of(settings.after, call.input(kPostScale), call.input(kPostBias), width);
  Shape shape(x.shape.begin(), x.shape.end());
  shape.back() = width;
  if (residual.given)
    op.residual = residual.floats(), op.residual_rows = rows_of_residual(residual, shape);
  op.out = call.output(0, shape);
  if (op.rows) tuned::run(op, call);
}

void attention(const Settings& settings, Call& call) {
  const Tensor q = call.input(kQ), k = call.input(kK), v = call.input(kV);
  if (q.shape.size() != 3) misfit("Q", q, "have three axes");
  if (k.shape.size() != 3 || k.shape[0] != q.shape[0] || k.shape[2] != q.shape[2]) {
    misfit("K", k, "have the first and last axes of " + spell(q.shape));
  }
  if (!std::ranges::equal(k.shape, v.shape)) misfit("V", v, "have " + spell(k.shape));
  tuned::Attention op =
      attention_of(settings, call, call.input(kAttentionMask), q, k.shape[1], q.shape[2]);
  tuned::Head& head = op.first;
  head.queries = q.floats(), head.keys = k.floats(), head.values = v.floats();
  head.stride = head.out_stride = q.shape[2];
  head.out = call.output(0, q.shape);
  if (!head.key_count) std::fill_n(head.out, q.size(), 0.f);
  if (head.key_count && q.size()) tuned::run(op, call);
}

OrtStatus* failure() {
  const Error error = current_error();
  if (Job::current && error.kind == Error::Kind::memory) Job::current->error = error;
  return api.CreateStatus(kFail, error.what());
}

template <bool kLinear>
const OrtCustomOp kOp{
    .version = kFirstWithStatuses,
    .GetName = [](const OrtCustomOp*) { return kLinear ? "Linear" : "Attention"; },
    .GetExecutionProviderType = [](const OrtCustomOp*) { return "CPUExecutionProvider"; },
    .GetInputType = [](const OrtCustomOp*,
                       size_t i) { return kLinear && (i == kW || i == kW2) ? kUint8 : kFloat; },
    .GetInputTypeCount =
        [](const OrtCustomOp*) {
          return kLinear ? size_t(kLinearInputs) : size_t(kAttentionInputs);
        },
    .GetOutputType = [](const OrtCustomOp*, size_t) { return kFloat; },
    .GetOutputTypeCount = [](const OrtCustomOp*) { return size_t(2); },
    .KernelDestroy = [](void* settings) { delete static_cast<Settings*>(settings); },
    .GetInputCharacteristic =
        [](const OrtCustomOp*, size_t i) {
          return (kLinear ? i <= kW : i <= kV) ? kRequired : kOptional;
        },
    .GetOutputCharacteristic = [](const OrtCustomOp*,
                                  size_t i) { return i ? kOptional : kRequired; },
    .GetInputMemoryType = [](const OrtCustomOp*, size_t) { return 0; },
    .CreateKernelV2 = [](const OrtCustomOp*, const void*, const void* info,
                         void** settings) -> OrtStatus* {
      try {
        *settings = new Settings(static_cast<const OrtKernelInfo*>(info));
        return nullptr;
      } catch (...) {
        return failure();
      }
    },
    .KernelComputeV2 = [](void* settings, OrtKernelContext* context) -> OrtStatus* {
      try {
        Call call(context);
        (kLinear ? linear : attention)(*static_cast<const Settings*>(settings), call);
        if (call.stop && *call.stop) throw cancellation();
        return nullptr;
      } catch (...) {
        return failure();
      }
    },
};

}  // namespace

void add_tuned_ops(OrtSessionOptions* options, std::string_view model) {
  if (!model.empty() && !memmem(model.data(), model.size(), kDomain, sizeof kDomain - 1)) return;
  static OrtCustomOpDomain* const domain = [] {  // Sessions only read it, and it is never released.
    auto* made = get<OrtCustomOpDomain*>(api.CreateCustomOpDomain, kDomain);
    for (const OrtCustomOp* op : {&kOp<true>, &kOp<false>}) check(api.CustomOpDomain_Add(made, op));
    return made;
  }();
  check(api.AddCustomOpDomain(options, domain));
}

}  // namespace opstage::ort
