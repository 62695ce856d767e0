// What Python holds of an executor and of its requests. The GIL guards both.
#pragma once

#include "bindings/python.hpp"
#include "schedule/executor.hpp"

namespace opstage {

struct Front {
  std::shared_ptr<Executor> executor;
  size_t max_queue, priority;
  nb::object version;
  std::vector<nb::object> input_names, output_names;
  nb::dict input_indices, output_indices;
  nb::object on_doubt = nb::none(), find_deadline = nb::none();
  bool direct = true;
  size_t outstanding = 0, watches = 0;  // Those that have not been delivered.
};

struct SequenceHandle {
  Sequence& idle() const {
    return sequence && !busy ? *sequence : throw Error("the sequence is closed, or in a step");
  }
  std::shared_ptr<Sequence> sequence;
  bool busy = false;  // One of its steps has not been delivered.
  nb::object on_idle = nb::none();
};

void bind_sequences(nb::module_& module, nb::class_<Front>& front);
// Adds the methods that make and submit requests.
void bind_requests(nb::module_& module, nb::class_<Front>& front);

}  // namespace opstage
