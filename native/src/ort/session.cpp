#include "ort/session.hpp"

#include <algorithm>

#include "base/denormals.hpp"
#include "ort/tuned_ops.hpp"

namespace opstage::ort {
namespace {

// Making a session costs about as much as this many runs, so one that is wanted less is not made.
constexpr uint64_t kDemands = 4;

// Only a pool that a session owns can spin between nodes and stop when the run ends, which makes a
// lone run a tenth quicker. This many sessions with large weights have one. The rest share a pool.
constexpr int kOwnPools = 8;

// Null if all are taken.
std::shared_ptr<void> permit_for_pool() {
  static std::atomic<int> taken;
  const bool free = ++taken <= kOwnPools;
  const std::shared_ptr<void> permit(&taken, [](void*) { --taken; });
  return free ? permit : nullptr;
}

bool flushes_denormals(const SessionSettings& settings) {
  const auto found = settings.config.find("session.set_denormal_as_zero");
  return found != settings.config.end() && found->second == "1";
}

void append_provider(OrtSessionOptions* options, const std::string& name, const Entries& entries,
                     uintptr_t gpu_stream) {
  std::vector<const char*> keys, values;
  for (auto& [key, value] : entries) keys.push_back(key.c_str()), values.push_back(value.c_str());
  if (name != kCudaProvider) {
    return check(api.SessionOptionsAppendExecutionProvider(options, name.c_str(), keys.data(),
                                                           values.data(), keys.size()));
  }
  auto cuda = make(api.ReleaseCUDAProviderOptions, api.CreateCUDAProviderOptions);
  check(api.UpdateCUDAProviderOptions(cuda.get(), keys.data(), values.data(), keys.size()));
  check(api.UpdateCUDAProviderOptionsWithValue(cuda.get(), "user_compute_stream",
                                               reinterpret_cast<void*>(gpu_stream)));
  check(api.SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda.get()));
}

Owned<OrtSessionOptions> make_options(const SessionSettings& settings) {
  auto owned = make(api.ReleaseSessionOptions, api.CreateSessionOptions);
  OrtSessionOptions* options = owned.get();
  check(api.SetSessionLogSeverityLevel(options, kFatal));
  check(api.SetSessionGraphOptimizationLevel(options, settings.optimization));
  check(settings.threads ? api.SetIntraOpNumThreads(options, settings.threads)
                         : api.DisablePerSessionThreads(options));
  check(api.DisableCpuMemArena(options));
  // A plan is kept for each distinct set of shapes, without bound.
  if (!settings.plan_memory) check(api.DisableMemPattern(options));
  check(api.AddSessionConfigEntry(options, "session.use_env_allocators", "1"));
  for (auto& [key, value] : settings.config) {
    check(api.AddSessionConfigEntry(options, key.c_str(), value.c_str()));
  }
  if (settings.save_to) check(api.SetOptimizedModelFilePath(options, settings.save_to->c_str()));
  for (auto& [name, entries] : settings.providers) {
    append_provider(options, name, entries, settings.gpu_stream);
  }
  for (auto& library : settings.libraries) {
    using Register = OrtStatus* (*)(OrtSessionOptions*, const OrtApiBase*);
    check(reinterpret_cast<Register>(library->register_with_ort)(options, api_base));
  }
  return owned;
}

OrtAllocator* plain_allocator() { return get<OrtAllocator*>(api.GetAllocatorWithDefaultOptions); }

std::string take(char* text) {
  std::string copy = text;
  check(api.AllocatorFree(plain_allocator(), text));
  return copy;
}

}  // namespace

Session::Session(std::shared_ptr<Environment> environment, ModelBytes model,
                 SessionSettings settings)
    : parts_(std::make_unique<Parts>()) {
  parts_->environment = std::move(environment);
  parts_->model = std::move(model);
  parts_->settings = std::move(settings);
  if (!parts_->settings.on_demand) {
    parts_->build();
  } else if (std::holds_alternative<std::string_view>(parts_->model)) {
    throw Error("a session that is made on demand needs a path or a blob");
  }
}

void Session::close() {
  const process::NoFork no_fork;
  parts_.reset();
}

