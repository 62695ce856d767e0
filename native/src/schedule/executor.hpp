#pragma once

#include <shared_mutex>

#include "schedule/batcher.hpp"
#include "schedule/scheduler.hpp"
#include "schedule/sequencer.hpp"

namespace opstage {

// One model version's graph, streams and memory. Any thread may call any method, but the last
// three only once it is joined.
class Executor : public std::enable_shared_from_this<Executor> {
 public:
  struct Settings {
    size_t memory_limit, max_concurrency;
    bool bind_streams;
    std::unique_ptr<Brake> (*new_brake)();
  };

  Executor(std::shared_ptr<Scheduler> scheduler, std::shared_ptr<Allocator> allocator,
           Identity identity, Settings settings);

  // These four come before any request. The first main stream is made when first asked for.
  const Stream& first_stream();
  void start(std::unique_ptr<const Graph> graph);
  void batch(Layout layout, int64_t max_size, bool proved);
  // After this, only steps are joined.
  void carry(StatePlan plan);

  const Graph& graph() const { return *graph_; }
  Batcher* batcher() const { return batcher_.get(); }
  Sequencer* sequencer() const { return sequencer_.get(); }
  // Sets what the policy needs to know of a request. False if it does not fit the batch's layout.
  bool measure(const Arguments& request, Ticket& ticket) const;

  // Runs the job on this thread, and throws if it fails.
  void run(Job& job);
  void run_graph(Job& job, Arguments& arguments);
  Lane& new_lane();

  // Null if the key is empty or the back end refuses.
  Stream* attached_stream(std::string_view key);
  Stream* find_attached(std::string_view key);

  std::shared_ptr<Block> allocate(size_t size, const Stream& stream, bool on_gpu);
  Account& account() const { return *host_account_; }
  MemoryStats memory_stats() const;
  size_t room(size_t free_on_host) const;

  // Refuses further requests, and blocks until it has none.
  void join();
  std::vector<std::shared_ptr<Stream>> attached_streams();
  std::vector<std::shared_ptr<Stream>> main_streams();
  void release_memory();

  const std::shared_ptr<Scheduler> scheduler;
  const std::shared_ptr<Device> device;
  const Identity identity;
  Client client;

 private:
  void run_and_wait(Job& job, Arguments& arguments);
  std::shared_ptr<Stream> create_stream(std::optional<std::string> key);

  const Settings settings_;
  std::unique_ptr<const Graph> graph_;
  std::unique_ptr<Batcher> batcher_;
  std::unique_ptr<Sequencer> sequencer_;
  std::shared_ptr<Account> account_;
  std::shared_ptr<Account> host_account_;   // The same, except beside a GPU.
  const std::weak_ptr<Account> remaining_;  // The account, for as long as any block is held.

  std::mutex creating_;        // Held across the back end's calls.
  std::shared_mutex streams_;  // Never so.
  std::deque<Lane> lanes_;
  std::map<std::string, std::shared_ptr<Stream>, std::less<>> attached_;
};

}  // namespace opstage
