#pragma once

#include "schedule/job.hpp"
#include "schedule/sequence.hpp"

namespace opstage {

// Makes and moves sequences' state for one run, in the memory of the model's device. On a GPU its
// copies are queued on the run's stream. Only the run's thread may use it.
class Carrier {
 public:
  // The place in a tensor where a box starts: at a row, and at a place along its length.
  struct Corner {
    int64_t row = 0, place = 0;
  };

  explicit Carrier(Job& job);

  Value allocate(int type, Shape shape, bool zeros) const;
  void copy(const Carry& carry, const Shape& box, const Value& to, Corner at, const Value& from,
            Corner source) const;
  // Each gives the value itself, if it is there already.
  Value to_device(const Value& value) const;
  Value to_host(const Value& value) const;
  // Waits for the copies so far.
  void finish() const;

  Gpu* const gpu;

 private:
  void move(void* to, const void* from, size_t size) const;

  Job& job_;
};

}  // namespace opstage
