#pragma once

#include <map>
#include <optional>

#include "base/library.hpp"
#include "ops/node.hpp"
#include "ort/custom_op.hpp"
#include "ort/environment.hpp"
#include "ort/types.hpp"

namespace opstage::ort {

using Entries = std::map<std::string, std::string>;

struct SessionSettings {
  int threads = 1;  // Zero for the shared pool.
  int optimization = 0;
  Entries config;
  std::vector<std::pair<std::string, Entries>> providers;
  bool plan_memory = false;
  std::optional<std::string> save_to;
  std::vector<std::shared_ptr<Node>> nodes;
  std::vector<std::shared_ptr<Library>> libraries;  // Those with a RegisterCustomOps.
  uintptr_t gpu_stream = 0;  // Where the CUDA provider runs, if that is among the providers.
};

struct Metadata {
  Entries pairs;
  std::vector<std::string> texts;
  int64_t version = 0;
};

// Any number of threads may run one at once, until it is closed.
class Session {
 public:
  enum class Side { inputs, defaults, outputs };

  // `model` is a path, or else the model's bytes.
  Session(std::shared_ptr<Environment> environment, std::string_view model, bool is_path,
          SessionSettings settings);

  OrtSession* handle() const;
  std::vector<std::pair<std::string, Type>> describe(Side side) const;
  Metadata metadata() const;
  // For each output, whether the graph makes it on the GPU.
  std::vector<bool> outputs_on_gpu() const;
  bool needs_gil() const;
  bool denormals_are_zero() const;
  void close() { parts_.reset(); }

 private:
  struct Parts {  // Destroyed from the bottom up.
    std::shared_ptr<Environment> environment;
    SessionSettings settings;
    CustomOps ops;
    Owned<OrtSession> session{nullptr, nullptr};
  };
  std::unique_ptr<Parts> parts_;
};

}  // namespace opstage::ort
