#include "schedule/sequencer.hpp"

#include <numeric>

#include "memory/tensors.hpp"

namespace opstage {
namespace {

const Shape& shape_of(const Value& value, const Carry& carry) {
  return value.kind == Value::Kind::none ? carry.zeros : value.shape;
}

size_t bytes_at(const Carry& carry, Shape shape, int64_t length) {
  shape[*carry.length] = length;
  return byte_size(carry.type, shape);
}

Error bad_step(const std::string& message) { return Error(message, Error::Kind::input); }

}  // namespace

Sequencer::Sequencer(StatePlan given, std::optional<Layout> layout, size_t inputs)
    : plan(std::move(given)),
      layout(std::move(layout)),
      supplied(inputs),
      carry_of(plan.outputs.size()),
      habits(plan.carried.size()) {
  for (size_t i = 0; i < plan.carried.size(); ++i) {
    const Carry& carry = plan.carried[i];
    supplied.at(carry.input) = true, carry_of.at(carry.output) = i, in_place |= carry.in_place;
  }
  for (const auto& input : {plan.mask, plan.positions, plan.later}) {
    if (input) supplied.at(*input) = true;
  }
}

std::shared_ptr<Sequence> Sequencer::open(std::vector<Value> initial, int64_t position,
                                          size_t runtime_room) {
  const size_t bytes = std::max(bytes_for(initial), claims->largest.load());
  if (bytes > plan.budget) {
    throw Error("a sequence's state may take " + std::to_string(bytes) + " bytes, and all state " +
                    "must fit in half of memory_limit; raise that, or lower capacity",
                Error::Kind::memory);
  }
  // A model's first sequence has nobody to wait for, and may never grow to its capacity.
  if (claims->open && *claims->of_all + bytes > runtime_room / 2) return nullptr;
  auto sequence = std::make_shared<Sequence>(claims);
  if (!raise_claim(*sequence, bytes)) return nullptr;
  sequence->kept = {std::move(initial), position};
  sequence->cache.resize(in_place ? plan.carried.size() : 0);
  return sequence;
}

// Without a capacity, the state before the last step is held until the next one begins.
size_t Sequencer::bytes_for(const std::vector<Value>& values) const {
  size_t total = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const Carry& carry = plan.carried[i];
    const Shape& shape = shape_of(values[i], carry);
    total += carry.length ? bytes_at(carry, shape, std::max(shape[*carry.length], plan.capacity))
                          : byte_size(carry.type, shape);
  }
  return plan.capacity ? total : 2 * total;
}

bool Sequencer::raise_claim(Sequence& sequence, size_t bytes) {
  if (bytes <= sequence.claim) return true;
  const size_t more = bytes - sequence.claim;
  size_t before = claims->bytes;
  do {
    if (more > plan.budget - before) return false;
  } while (!claims->bytes.compare_exchange_weak(before, before + more));
  sequence.claim = bytes, *claims->of_all += more;
  return true;
}

void Sequencer::claim(Sequence& sequence, const std::vector<Value>& values) {
  const size_t bytes = bytes_for(values);
  if (bytes <= sequence.claim) return;
  // State that a first step sets is likely to be as large in the next sequence.
  if (sequence.steps == 0 && bytes <= plan.budget) claims->largest = bytes;
  if (raise_claim(sequence, bytes)) return;
  throw Error("this step would take its sequence's state to " + std::to_string(bytes) +
                  " bytes, and all state must fit in half of memory_limit",
              Error::Kind::memory);
}

