// Sequences: how a model's state is declared, and what Python holds of one sequence.
#include "bindings/arrays.hpp"
#include "bindings/front.hpp"
#include "memory/tensors.hpp"

namespace opstage {
namespace {

using Axis = std::optional<size_t>;
using CarryTuple = std::tuple<size_t, size_t, Shape, Axis, Axis, bool>;

void carry(Front& front, const std::vector<CarryTuple>& carried, Axis mask, Axis positions,
           Axis later, std::vector<size_t> tokens,
           const std::vector<std::pair<Axis, bool>>& outputs, int64_t capacity, bool own_mask,
           std::optional<size_t> budget) {
  StatePlan plan{{},
                 mask,
                 positions,
                 later,
                 std::move(tokens),
                 {},
                 capacity,
                 own_mask,
                 budget.value_or(SIZE_MAX)};
  for (auto& [input, output, zeros, rows, length, in_place] : carried) {
    const int type = front.executor->graph().inputs.at(input).type;
    plan.carried.push_back({input, output, type, zeros, rows, length, in_place});
  }
  for (auto& [axis, steady] : outputs) plan.outputs.push_back({axis, steady});
  front.executor->carry(std::move(plan));
}

std::optional<SequenceHandle> open(Front& front, nb::list initial, int64_t position,
                                   size_t free_on_host) {
  std::vector<Value> values;
  std::vector<nb::object> keep;
  for (nb::handle array : initial) {
    values.push_back(array.is_none() ? Value() : deep_copy(to_value(array, keep)));
  }
  auto sequence = front.executor->sequencer()->open(std::move(values), position,
                                                    front.executor->room(free_on_host));
  return sequence ? std::optional(SequenceHandle{std::move(sequence)}) : std::nullopt;
}

nb::dict written(Front& front, SequenceHandle& handle) {
  const Sequencer& sequencer = *front.executor->sequencer();
  nb::dict values;
  auto copies = std::exchange(handle.idle().written, {});
  for (size_t i = 0; i < copies.size(); ++i) {
    Value& value = copies[i];
    if (value.kind == Value::Kind::none) continue;
    values[front.output_names[sequencer.plan.carried[i].output]] = to_python(std::move(value));
  }
  return values;
}

void trust_steps(Front& front, bool joins, bool pads, int joined_checks, int padded_checks) {
  Sequencer& sequencer = *front.executor->sequencer();
  sequencer.pads = joins && pads;
  sequencer.joined_checks = Sequencer::Checks(joined_checks);
  sequencer.padded_checks = Sequencer::Checks(padded_checks);
  front.executor->scheduler->set_joining(
      front.executor->client, joins ? Tenant::Joining::equal_lengths : Tenant::Joining::none);
}

}  // namespace

void bind_sequences(nb::module_& module, nb::class_<Front>& front) {
  nb::class_<SequenceHandle>(module, "Carried")
      .def_ro("busy", &SequenceHandle::busy)
      .def_rw("on_idle", &SequenceHandle::on_idle, "callback"_a.none())
      .def_prop_ro("company",
                   [](SequenceHandle& handle) {
                     return std::pair(handle.idle().company.padded, handle.idle().company.varied);
                   })
      .def("probe", [](SequenceHandle& handle, int64_t chunk) { handle.idle().probe = chunk; })
      .def("keep", [](SequenceHandle& handle, uint64_t answered) { handle.idle().keep(answered); })
      .def("close", [](SequenceHandle& handle) { handle.sequence.reset(); });

  front
      .def("carry", carry, "carried"_a, "mask"_a.none(), "positions"_a.none(), "later"_a.none(),
           "tokens"_a, "outputs"_a, "capacity"_a, "own_mask"_a, "budget"_a.none())
      .def("open_sequence", open)
      .def("written", written)
      .def("allow_chunks", [](Front& front) { front.executor->sequencer()->chunks = true; })
      .def("trust_steps", trust_steps);
}

}  // namespace opstage
