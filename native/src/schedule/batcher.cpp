#include "schedule/batcher.hpp"

#include <cstring>

#include "memory/tensors.hpp"
#include "schedule/executor.hpp"

namespace opstage {

void Batcher::run(Job& job) {
  const bool split = job.tickets.size() == 1;
  std::vector<Layout::Part> parts;
  for (const Ticket* ticket : job.tickets) {
    parts.push_back({static_cast<const Request*>(ticket), job.first_row,
                     split ? job.rows : ticket->rows, ticket->length});
  }
  const Batch batch = run_parts(job, parts, job.length);
  // All are cut before any is complete, since until then the batch may fail and be run again.
  int64_t row = 0;
  for (size_t i = 0; i < parts.size(); row += parts[i++].rows) {
    Request& request = job.request(i);
    if (!split) {
      for (Output& output : request.outputs) output.value = {};
    }
    cut(batch, row, parts[i], request.rows, request);
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    Request& request = job.request(i);
    if ((request.answered += parts[i].rows) == request.rows) complete(request, batch);
  }
}

void Batcher::experiment(Job& job, Request& request) {
  std::vector<Layout::Part> parts;
  for (const Arguments& member : request.experiment) {
    Ticket extent;
    layout.measure(member, extent);
    parts.push_back({&member, 0, extent.rows, extent.length});
  }
  if (parts.size() == 1 && parts[0].length >= request.length) {
    return job.executor->run_graph(job, request.experiment[0]);
  }
  const Batch batch = run_parts(job, parts, request.length);
  int64_t row = 0;
  for (size_t i = 0; i < parts.size(); row += parts[i++].rows) {
    cut(batch, row, parts[i], parts[i].rows, request.experiment[i]);
  }
}

Batcher::Batch Batcher::run_parts(Job& job, std::span<const Layout::Part> parts,
                                  int64_t length) const {
  Batch batch{.length = length};
  for (const Layout::Part& part : parts) batch.length = std::max(batch.length, part.length);
  for (const Layout::Part& part : parts) {
    batch.rows += part.rows, batch.padded |= part.length < batch.length;
  }
  batch.arguments = layout.join(parts, batch.length);
  job.executor->run_graph(job, batch.arguments);
  if (auto misfit = layout.misfit(batch.arguments, batch.rows, batch.length, batch.padded)) {
    throw *misfit;
  }
  return batch;
}

// Into arrays of the request's own, so that keeping an answer holds nothing of anyone else's.
void Batcher::cut(const Batch& batch, int64_t row, const Layout::Part& part, int64_t rows,
                  Arguments& to) {
  const auto length = batch.padded ? std::optional(part.length) : std::nullopt;
  for (size_t i = 0; i < to.outputs.size(); ++i) {
    const Output& from = batch.arguments.outputs[i];
    Value& own = to.outputs[i].value;
    const Shape whole = layout.shape_for(from, batch.rows, rows, length);
    std::unique_lock lock(gathering_, std::defer_lock);
    if (part.rows < rows) lock.lock();
    if (own.kind == Value::Kind::none) own = new_tensor(from.value.type, whole);
    if (own.shape != whole) {
      throw Misfit{from.index, "had parts of shapes " + spell(own.shape) + " and " + spell(whole)};
    }
    copy_box(own, part.first, from.value, row, *layout.outputs[from.index].rows,
             layout.shape_for(from, batch.rows, part.rows, length));
  }
}

void Batcher::complete(Request& request, const Batch& batch) try {
  if (request.cancelled) return;
  using Joining = Tenant::Joining;
  const bool padded = request.length < batch.length;
  bool check = request.tenant->joining < (padded ? Joining::padded : Joining::equal_lengths);
  if (checks && (padded || !proved_)) {
    const uint64_t number = ++unproved_answers_;
    check |= number <= (proved_ ? kCheckFirstPadded : kCheckFirst) || number % kCheckEvery == 0;
  }
  for (const Output& output : request.outputs) {
    if (output.target && !check) check_fits(request.executor->graph(), output, output.value.shape);
  }
  for (Output& output : request.outputs) {
    if (check) output.target.reset();
    if (!output.target) continue;
    const Value value = std::exchange(output.value, {});
    const size_t size = byte_size(value.type, value.shape);
    if (size) std::memcpy(output.target->data, value.data, size);
  }
  request.unchecked = check ? batch.length : 0;
  request.completed();
} catch (...) {
  request.error = current_error();
}

}  // namespace opstage
