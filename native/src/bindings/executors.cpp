// Executors: how one is set up, what it reports, and how it ends.
#include "bindings/arrays.hpp"
#include "bindings/front.hpp"
#include "memory/tensors.hpp"
#include "ort/graph.hpp"

namespace opstage {
namespace {

using SessionPointer = std::shared_ptr<ort::Session>;
using InputTuple =
    std::tuple<std::string, int, std::optional<Shape>, bool, std::optional<SessionPointer>>;
using AxesTuple = std::tuple<std::optional<size_t>, std::vector<size_t>, std::optional<nb::object>>;

Front make_front(Scheduler& scheduler, Handle<Allocator>& allocator, const std::string& name,
                 int64_t version, std::optional<size_t> memory_limit, bool bind_streams,
                 size_t max_queue, std::optional<size_t> max_concurrency, size_t priority) {
  auto executor = process::make<Executor>(
      scheduler.shared_from_this(), allocator.get(), Identity{name, version},
      Executor::Settings{memory_limit.value_or(SIZE_MAX), max_concurrency.value_or(SIZE_MAX),
                         bind_streams, ort::new_brake});
  return {std::move(executor), max_queue, priority, nb::int_(version)};
}

void start(Front& front, SessionPointer wide, SessionPointer narrow,
           const std::vector<InputTuple>& inputs, const std::vector<std::string>& outputs) {
  auto add = [](const std::string& name, std::vector<nb::object>& names, nb::dict& indices) {
    PyObject* text = lenient_text(name).release().ptr();
    PyUnicode_InternInPlace(&text);
    indices[text] = names.size();
    names.push_back(nb::steal(text));
  };
  auto graph = std::make_unique<ort::SessionGraph>(std::move(wide), std::move(narrow));
  for (auto& [name, type, shape, optional, empty] : inputs) {
    graph->inputs.push_back({name, type, shape, optional});
    graph->empties.push_back(empty.value_or(nullptr));
    add(name, front.input_names, front.input_indices);
  }
  for (auto& name : graph->outputs = outputs) add(name, front.output_names, front.output_indices);
  without_gil([&] { front.executor->start(std::move(graph)); });
}

void batch(Front& front, const std::vector<AxesTuple>& inputs,
           const std::vector<AxesTuple>& outputs, std::vector<std::vector<Layout::Place>> named,
           int64_t max_size, bool proved) {
  auto convert = [](const std::vector<AxesTuple>& given) {
    std::vector<Layout::Axes> all;
    std::vector<nb::object> keep;
    for (auto& [rows, padded, filler] : given) {
      all.push_back({rows, padded, filler ? deep_copy(to_value(*filler, keep)) : Value()});
    }
    return all;
  };
  front.executor->batch({convert(inputs), convert(outputs), std::move(named)}, max_size, proved);
}

nb::dict stats(Front& front) {
  const RunStats stats = front.executor->scheduler->stats(front.executor->client);
  auto latency = [](const Histogram& histogram) {
    nb::dict dict;
    dict["counts"] = std::vector(histogram.counts.begin(), histogram.counts.end());
    dict["total"] = histogram.total_ns / 1e9;
    return dict;
  };
  nb::dict dict;
  nb::list waits;
  for (const Histogram& histogram : stats.waits) waits.append(latency(histogram));
  dict["completed"] = stats.completed;
  dict["failed"] = stats.failed;
  dict["cancelled"] = stats.cancelled;
  dict["dropped"] = stats.dropped;
  dict["queue_depth"] = stats.queued;
  dict["running"] = stats.running;
  dict["batch_sizes"] = stats.batch_sizes;
  dict["waits"] = waits;
  dict["run_latency"] = latency(stats.runs);
  return dict;
}

// Calls a method of the scheduler for this executor.
template <class Result, class Of, class... Arguments>
auto of_client(Result (Scheduler::*method)(Of&, Arguments...)) {
  return [method](Front& front, Arguments... arguments) {
    return (*front.executor->scheduler.*method)(front.executor->client, arguments...);
  };
}

}  // namespace

void bind_executors(nb::module_& module) {
  nb::class_<Front> front(module, "Executor");
  front
      .def(nb::new_(&make_front), "scheduler"_a, "allocator"_a, "name"_a, "version"_a,
           "memory_limit"_a.none(), "bind_streams"_a, "max_queue"_a, "max_concurrency"_a.none(),
           "priority"_a)
      .def("first_stream",
           [](Front& f) { return without_gil([&] { return f.executor->first_stream().handle; }); })
      .def("start", start)
      .def("batch", batch)
      .def("set_joining",
           [](Front& f, bool joins, bool pads, bool checks) {
             using Joining = Tenant::Joining;
             const Joining how = !joins ? Joining::none
                                 : pads ? Joining::padded
                                        : Joining::equal_lengths;
             f.executor->batcher()->checks = checks;
             f.executor->scheduler->set_joining(f.executor->client, how);
           })
      .def_rw("direct", &Front::direct)
      .def_rw("on_doubt", &Front::on_doubt, "callback"_a.none())
      .def_rw("find_deadline", &Front::find_deadline, "callback"_a.none())
      .def("waiting", of_client(&Scheduler::waiting))
      .def_ro("outstanding", &Front::outstanding)
      .def("stats", stats)
      .def("memory_stats", [](Front& f) { return f.executor->memory_stats(); })
      .def("overdue",
           [](Front& f) { return f.executor->scheduler->overdue_ns(f.executor->client) / 1e9; })
      .def("last_request", [](Front& f) { return f.executor->client.last_request / 1e9; })
      .def("quarantine", of_client(&Scheduler::quarantine))
      .def("join", [](Front& f) { without_gil([&] { f.executor->join(); }); })
      .def("attached_streams", [](Front& f) { return f.executor->attached_streams(); })
      .def("main_streams", [](Front& f) { return f.executor->main_streams(); })
      .def("release_memory", [](Front& f) { without_gil([&] { f.executor->release_memory(); }); });
  bind_sequences(module, front);
  bind_requests(module, front);
}

}  // namespace opstage