void Sequencer::measure(Request& step) const {
  Sequence& sequence = *step.sequence;
  step.size = 1, step.key = 0;
  if (layout && !layout->measure(step, step)) throw bad_step("its inputs disagree on a dimension");
  for (const auto& [index, value] : step.inputs) {
    const auto axis = layout ? layout->inputs[index].rows : std::nullopt;
    if (!layout && value.kind == Value::Kind::tensor) step.size += element_count(value.shape);
    if (axis && (*axis >= value.shape.size() || value.shape[*axis] != 1)) {
      throw bad_step("a step has one row, and this one has an input of shape " +
                     spell(value.shape) + "; open a sequence for each row");
    }
  }
  sequence.tokens = sequence.done = 0;
  for (size_t index : plan.tokens) {
    const Shape& shape = std::ranges::find(step.inputs, index, &Input::index)->value.shape;
    if (shape[0] != 1 || shape[1] == 0 || (sequence.tokens && sequence.tokens != shape[1])) {
      throw bad_step("a step has one row, and as many tokens in each input, at least one; this " +
                     ("one has an input of shape " + spell(shape)));
    }
    sequence.tokens = shape[1];
  }
  const int64_t position = sequence.kept.position;
  if (plan.capacity && sequence.tokens > plan.capacity - position) {
    throw bad_step("the sequence holds " + std::to_string(position) + " tokens, and " +
                   std::to_string(sequence.tokens) + " more would pass its capacity of " +
                   std::to_string(plan.capacity) + "; open a new sequence, or raise capacity");
  }
  auto for_each_token = [&](const Output& output) {
    return carry_of[output.index] || plan.outputs[output.index].tokens;
  };
  sequence.chunked = (sequence.probe || (sequence.tokens > kChunk && chunks)) && is_steady(step) &&
                     std::ranges::all_of(step.outputs, for_each_token);
  step.counted = !sequence.probe;
  if (sequence.chunked) step.size = std::max<int64_t>(step.size / sequence.tokens, 1) * kChunk;
  // GroupQueryAttention takes several tokens after a past only in a batch of one.
  step.key = step.key && !sequence.chunked && !(in_place && sequence.tokens > 1) ? key_of(step) : 0;
  step.rows = 1, step.peers = claims->open;
  step.convoy = step.key && sequence.tokens == 1 && pads && claims->open > 1 && is_steady(step);
}

bool Sequencer::is_steady(const Request& step) const {
  return std::ranges::all_of(step.outputs, [&](const Output& output) {
    return carry_of[output.index] || plan.outputs[output.index].steady;
  });
}

uint64_t Sequencer::key_of(const Request& step) const {
  const Sequence::State& state = step.sequence->kept;
  uint64_t key = step.key;
  auto add = [&](uint64_t number) { key = (std::rotl(key, 23) ^ number) * 0x9E3779B97F4A7C15; };
  bool padded = plan.mask && pads && is_steady(step);
  for (size_t i = 0; i < plan.carried.size(); ++i) {
    const Carry& carry = plan.carried[i];
    if (carry.in_place) continue;
    const Shape& shape = shape_of(state.values[i], carry);
    const bool grows = habits[i].grows;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const bool follows = grows && axis == carry.length && shape[axis] == state.position;
      if (grows && axis == carry.length && !follows) padded = false;
      add(follows && plan.mask ? -1 : shape[axis]);
    }
  }
  if (plan.mask && !padded) add(state.position);
  if (plan.later) add(state.position > 0);
  return key | 1;
}

// One position is spare, since the engine may read a little past what it uses.
Shape Sequencer::cache_shape(const Carry& carry) const {
  const size_t page = Pages::page_size();
  size_t unit = 1;  // The same for all, since a node's keys and values must be as long.
  for (const Carry& each : plan.carried) {
    if (each.in_place) unit = std::max(unit, page / std::gcd(page, bytes_at(each, each.zeros, 1)));
  }
  Shape shape = carry.zeros;
  shape[*carry.length] = round_up(plan.capacity + 1, unit);
  return shape;
}

size_t Sequencer::cache_bytes(int64_t positions) const {
  size_t total = 0;
  for (const Carry& carry : plan.carried) {
    if (carry.in_place) total += bytes_at(carry, carry.zeros, positions);
  }
  return total;
}

Value Sequencer::read(const Sequence& sequence, size_t index, bool only_written,
                      const Carrier& carrier) const {
  const Carry& carry = plan.carried[index];
  const Value &before = sequence.kept.values[index], &after = sequence.next.values.at(index);
  if (!carry.in_place && only_written && after.data == before.data) return {};
  const Value whole = carry.in_place ? Value{Value::Kind::tensor, carry.type, cache_shape(carry),
                                             sequence.cache[index]->data()}
                                     : carrier.to_host(after);
  const int64_t end = sequence.next.position;
  if (!carry.in_place && !(carry.length && end && whole.shape[*carry.length] == end)) {
    return after.gpu ? whole : deep_copy(whole);
  }
  const int64_t first = only_written ? sequence.kept.position : 0;
  Shape box = whole.shape;
  box[*carry.length] = end - first;
  Value copy = new_tensor(carry.type, box);
  copy_box(copy, 0, whole, first, *carry.length, box);
  return copy;
}

}  // namespace opstage
