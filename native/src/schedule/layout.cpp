#include "schedule/layout.hpp"

#include <string_view>

#include "memory/tensors.hpp"

namespace opstage {
namespace {

// The key is made on the event loop, so it takes in only this much of a shared input.
constexpr size_t kHashedBytes = 4096, kHashedItems = 16;

struct Hash {
  void add(uint64_t number) { value = (std::rotl(value, 23) ^ number) * 0x9E3779B97F4A7C15; }
  void add(std::string_view bytes) {
    add(std::hash<std::string_view>()(bytes.substr(0, kHashedBytes)));
  }
  void add(const Value& of) {
    for (int64_t size : of.shape) add(size);
    for (size_t i = 0; i < std::min(of.items.size(), kHashedItems); ++i) add(of.items[i]);
    for (size_t i = 0; i < std::min(of.strings.size(), kHashedItems); ++i) add(of.strings[i]);
    if (of.kind != Value::Kind::tensor || of.type == OPSTAGE_STRING) return;
    add(std::string_view(static_cast<const char*>(of.data), byte_size(of.type, of.shape)));
  }
  uint64_t value = 1;
};

bool is_padded(const Layout::Axes& axes, size_t axis) {
  return std::ranges::find(axes.padded, axis) != axes.padded.end();
}

bool sizes_agree(const Arguments& request, const std::vector<Layout::Place>& places) {
  std::optional<int64_t> seen;
  for (const auto& [index, axis] : places) {
    const auto input = std::ranges::find(request.inputs, index, &Input::index);
    if (input == request.inputs.end()) continue;
    if (seen && *seen != input->value.shape[axis]) return false;
    seen = input->value.shape[axis];
  }
  return true;
}

Shape resized(Shape shape, const Layout::Axes& axes, int64_t rows, int64_t length) {
  shape.at(*axes.rows) = rows;
  for (size_t axis : axes.padded) shape.at(axis) = length;
  return shape;
}

void require(bool fits) {
  if (!fits) throw Error("the requests of a batch do not go together");
}

}  // namespace

bool Layout::measure(const Arguments& request, Ticket& ticket) const {
  for (const auto& places : named) {
    if (!sizes_agree(request, places)) return false;
  }
  Hash key;
  std::optional<int64_t> rows;
  int64_t size = 0, length = 1;
  bool joins = true;
  for (const Output& output : request.outputs) key.add(output.index);
  for (const auto& [index, value] : request.inputs) {
    const Axes& axes = inputs[index];
    key.add(index);
    if (!axes.rows) {
      key.add(value);
      continue;
    }
    const int64_t own = *axes.rows < value.shape.size() ? value.shape[*axes.rows] : 0;
    joins &= own > 0 && own == rows.value_or(own);
    rows = std::max(own, rows.value_or(0));
    size += element_count(value.shape);
    for (size_t axis = 0; axis < value.shape.size(); ++axis) {
      if (is_padded(axes, axis)) length = value.shape[axis];
      key.add(axis == axes.rows || is_padded(axes, axis) ? -1 : value.shape[axis]);
    }
  }
  ticket.rows = rows.value_or(0), ticket.length = length, ticket.size = std::max<int64_t>(size, 1);
  // With no values there is no work to share, and no bound on the rows that would be split.
  ticket.key = joins && size && length ? key.value | 1 : 0;
  return true;
}

Arguments Layout::join(std::span<const Part> parts, int64_t length) const {
  const Arguments& first = *parts[0].of;
  int64_t total = 0;
  bool padded = false;
  for (const Part& part : parts) {
    total += part.rows, padded |= part.length < length;
    require(std::ranges::equal(part.of->inputs, first.inputs, {}, &Input::index, &Input::index));
    require(
        std::ranges::equal(part.of->outputs, first.outputs, {}, &Output::index, &Output::index));
  }
  Arguments batch;
  for (const Output& output : first.outputs) batch.outputs.push_back({output.index});
  for (size_t i = 0; i < first.inputs.size(); ++i) {
    const auto& [index, like] = first.inputs[i];
    const Axes& axes = inputs[index];
    // Even what is shared is copied: a caller that cancels cannot then disturb its mates.
    Value joined = axes.rows ? new_tensor(like.type, resized(like.shape, axes, total, length))
                             : deep_copy(like);
    if (padded && axes.rows && !axes.padded.empty()) fill(joined, axes.filler);
    int64_t row = 0;
    for (const Part& part : parts) {
      const Value& own = part.of->inputs[i].value;
      if (!axes.rows) {
        require(same_contents(own, joined));
        continue;
      }
      require(resized(own.shape, axes, total, length) == joined.shape);
      copy_box(joined, row, own, part.first, *axes.rows,
               resized(own.shape, axes, part.rows, part.length));
      row += part.rows;
    }
    batch.inputs.push_back({index, std::move(joined)});
  }
  return batch;
}

std::optional<Misfit> Layout::misfit(const Arguments& batch, int64_t rows, int64_t length,
                                     bool padded) const {
  std::optional<Misfit> found;
  for (const Output& output : batch.outputs) {
    const Shape& shape = output.value.shape;
    const Axes& axes = outputs[output.index];
    auto has = [&](size_t axis, int64_t size) {
      return axis < shape.size() && shape[axis] == size;
    };
    auto fault = [&](const std::string& what, bool padding) {
      return Misfit{output.index, "had shape " + spell(shape) + " for " + what, padding};
    };
    if (element_count(shape) == 0) continue;
    if (!has(*axes.rows, rows)) return fault(std::to_string(rows) + " rows", false);
    for (size_t axis : axes.padded) {
      if (padded && !has(axis, length))
        found = fault("a length of " + std::to_string(length), true);
    }
  }
  return found;
}

Shape Layout::shape_for(const Output& batch, int64_t total, int64_t rows,
                        std::optional<int64_t> length) const {
  const Axes& axes = outputs[batch.index];
  Shape shape = batch.value.shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (axis == axes.rows && shape[axis] == total) shape[axis] = rows;
    if (length && is_padded(axes, axis)) shape[axis] = std::min(shape[axis], *length);
  }
  return shape;
}

}  // namespace opstage
