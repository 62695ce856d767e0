// A simulated libcuda.so.1, with two GPUs. Each stream is a thread that lags behind the host.
//
// The host cannot touch a device address: that is a segfault. A kernel is a host function, and gets
// at memory through `simulated_memory`. Misuse is noted, for `simulated_faults` to hand over.
#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

enum { kOk, kInvalidValue, kNoMemory, kNoDevice = 100, kNoContext = 201, kBadHandle = 400 };
constexpr int kIllegalAddress = 700, kNotPermitted = 800, kNotSupported = 801;
constexpr size_t kAddresses = size_t(1) << 36;

using Lock = std::unique_lock<std::mutex>;
using Reached = std::shared_ptr<bool>;

struct Stream {
  int gpu;
  std::deque<std::function<void(Lock&)>> queue;  // Its front is what runs.
  bool destroyed = false;
};
struct Event {
  Reached reached = std::make_shared<bool>(true);
  bool blocking;
};

struct State {
  std::mutex mutex;
  std::condition_variable changed;
  std::set<Stream*> streams;
  std::set<Event*> events;
  std::map<uintptr_t, std::vector<char>> blocks;
  const uintptr_t first = uintptr_t(
      mmap(nullptr, kAddresses, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  uintptr_t next = first;  // No address is given twice.
  size_t capacity = size_t(1) << 30;
  std::string faults;
  int sticky = kOk;
  long refused = 0;
}& state = *new State;

thread_local std::vector<int> contexts;
thread_local bool in_host_function = false, kernel_crashed = false;

int fault(const std::string& what, int result) {
  state.faults += what + "\n";
  return result;
}

int gpu_count() {
  return getenv("CUDA_VISIBLE_DEVICES") && !*getenv("CUDA_VISIBLE_DEVICES") ? 0 : 2;
}

template <class Body>
int in_context(const std::string& name, Body body) {
  Lock lock(state.mutex);
  if (in_host_function) return fault(name + " inside a host function", kNotPermitted);
  if (contexts.empty()) return fault(name + " with no context", kNoContext);
  const int result = state.sticky ? kOk : body(lock);
  state.refused += state.sticky != kOk;
  return state.sticky ? state.sticky : result;
}

template <class Body>
int on_stream(const std::string& name, Stream* stream, Body body) {
  return in_context(name, [&](Lock& lock) -> int {
    if (!state.streams.count(stream)) return fault(name + " on no stream", kBadHandle);
    if (stream->gpu != contexts.back()) return fault(name + " in another context", kBadHandle);
    return body(lock);
  });
}

int enqueue(const char* name, Stream* stream, std::function<void(Lock&)> work) {
  return on_stream(name, stream, [&](Lock&) {
    stream->queue.push_back(std::move(work));
    state.changed.notify_all();
    return kOk;
  });
}

template <class Ready>
int await(Lock& lock, Ready ready) {
  state.changed.wait(lock, [&] { return state.sticky || ready(); });
  return kOk;
}

void serve(Stream* stream) {
  Lock lock(state.mutex);
  for (;;) {
    state.changed.wait(lock, [&] { return stream->destroyed || !stream->queue.empty(); });
    if (stream->queue.empty()) return delete stream;
    lock.unlock();
    usleep(100);
    lock.lock();
    if (!state.sticky) stream->queue.front()(lock);
    stream->queue.pop_front();
    state.changed.notify_all();
  }
}

// A host address stands for itself. Null if a device address is in no block.
char* storage(uintptr_t address, size_t size) {
  if (address - state.first >= kAddresses) return reinterpret_cast<char*>(address);
  auto block = state.blocks.upper_bound(address);
  if (block != state.blocks.begin()) {
    auto& [start, bytes] = *--block;
    if (address + size <= start + bytes.size()) return bytes.data() + (address - start);
  }
  fault("use after free, or out of bounds", 0);
  return nullptr;
}

void copy(uintptr_t to, uintptr_t from, size_t size) {
  char *target = storage(to, size), *source = storage(from, size);
  if (target && source && size) memcpy(target, source, size);
}

size_t bytes_in_use() {
  size_t sum = 0;
  for (auto& [_, bytes] : state.blocks) sum += bytes.size();
  return sum;
}

}  // namespace

extern "C" {

int cuInit(unsigned) { return gpu_count() ? kOk : kNoDevice; }
int cuDeviceGetCount(int* count) { return *count = gpu_count(), kOk; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, kOk; }
int cuDevicePrimaryCtxRetain(intptr_t* context, int gpu) { return *context = gpu + 1, kOk; }
int cuCtxPushCurrent_v2(intptr_t context) { return contexts.push_back(int(context - 1)), kOk; }
int cuCtxGetCurrent(intptr_t* context) {
  return *context = contexts.empty() ? 0 : contexts.back() + 1, kOk;
}
int cuCtxSetCurrent(intptr_t context) {
  if (!contexts.empty()) contexts.pop_back();
  return context ? cuCtxPushCurrent_v2(context) : kOk;
}
int cuCtxPopCurrent_v2(intptr_t* context) {
  Lock lock(state.mutex);
  if (contexts.empty()) return fault("cuCtxPopCurrent with no context", kNoContext);
  cuCtxGetCurrent(context);
  return contexts.pop_back(), kOk;
}

int cuGetErrorName(int result, const char** name) {
  *name = result == kIllegalAddress ? "CUDA_ERROR_ILLEGAL_ADDRESS" : nullptr;
  return *name ? kOk : kInvalidValue;
}
int cuGetErrorString(int, const char** text) { return *text = "simulated", kOk; }

int cuCtxSynchronize() {
  return in_context(__func__, [](Lock& lock) {
    auto left = std::make_shared<size_t>(state.streams.size());
    for (Stream* stream : state.streams) {
      stream->queue.empty() ? void(--*left) : stream->queue.push_back([left](Lock&) { --*left; });
    }
    return await(lock, [&] { return *left == 0; });
  });
}

int cuStreamCreate(Stream** made, unsigned) {
  return in_context(__func__, [&](Lock&) {
    state.streams.insert(*made = new Stream{contexts.back()});
    std::thread(serve, *made).detach();
    return kOk;
  });
}

int cuStreamSynchronize(Stream* stream) {
  if (!stream) return in_context(__func__, [](Lock&) { return kOk; });  // The legacy one is idle.
  return on_stream(__func__, stream,
                   [&](Lock& lock) { return await(lock, [&] { return stream->queue.empty(); }); });
}

int cuStreamDestroy_v2(Stream* stream) {
  return on_stream(__func__, stream, [&](Lock&) {
    if (!stream->queue.empty()) fault("a busy stream was destroyed", 0);
    state.streams.erase(stream);
    stream->destroyed = true;
    state.changed.notify_all();
    return kOk;
  });
}

int cuEventCreate(Event** made, unsigned flags) {
  return in_context(__func__, [&](Lock&) {
    state.events.insert(*made = new Event);
    return (*made)->blocking = flags & 1, kOk;
  });
}

int cuEventDestroy_v2(Event* event) {
  return in_context(__func__, [&](Lock&) -> int {
    if (!state.events.erase(event)) return fault("cuEventDestroy of no event", kBadHandle);
    return delete event, kOk;
  });
}

int cuEventRecord(Event* event, Stream* stream) {
  event->reached = std::make_shared<bool>(false);
  return enqueue(__func__, stream, [reached = event->reached](Lock&) { *reached = true; });
}

int cuEventSynchronize(Event* event) {
  return in_context(__func__, [&](Lock& lock) {
    if (!event->blocking) fault("cuEventSynchronize would spin", 0);
    return await(lock, [&] { return *event->reached; });
  });
}

int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  return enqueue(__func__, stream,
                 [reached = event->reached](Lock& lock) { await(lock, [&] { return *reached; }); });
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  return in_context(__func__, [&](Lock&) {
    *total = state.capacity;
    return *free = *total - std::min(*total, bytes_in_use()), kOk;
  });
}

int cuMemAlloc_v2(uintptr_t* address, size_t size) {
  return in_context(__func__, [&](Lock&) -> int {
    if (size == 0) return fault("cuMemAlloc of nothing", kInvalidValue);
    if (size > state.capacity || size + bytes_in_use() > state.capacity) return kNoMemory;
    *address = std::exchange(state.next, state.next + (size / 256 + 2) * 256);
    state.blocks[*address].assign(size, char(0xcd));
    return kOk;
  });
}

// It waits for nothing, which the real one is also allowed to do.
int cuMemFree_v2(uintptr_t address) {
  return in_context(__func__, [&](Lock&) -> int {
    return state.blocks.erase(address) ? kOk : fault("cuMemFree of no block", kInvalidValue);
  });
}

// On the legacy stream, which waits for no stream here: all of them are non-blocking.
int cuMemcpy(uintptr_t to, uintptr_t from, size_t size) {
  return in_context(__func__, [&](Lock&) { return copy(to, from, size), kOk; });
}

// It reads even the host's memory as late as it can.
int cuMemcpyAsync(uintptr_t to, uintptr_t from, size_t size, Stream* stream) {
  return enqueue(__func__, stream, [=](Lock&) { copy(to, from, size); });
}

int cuMemsetD8Async(uintptr_t to, unsigned char byte, size_t size, Stream* stream) {
  return enqueue(__func__, stream, [=](Lock&) {
    if (char* target = storage(to, size)) memset(target, byte, size);
  });
}

int cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
  return enqueue(__func__, stream, [=](Lock& lock) {
    lock.unlock();
    in_host_function = true;
    function(data);
    lock.lock();
    if (kernel_crashed) state.sticky = kIllegalAddress;
  });
}

// Null, and a fault, if it is not in a block. An address of the host's ruins the context.
void* simulated_memory(uintptr_t address, size_t size) {
  Lock lock(state.mutex);
  if (address - state.first < kAddresses) return storage(address, size);
  kernel_crashed = true;
  return nullptr;
}

const char* simulated_faults() {
  static std::string taken;
  Lock lock(state.mutex);
  return (taken = std::exchange(state.faults, "")).c_str();
}

int simulated_fault(const char* missing) {
  Lock lock(state.mutex);
  return fault(missing + std::string(" is not simulated"), kNotSupported);
}

size_t simulated_bytes_in_use() {
  Lock lock(state.mutex);
  return bytes_in_use();
}

// Sets how many bytes the GPUs have between them, and gives what that was.
size_t simulated_capacity(size_t bytes) {
  Lock lock(state.mutex);
  return std::exchange(state.capacity, bytes);
}

// How many streams, events and blocks exist, and how many calls met a ruined context.
void simulated_counts(long* counts) {
  Lock lock(state.mutex);
  counts[0] = state.streams.size(), counts[1] = state.events.size();
  counts[2] = state.blocks.size(), counts[3] = state.refused;
}
}
