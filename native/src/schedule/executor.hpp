#pragma once

#include <shared_mutex>

#include "ort/session.hpp"
#include "schedule/device.hpp"

namespace opstage {

// One model version's sessions, streams and memory. Any thread may call any method, but the last
// three only once it is joined.
class Executor {
 public:
  struct Input {
    std::string name;
    int type;                    // Zero if it is no tensor.
    std::optional<Shape> shape;  // -1 for any size.
    bool optional;
    // Makes an empty sequence of this input's type, which the C interface cannot do by itself.
    std::shared_ptr<ort::Session> empty;
  };
  struct Graph {
    std::shared_ptr<ort::Session> wide, narrow;
    std::vector<Input> inputs;
    std::vector<std::string> outputs;
    std::vector<bool> outputs_on_gpu;  // Empty unless the device is one.
  };

  Executor(std::shared_ptr<Device> device, std::shared_ptr<Allocator> allocator, Identity identity,
           size_t memory_limit, bool bind_streams);

  // These two come before any job is submitted. The first main stream is made when first asked for.
  const Stream& first_stream();
  void start(Graph graph);
  const Graph& graph() const { return graph_; }
  bool needs_gil() const { return needs_gil_; }

  // Runs the job on this thread, and throws if it fails.
  void run(Job& job);
  Lane& new_lane();

  // Null if the key is empty or the back end refuses.
  Stream* attached_stream(std::string_view key);
  Stream* find_attached(std::string_view key);

  std::shared_ptr<Block> allocate(size_t size, const Stream& stream, bool on_gpu);
  MemoryStats memory_stats() const;

  // Refuses further jobs, and blocks until it has none.
  void join();
  std::vector<std::shared_ptr<Stream>> attached_streams();
  std::vector<std::shared_ptr<Stream>> main_streams();
  void release_memory();

  const std::shared_ptr<Device> device;
  const Identity identity;
  Tenant tenant;

 private:
  void run_and_wait(Job& job);
  void run_graph(Job& job);
  std::shared_ptr<Stream> create_stream(std::optional<std::string> key);

  const bool bind_streams_;
  Graph graph_;
  bool needs_gil_ = false, denormals_are_zero_ = false;
  std::shared_ptr<Account> account_;
  std::shared_ptr<Account> host_account_;   // The same, except beside a GPU.
  const std::weak_ptr<Account> remaining_;  // The account, for as long as any block is held.

  std::mutex creating_;        // Held across the back end's calls.
  std::shared_mutex streams_;  // Never so.
  std::deque<Lane> lanes_;
  std::map<std::string, std::shared_ptr<Stream>, std::less<>> attached_;
};

}  // namespace opstage
