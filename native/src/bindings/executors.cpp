// Executors and their requests: the path that every run takes.
#include "bindings/arrays.hpp"
#include "bindings/gpu_tensor.hpp"
#include "schedule/executor.hpp"

namespace opstage {
namespace {

// What Python needs of an executor. The GIL guards it.
struct Front {
  std::shared_ptr<Executor> executor;
  std::vector<nb::object> input_names, output_names;
  nb::dict input_indices, output_indices;
  nb::object version;
  size_t outstanding = 0;
};

// It holds a reference to itself from when it is queued until it is drained.
struct Request : Job {
  nb::object self, front, receiver;
  std::vector<nb::object> borrowed, targets;
  bool owes_poll = false;
};

// These live as long as the process.
PyObject *outputs_type, *errors, *version_name, *resolve_name, *reject_name;

nb::object to_exception(const Error& error, const Executor& executor) {
  using Kind = Error::Kind;
  const char* name = error.kind == Kind::memory      ? "OutOfMemoryError"
                     : error.kind == Kind::input     ? "InvalidInputError"
                     : error.kind == Kind::lost      ? "DeviceLostError"
                     : error.kind == Kind::cancelled ? "ClosedError"
                                                     : "RunError";
  const std::string message = "model '" + executor.identity.model + "': " + error.what();
  nb::object exception = nb::handle(errors).attr(name)(lenient_text(message));
  if (error.cause) PyException_SetCause(exception.ptr(), shared(error.cause).inc_ref().ptr());
  return exception;
}

nb::object to_outputs(Request& request, const Front& front) {
  nb::object outputs = nb::steal(PyObject_CallNoArgs(outputs_type));
  if (!outputs) throw nb::python_error();
  nb::setattr(outputs, version_name, front.version);
  auto target = request.targets.begin();
  for (Job::Output& output : request.outputs) {
    const nb::object value = output.target ? *target++ : to_python(std::move(output.value));
    if (PyDict_SetItem(outputs.ptr(), front.output_names[output.index].ptr(), value.ptr()) < 0) {
      throw nb::python_error();
    }
  }
  return outputs;
}

void deliver(Request& request) {
  const nb::object self = std::move(request.self), receiver = std::move(request.receiver);
  const nb::object owner = std::move(request.front);
  Front& front = *nb::inst_ptr<Front>(owner);
  --front.outstanding;
  nb::object result;
  try {
    if (!request.error) result = to_outputs(request, front);
  } catch (nb::python_error& error) {
    request.error = from_python(error).of("an output cannot be given to Python: ");
  } catch (const Error& error) {
    request.error = error;
  }
  PyObject* method = request.error ? reject_name : resolve_name;
  if (request.error) result = to_exception(*request.error, *request.executor);
  request.error.reset();
  request.inputs.clear(), request.outputs.clear();
  request.borrowed.clear(), request.targets.clear();
  // The other requests in this drain must still get theirs.
  if (!nb::steal(PyObject_CallMethodOneArg(receiver.ptr(), method, result.ptr()))) {
    PyErr_WriteUnraisable(receiver.ptr());
  }
}

nb::object new_request() {
  nb::object object = nb::inst_alloc(nb::type<Request>());
  std::construct_at(nb::inst_ptr<Request>(object));
  nb::inst_mark_ready(object);
  return object;
}

void want_all_outputs(Request& request, const Front& front) {
  request.outputs.resize(front.output_names.size());
  for (size_t i = 0; i < request.outputs.size(); ++i) request.outputs[i].index = i;
}

nb::object enqueue(nb::object object, nb::handle owner, nb::handle receiver, bool will_poll,
                   size_t max_queue) {
  Request& request = *nb::inst_ptr<Request>(object);
  Front& front = *nb::inst_ptr<Front>(owner);
  request.executor = front.executor;
  const auto queued = front.executor->device->submit(request, will_poll, max_queue);
  if (queued == Device::Queued::no) return nb::none();
  request.owes_poll = queued == Device::Queued::to_poll;
  request.self = object;
  request.front = nb::borrow(owner);
  request.receiver = nb::borrow(receiver);
  ++front.outstanding;
  return object;
}

nb::object try_submit(nb::pointer_and_handle<Front> front, nb::handle inputs, nb::handle receiver,
                      bool will_poll, size_t max_queue) {
  if (!PyDict_CheckExact(inputs.ptr()) && !Py_IS_TYPE(inputs.ptr(), (PyTypeObject*)outputs_type)) {
    return nb::none();
  }
  nb::object object = new_request();
  Request& request = *nb::inst_ptr<Request>(object);
  const auto& wanted = front.p->executor->graph().inputs;
  request.inputs.reserve(wanted.size());
  request.borrowed.reserve(wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    PyObject* array = PyDict_GetItem(inputs.ptr(), front.p->input_names[i].ptr());
    if (!array && wanted[i].optional) continue;
    Value& value = request.inputs.emplace_back(Job::Input{i}).value;
    if (!array || !try_borrow(array, wanted[i].type, wanted[i].shape, value)) return nb::none();
    request.borrowed.push_back(nb::borrow(array));
  }
  if (std::ssize(request.inputs) != PyDict_GET_SIZE(inputs.ptr())) return nb::none();
  want_all_outputs(request, *front.p);
  return enqueue(std::move(object), front.h, receiver, will_poll, max_queue);
}

nb::object submit(nb::pointer_and_handle<Front> front, nb::dict inputs, nb::handle receiver,
                  bool will_poll, nb::handle outputs, std::optional<nb::dict> into, bool crowded,
                  bool counted) {
  nb::object object = new_request();
  Request& request = *nb::inst_ptr<Request>(object);
  request.crowded = crowded;
  request.counted = counted;
  for (auto [name, value] : inputs) {
    request.inputs.push_back(
        {nb::cast<size_t>(front.p->input_indices[name]), to_value(value, request.borrowed)});
  }
  if (outputs.is_none()) {
    want_all_outputs(request, *front.p);
  } else {
    for (nb::handle name : outputs) {
      request.outputs.push_back({nb::cast<size_t>(front.p->output_indices[name])});
    }
  }
  for (Job::Output& output : request.outputs) {
    const nb::object& name = front.p->output_names[output.index];
    if (!into || !into->contains(name)) continue;
    auto [array, direct] = nb::cast<std::pair<nb::object, bool>>((*into)[name]);
    output.target = to_value(array, request.borrowed);
    output.direct = direct;
    if (element_bits(output.target->type) < 8) {
      throw nb::type_error("into takes no type that is smaller than a byte");
    }
    request.targets.push_back(output.target->gpu ? nb::inst_ptr<GpuTensor>(array)->source : array);
  }
  return enqueue(std::move(object), front.h, receiver, will_poll, SIZE_MAX);
}

using InputTuple = std::tuple<std::string, int, std::optional<Shape>, bool,
                              std::optional<std::shared_ptr<ort::Session>>>;

void start(Front& front, std::shared_ptr<ort::Session> wide, std::shared_ptr<ort::Session> narrow,
           const std::vector<InputTuple>& inputs, const std::vector<std::string>& outputs) {
  auto add = [](const std::string& name, std::vector<nb::object>& names, nb::dict& indices) {
    PyObject* text = lenient_text(name).release().ptr();
    PyUnicode_InternInPlace(&text);
    indices[text] = names.size();
    names.push_back(nb::steal(text));
  };
  Executor::Graph graph{std::move(wide), std::move(narrow), {}, outputs};
  for (auto& [name, type, shape, optional, empty] : inputs) {
    graph.inputs.push_back({name, type, shape, optional, empty.value_or(nullptr)});
    add(name, front.input_names, front.input_indices);
  }
  for (auto& name : outputs) add(name, front.output_names, front.output_indices);
  without_gil([&] { front.executor->start(std::move(graph)); });
}

nb::dict stats(Front& front) {
  const RunStats stats = front.executor->device->stats(front.executor->tenant);
  auto latency = [](const Histogram& histogram) {
    nb::dict dict;
    dict["counts"] = std::vector(histogram.counts.begin(), histogram.counts.end());
    dict["total"] = histogram.total_ns / 1e9;
    return dict;
  };
  nb::dict dict, sizes;
  uint64_t runs = 0;
  for (uint64_t count : stats.runs.counts) runs += count;
  if (runs) sizes[nb::int_(1)] = runs;
  dict["completed"] = stats.completed;
  dict["failed"] = stats.failed;
  dict["cancelled"] = stats.cancelled;
  dict["queue_depth"] = stats.queued;
  dict["running"] = stats.running;
  dict["batch_sizes"] = sizes;
  dict["queue_latency"] = latency(stats.waits);
  dict["run_latency"] = latency(stats.runs);
  return dict;
}

Front make_front(Device& device, Handle<Allocator>& allocator, const std::string& name,
                 int64_t version, std::optional<size_t> memory_limit, bool bind_streams) {
  auto executor =
      process::make<Executor>(device.shared_from_this(), allocator.get(), Identity{name, version},
                              memory_limit.value_or(SIZE_MAX), bind_streams);
  return {.executor = std::move(executor), .version = nb::int_(version)};
}

}  // namespace

void drain(Device& device) {
  if (device.inherited()) return;
  JobList finished = device.take_finished();
  while (Job* job = finished.pop()) deliver(static_cast<Request&>(*job));
}

void bind_executors(nb::module_& module) {
  outputs_type = nb::getattr(nb::module_::import_("opstage.values"), "Outputs").release().ptr();
  errors = nb::module_::import_("opstage.errors").release().ptr();
  version_name = PyUnicode_InternFromString("version");
  resolve_name = PyUnicode_InternFromString("resolve");
  reject_name = PyUnicode_InternFromString("reject");

  nb::class_<Request>(module, "Request")
      .def_ro("polled", &Request::owes_poll)
      .def("poll",
           [](Request& request) {
             if (request.executor->device->inherited()) return;
             request.executor->device->poll(request);
             drain(*request.executor->device);
           })
      .def("cancel", [](Request& request) {
        Device& device = *request.executor->device;
        if (request.self && !device.inherited()) device.cancel(request);
      });

  nb::class_<Front>(module, "Executor")
      .def(nb::new_(&make_front), "device"_a, "allocator"_a, "name"_a, "version"_a,
           "memory_limit"_a.none(), "bind_streams"_a)
      .def("first_stream",
           [](Front& f) { return without_gil([&] { return f.executor->first_stream().handle; }); })
      .def("start", start)
      .def("try_submit", try_submit, "inputs"_a.none(), "receiver"_a, "will_poll"_a, "max_queue"_a)
      .def("submit", submit, "inputs"_a, "receiver"_a, "will_poll"_a = false,
           "outputs"_a.none() = nb::none(), "into"_a.none() = nb::none(), "crowded"_a = false,
           "counted"_a = true)
      .def_prop_ro("queued",
                   [](Front& f) { return f.executor->device->queued(f.executor->tenant); })
      .def_ro("outstanding", &Front::outstanding)
      .def("stats", stats)
      .def("memory_stats", [](Front& f) { return f.executor->memory_stats(); })
      .def("overdue",
           [](Front& f) { return f.executor->device->overdue_ns(f.executor->tenant) / 1e9; })
      .def("quarantine", [](Front& f) { f.executor->device->quarantine(f.executor->tenant); })
      .def("join", [](Front& f) { without_gil([&] { f.executor->join(); }); })
      .def("attached_streams", [](Front& f) { return f.executor->attached_streams(); })
      .def("main_streams", [](Front& f) { return f.executor->main_streams(); })
      .def("release_memory", [](Front& f) { without_gil([&] { f.executor->release_memory(); }); });
}

}  // namespace opstage
