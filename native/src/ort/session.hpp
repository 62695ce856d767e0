#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <thread>
#include <variant>

#include "base/library.hpp"
#include "ops/node.hpp"
#include "ort/crew.hpp"
#include "ort/custom_op.hpp"
#include "ort/environment.hpp"
#include "ort/types.hpp"
#include "ort/weights.hpp"

namespace opstage::ort {

using Entries = std::map<std::string, std::string>;

struct SessionSettings {
  int threads = 1;  // Zero for as many as the shared pool has, in that or in a pool of its own.
  int optimization = 0;
  Entries config;
  std::vector<std::pair<std::string, Entries>> providers;
  bool plan_memory = false;
  std::optional<std::string> save_to;
  std::vector<std::shared_ptr<Node>> nodes;
  std::vector<std::shared_ptr<Library>> libraries;  // Those with a RegisterCustomOps.
  uintptr_t gpu_stream = 0;  // Where the CUDA provider runs, if that is among the providers.
  std::vector<Weight> weights;
  std::shared_ptr<Packs> packs;
  bool on_demand = false;  // Not made until `ready` has been asked a few times.
};

// A path, bytes that last until the constructor returns, or a blob.
using ModelBytes = std::variant<std::string, std::string_view, std::shared_ptr<Blob>>;

struct Metadata {
  Entries pairs;
  std::vector<std::string> texts;
  int64_t version = 0;
};

// Any number of threads may run one at once, until it is closed.
class Session {
 public:
  enum class Side { inputs, defaults, outputs };

  Session(std::shared_ptr<Environment> environment, ModelBytes model, SessionSettings settings);

  // Whether it can run. One that is on demand is made by a thread of its own, and never if that
  // fails.
  bool ready() const;
  // The same, once it has been made or has failed to be, or `stop` is set.
  bool wait_until_ready(const std::atomic<bool>& stop) const;
  const std::vector<std::shared_ptr<Node>>& nodes() const { return parts_->settings.nodes; }
  OrtSession* handle() const;
  // As `handle`, with the threads of its own pool started.
  OrtSession* handle_to_run() const;
  std::vector<std::pair<std::string, Type>> describe(Side side) const;
  Metadata metadata() const;
  // For each output, whether the graph makes it on the GPU.
  std::vector<bool> outputs_on_gpu() const;
  // What its nodes have said of their shapes.
  const std::set<std::string>& inferred() const;
  bool needs_gil() const;
  bool denormals_are_zero() const;
  void close();

 private:
  struct Parts {  // Destroyed from the bottom up.
    void build();

    std::shared_ptr<Environment> environment;
    ModelBytes model;
    SessionSettings settings;
    std::shared_ptr<void> pool_permit;
    Crew crew;
    CustomOps ops;
    std::vector<Owned<OrtValue>> weights;
    Owned<OrtSession> session{nullptr, nullptr};
    std::atomic<bool> built{false}, failed{false};
    std::atomic<uint64_t> demands{0};
    std::jthread builder;
  };
  std::unique_ptr<Parts> parts_;
};

}  // namespace opstage::ort
