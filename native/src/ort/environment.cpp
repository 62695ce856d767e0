#include "ort/environment.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <mutex>
#include <set>

#include "base/error.hpp"
#include "ort/allocator.hpp"
#include "ort/crew.hpp"
#include "ort/prose.hpp"

namespace opstage::ort {

Api api;
const OrtApiBase* api_base = nullptr;

namespace {

struct Shared {
  std::mutex mutex;
  OrtEnv* handle = nullptr;
  int threads = 0;
  size_t references = 0;
  unsigned born = 0;
  std::set<int> gpus;
} shared;

[[maybe_unused]] const int fork_safe = pthread_atfork(
    [] { shared.mutex.lock(); }, [] { shared.mutex.unlock(); }, [] { shared.mutex.unlock(); });

void open_library(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  void* entry = library ? dlsym(library, "OrtGetApiBase") : nullptr;
  if (!entry) throw Error(dlerror());
  const OrtApiBase* base = reinterpret_cast<const OrtApiBase* (*)()>(entry)();
  auto table = static_cast<void* const*>(base->GetApi(kApiVersion));
  if (!table) {
    throw Error(std::string("version ") + base->GetVersionString() +
                " is too old; install 1.24 or later");
  }
#define OPSTAGE_FIND(index, name, result, arguments) \
  api.name = reinterpret_cast<decltype(api.name)>(table[index]);
  OPSTAGE_ORT_SLOTS(OPSTAGE_FIND)
#undef OPSTAGE_FIND
  api_base = base;
}

void create(int threads) {
  auto pools = make(api.ReleaseThreadingOptions, api.CreateThreadingOptions);
  check(api.SetGlobalIntraOpNumThreads(pools.get(), threads));
  check(api.SetGlobalInterOpNumThreads(pools.get(), 1));
  // A shared pool cannot be told that a run has ended, and would spin on for some 50 ms.
  check(api.SetGlobalSpinControl(pools.get(), 0));
  Crew crew;
  crew.staff(pools.get());
  // Every failure reaches its caller, so none needs logging as well.
  auto created =
      make(api.ReleaseEnv, api.CreateEnvWithGlobalThreadPools, kFatal, "opstage", pools.get());
  check(api.RegisterAllocator(created.get(), &host_allocator()));
  if (!crew.start()) {
    throw Error("the system refuses to start " + std::to_string(threads) +
                " threads; give open_runtime a smaller threads=");
  }
  shared.handle = created.release();
  // If another library has made the process's environment, we get that one, and no pool.
  shared.threads = crew.wanted() ? threads : 1;
  shared.gpus.clear();
  shared.born = process::generation();
}

}  // namespace

void check(OrtStatus* status) {
  if (!status) return;
  const Owned<OrtStatus> owned(status, api.ReleaseStatus);
  throw prose::Failure(api.GetErrorCode(status), api.GetErrorMessage(status));
}

Environment::Environment(const std::string& library, int wanted) {
  std::lock_guard lock(shared.mutex);
  if (!api_base) open_library(library);
  if (!shared.handle) create(wanted);
  ++shared.references;
  handle = shared.handle;
  threads = shared.born == process::generation() ? shared.threads : 0;
}

// References that a child inherits are leaked, so there the count never reaches zero.
Environment::~Environment() {
  std::lock_guard lock(shared.mutex);
  if (--shared.references == 0) api.ReleaseEnv(std::exchange(shared.handle, nullptr));
}

void Environment::serve_memory(int ordinal) const {
  std::lock_guard lock(shared.mutex);
  if (shared.gpus.contains(ordinal)) return;
  check(api.RegisterAllocator(handle, &gpu_allocator(ordinal)));
  shared.gpus.insert(ordinal);
}

std::vector<std::string> Environment::providers() const {
  char** names = nullptr;
  const int count = get<int>(api.GetAvailableProviders, &names);
  std::vector<std::string> providers(names, names + count);
  check(api.ReleaseAvailableProviders(names, count));
  return providers;
}

}  // namespace opstage::ort
