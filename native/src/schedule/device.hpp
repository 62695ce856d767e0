#pragma once

#include "base/pool.hpp"
#include "base/process.hpp"
#include "cuda/gpu.hpp"
#include "schedule/reports.hpp"

namespace opstage {

// What all the models of a runtime run on. Any thread may use any of it.
struct Device {
  Device(std::shared_ptr<Backend> backend, bool spin, int eventfd)
      : backend(std::move(backend)),
        gpu(this->backend->gpu()),
        pool(process::make<Pool>(spin)),
        reports(eventfd) {}

  const std::shared_ptr<Backend> backend;
  Gpu* const gpu;
  const std::shared_ptr<Pool> pool;
  Reports reports;
  // The bytes that open sequences may come to hold.
  const std::shared_ptr<std::atomic<size_t>> claimed = std::make_shared<std::atomic<size_t>>(0);
};

}  // namespace opstage