void Session::Parts::build() {
  const process::NoFork no_fork;
  // Constants are folded on this thread, and the process's first session would leave it changed.
  const Denormals denormals(flushes_denormals(settings));
  if (!settings.threads && !settings.weights.empty() && (pool_permit = permit_for_pool())) {
    settings.threads = environment->threads;
  }
  auto* path = std::get_if<std::string>(&model);
  auto* blob = std::get_if<std::shared_ptr<Blob>>(&model);
  const auto bytes = path ? "" : blob ? (*blob)->bytes() : std::get<std::string_view>(model);
  auto options = make_options(settings);
  add_tuned_ops(options.get(), bytes);
  if (settings.threads > 1) crew.staff(options.get());
  ops.add(settings.nodes, settings.gpu_stream != 0, options.get());
  weights = lend_weights(settings.weights, options.get());
  const OrtEnv* env = environment->handle;
  auto* packs = settings.packs ? settings.packs->handle.get() : nullptr;
  try {
    if (path) {
      session = make(api.ReleaseSession, api.CreateSessionWithPrepackedWeightsContainer, env,
                     path->c_str(), options.get(), packs);
    } else {
      session = make(api.ReleaseSession, api.CreateSessionFromArrayWithPrepackedWeightsContainer,
                     env, bytes.data(), bytes.size(), options.get(), packs);
    }
  } catch (const Error&) {
    if (!ops.failure) throw;
  }
  if (ops.failure) throw *ops.failure;
  if (blob) (*blob)->page_out();
  for (const Weight& weight : settings.weights) {
    if (weight.packed) weight.blob->page_out();
  }
  built.store(true, std::memory_order_release);
}

bool Session::ready() const {
  if (!parts_) return false;
  if (parts_->built.load(std::memory_order_acquire)) return true;
  if (++parts_->demands != kDemands) return false;
  try {
    parts_->builder = std::jthread([parts = parts_.get()] {
      const process::Busy busy;
      try {
        parts->build();
      } catch (const std::exception&) {
        // Short of memory, so the model goes on with the session that it has.
        parts->failed = true;
      }
    });
  } catch (const std::system_error&) {
    parts_->demands = 0;  // There may be a thread to spare later.
  }
  return false;
}

bool Session::wait_until_ready(const std::atomic<bool>& stop) const {
  while (!ready()) {
    // With no demands, the system has just refused a thread.
    if (!parts_ || parts_->failed || parts_->demands == 0 || stop) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

OrtSession* Session::handle() const {
  return parts_ && parts_->built ? parts_->session.get() : throw Error("the session is not open");
}

OrtSession* Session::handle_to_run() const {
  OrtSession* session = handle();
  parts_->crew.start();
  return session;
}

const std::set<std::string>& Session::inferred() const {
  handle();
  return parts_->ops.inferred;
}

std::vector<bool> Session::outputs_on_gpu() const {
  std::vector<const OrtMemoryInfo*> places(get<size_t>(api.SessionGetOutputCount, handle()));
  check(api.SessionGetMemoryInfoForOutputs(handle(), places.data(), places.size()));
  std::vector<bool> on_gpu;
  for (const OrtMemoryInfo* place : places) {
    int kind = 0;
    api.MemoryInfoGetDeviceType(place, &kind);
    on_gpu.push_back(kind == kGpu);
  }
  return on_gpu;
}

bool Session::denormals_are_zero() const { return flushes_denormals(parts_->settings); }

bool Session::needs_gil() const {
  return std::ranges::any_of(parts_->settings.nodes, [](auto& node) { return node->needs_gil(); });
}

std::vector<std::pair<std::string, Type>> Session::describe(Side side) const {
  auto pick = [side](auto inputs, auto defaults, auto outputs) {
    return side == Side::inputs ? inputs : side == Side::defaults ? defaults : outputs;
  };
  auto count = pick(api.SessionGetInputCount, api.SessionGetOverridableInitializerCount,
                    api.SessionGetOutputCount);
  auto name = pick(api.SessionGetInputName, api.SessionGetOverridableInitializerName,
                   api.SessionGetOutputName);
  auto type = pick(api.SessionGetInputTypeInfo, api.SessionGetOverridableInitializerTypeInfo,
                   api.SessionGetOutputTypeInfo);
  std::vector<std::pair<std::string, Type>> values;
  for (size_t i = 0, end = get<size_t>(count, handle()); i < end; ++i) {
    values.emplace_back(take(get<char*>(name, handle(), i, plain_allocator())),
                        read_type(make(api.ReleaseTypeInfo, type, handle(), i).get()));
  }
  return values;
}

Metadata Session::metadata() const {
  auto owned = make(api.ReleaseModelMetadata, api.SessionGetModelMetadata, handle());
  OrtAllocator* allocator = plain_allocator();
  Metadata metadata{.version = get<int64_t>(api.ModelMetadataGetVersion, owned.get())};
  for (auto text : {api.ModelMetadataGetProducerName, api.ModelMetadataGetGraphName,
                    api.ModelMetadataGetGraphDescription, api.ModelMetadataGetDomain,
                    api.ModelMetadataGetDescription}) {
    metadata.texts.push_back(take(get<char*>(text, owned.get(), allocator)));
  }
  char** keys = nullptr;
  auto count =
      get<int64_t>(api.ModelMetadataGetCustomMetadataMapKeys, owned.get(), allocator, &keys);
  for (char* owned_key : std::span(keys, count)) {
    const std::string key = take(owned_key);
    metadata.pairs[key] = take(
        get<char*>(api.ModelMetadataLookupCustomMetadataMap, owned.get(), allocator, key.c_str()));
  }
  if (keys) check(api.AllocatorFree(allocator, keys));
  return metadata;
}

}  // namespace opstage::ort
