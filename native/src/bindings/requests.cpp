// Requests on their way into the core and back: the path that every run takes.
#include <cmath>

#include "bindings/arrays.hpp"
#include "bindings/front.hpp"
#include "bindings/gpu_tensor.hpp"

namespace opstage {
namespace {

// These live as long as the process.
PyObject *request_type, *outputs_type, *misfit_type, *errors;
struct {
  PyObject *version, *resolve, *reject, *will_poll, *deadline, *on_abandon, *poll;
} names;

// It holds a reference to itself from when it is queued until it is drained.
struct PythonRequest : Request {
  void completed() override;
  const Front& owner() const { return *nb::inst_ptr<Front>(front); }

  nb::object self, front, receiver, result;
  nb::object source;  // For a batched model: its inputs, the outputs wanted, and `into`.
  nb::object handle;  // For a step: that of its sequence.
  std::vector<nb::object> borrowed, targets;
  bool watch = false;
};
using FrontHandle = nb::pointer_and_handle<Front>;
using StepHandle = nb::pointer_and_handle<SequenceHandle>;

nb::object to_exception(const Error& error, const Executor& executor) {
  using Kind = Error::Kind;
  const char* name = error.kind == Kind::memory      ? "OutOfMemoryError"
                     : error.kind == Kind::input     ? "InvalidInputError"
                     : error.kind == Kind::lost      ? "DeviceLostError"
                     : error.kind == Kind::shortage  ? "OverloadedError"
                     : error.kind == Kind::cancelled ? "ClosedError"
                                                     : "RunError";
  const std::string message = "model '" + executor.identity.model + "': " + error.what();
  nb::object exception = nb::handle(errors).attr(name)(lenient_text(message));
  if (error.cause) PyException_SetCause(exception.ptr(), shared(error.cause).inc_ref().ptr());
  return exception;
}

nb::object to_outputs(Arguments& from, const PythonRequest& request) {
  const Front& front = request.owner();
  nb::object outputs = nb::steal(PyDict_Type.tp_new((PyTypeObject*)outputs_type, nullptr, nullptr));
  if (!outputs) throw nb::python_error();
  nb::setattr(outputs, names.version, front.version);
  auto target = request.targets.begin();
  for (Output& output : from.outputs) {
    const nb::object value = output.target ? *target++ : to_python(std::move(output.value));
    if (PyDict_SetItem(outputs.ptr(), front.output_names[output.index].ptr(), value.ptr()) < 0) {
      throw nb::python_error();
    }
  }
  return outputs;
}

nb::object to_result(PythonRequest& request) try {
  if (request.experiment.empty()) return to_outputs(request, request);
  nb::list each;
  for (Arguments& member : request.experiment) each.append(to_outputs(member, request));
  return each;
} catch (nb::python_error& error) {
  throw from_python(error).of("an output cannot be given to Python: ");
}

// What would hold the event loop up is freed and converted here instead.
void PythonRequest::completed() {
  size_t objects = 0;
  const auto weigh = [&](Arguments& arguments) {
    for (Input& input : arguments.inputs) {
      if (!input.value.strings.empty()) input.value.strings = std::vector<std::string>();
    }
    for (const Output& output : arguments.outputs) objects += conversion_cost(output.value);
  };
  weigh(*this);
  for (Arguments& member : experiment) weigh(member);
  if (objects <= kObjectsATurn) return;
  with_gil([this] { result = to_result(*this); });
  outputs.clear();
  for (Arguments& member : experiment) member.outputs.clear();
}

void deliver(PythonRequest& request) {
  const nb::object self = std::move(request.self), receiver = std::move(request.receiver);
  Front& front = *nb::inst_ptr<Front>(request.front);
  --(request.watch ? front.watches : front.outstanding);
  // It may have finished before the watch began.
  if (front.watches && !front.outstanding)
    front.executor->scheduler->end_watches(front.executor->client);
  nb::object result = std::move(request.result), on_idle;
  if (request.sequence) {
    SequenceHandle& handle = *nb::inst_ptr<SequenceHandle>(request.handle);
    if (!handle.on_idle.is_none()) on_idle = std::exchange(handle.on_idle, nb::none());
    handle.busy = false;
    request.sequence.reset(), request.handle.reset();
  }
  if (request.cancelled) request.error = cancellation();
  try {
    if (!request.error && !request.misfit && !result) result = to_result(request);
  } catch (const Error& error) {
    request.error = error;
  }
  // The other requests in this drain must still get theirs.
  try {
    if (request.error) {
      result = to_exception(*request.error, *request.executor);
    } else if (const auto& misfit = request.misfit) {
      result =
          nb::handle(misfit_type)(front.output_names[misfit->output], misfit->how, misfit->padding);
    }
    const bool failed = request.error || request.misfit;
    if (!request.error && request.experiment.empty() && (request.misfit || request.unchecked)) {
      front.on_doubt(receiver, request.source, request.priority, result, request.unchecked);
    } else if (!nb::steal(PyObject_CallMethodOneArg(
                   receiver.ptr(), failed ? names.reject : names.resolve, result.ptr()))) {
      throw nb::python_error();
    }
    if (on_idle) on_idle();
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(receiver);
  }
  request.error.reset();
  request.inputs.clear(), request.outputs.clear(), request.experiment.clear();
  request.borrowed.clear(), request.targets.clear();
  request.source.reset(), request.front.reset();
}

std::pair<nb::object, PythonRequest*> new_request(FrontHandle front) {
  nb::object object = nb::inst_alloc(request_type);
  PythonRequest* request = std::construct_at(nb::inst_ptr<PythonRequest>(object));
  nb::inst_mark_ready(object);
  request->front = nb::borrow(front.h);
  request->executor = front.p->executor;
  return {std::move(object), request};
}

void add_inputs(Arguments& to, const Front& front, nb::dict inputs, std::vector<nb::object>& keep) {
  for (auto [name, value] : inputs) {
    to.inputs.push_back({nb::cast<size_t>(front.input_indices[name]), to_value(value, keep)});
  }
  std::ranges::sort(to.inputs, {}, &Input::index);
}

void add_outputs(Arguments& to, const Front& front, nb::handle wanted) {
  if (wanted.is_none()) {
    to.outputs.resize(front.output_names.size());
    for (size_t i = 0; i < to.outputs.size(); ++i) to.outputs[i].index = i;
    return;
  }
  for (nb::handle name : wanted)
    to.outputs.push_back({nb::cast<size_t>(front.output_indices[name])});
}

void hold(nb::handle object, PythonRequest& request, nb::handle receiver) {
  request.self = nb::borrow(object);
  request.receiver = nb::borrow(receiver);
}

// Finding it out costs a tenth of what a quick model's request does. Python's clock is the core's.
int64_t deadline_of(nb::handle receiver, const PythonRequest& request) {
  nb::object seconds = nb::getattr(receiver, names.deadline);
  if (seconds.is_none()) {
    if (request.executor->client.quick) return kNever;
    seconds = request.owner().find_deadline();
  }
  const double deadline = nb::cast<double>(seconds) * 1e9;
  return deadline < 9e18 ? int64_t(std::max(deadline, 0.0)) : kNever;
}

bool enqueue(nb::handle object, nb::handle receiver, size_t priority, size_t max_queue) {
  PythonRequest& request = *nb::inst_ptr<PythonRequest>(object);
  if (request.tenant || priority >= kPriorities) throw nb::value_error("it cannot be queued");
  request.priority = priority;
  request.deadline = deadline_of(receiver, request);
  const bool will_poll = nb::getattr(receiver, names.will_poll).is(Py_True);
  const auto queued = request.executor->scheduler->submit(request, will_poll, max_queue);
  if (queued == Scheduler::Queued::no) return false;
  hold(object, request, receiver);
  ++nb::inst_ptr<Front>(request.front)->outstanding;
  nb::setattr(receiver, names.on_abandon, object);
  if (queued == Scheduler::Queued::to_poll) {
    nb::setattr(receiver, names.poll, nb::getattr(object, names.poll));
  }
  return true;
}

// False unless they are the model's inputs, but for those that are supplied, as clean arrays.
bool borrow_inputs(PythonRequest& request, const Front& front, nb::handle inputs,
                   const std::vector<bool>* supplied) {
  if (!PyDict_CheckExact(inputs.ptr()) && !Py_IS_TYPE(inputs.ptr(), (PyTypeObject*)outputs_type)) {
    return false;
  }
  const auto& wanted = front.executor->graph().inputs;
  request.inputs.reserve(wanted.size());
  request.borrowed.reserve(wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (supplied && (*supplied)[i]) continue;
    PyObject* array = PyDict_GetItem(inputs.ptr(), front.input_names[i].ptr());
    if (!array && wanted[i].optional) continue;
    Value& value = request.inputs.emplace_back(Input{i}).value;
    if (!array || !try_borrow(array, wanted[i].type, wanted[i].shape, value)) return false;
    request.borrowed.push_back(nb::borrow(array));
  }
  return std::ssize(request.inputs) == PyDict_GET_SIZE(inputs.ptr());
}

bool try_start(FrontHandle front, nb::handle inputs, nb::handle receiver,
               std::optional<size_t> priority) {
  if (!front.p->direct || front.p->watches) return false;  // Others may be waiting for room.
  const auto [object, request] = new_request(front);
  const Executor& executor = *front.p->executor;
  if (!borrow_inputs(*request, *front.p, inputs, nullptr)) return false;
  add_outputs(*request, *front.p, nb::none());
  if (!executor.measure(*request, *request)) return false;
  if (executor.batcher()) {
    request->source = nb::make_tuple(nb::steal(PyDict_Copy(inputs.ptr())), nb::none(), nb::none());
  }
  return enqueue(object, receiver, priority.value_or(front.p->priority), front.p->max_queue);
}

// Throws if the step does not fit its sequence.
bool enqueue_step(nb::handle object, StepHandle handle, uint64_t answered, nb::handle receiver,
                  size_t priority, size_t max_queue, bool alone) {
  PythonRequest& request = *nb::inst_ptr<PythonRequest>(object);
  handle.p->idle().keep(answered);
  request.sequence = handle.p->sequence, request.handle = nb::borrow(handle.h);
  try {
    request.executor->sequencer()->measure(request);
    request.sequence->repeated = alone;
    if (alone) request.key = 0, request.urgent = true, request.convoy = false;
    if (enqueue(object, receiver, priority, max_queue)) return handle.p->busy = true;
  } catch (...) {
    request.sequence.reset();
    throw;
  }
  return false;
}

// False unless they are a plain list of the model's outputs, each named once.
bool try_outputs(PythonRequest& request, const Front& front, nb::handle wanted) {
  if (!PyList_CheckExact(wanted.ptr()) && !PyTuple_CheckExact(wanted.ptr())) return false;
  for (nb::handle name : wanted) {
    if (!PyUnicode_CheckExact(name.ptr())) return false;
    PyObject* found = PyDict_GetItem(front.output_indices.ptr(), name.ptr());
    if (!found) return false;
    const auto index = nb::cast<size_t>(nb::handle(found));
    if (std::ranges::count(request.outputs, index, &Output::index)) return false;
    request.outputs.push_back({index});
  }
  return !request.outputs.empty();
}

bool try_step(FrontHandle front, StepHandle handle, uint64_t answered, nb::handle inputs,
              nb::handle outputs, nb::handle receiver, std::optional<size_t> priority) try {
  if (handle.p->busy || front.p->watches) return false;
  const auto [object, request] = new_request(front);
  const Sequencer& sequencer = *front.p->executor->sequencer();
  if (!borrow_inputs(*request, *front.p, inputs, &sequencer.supplied)) {
    return false;
  }
  const bool all = outputs.is_none();
  if (!all && !try_outputs(*request, *front.p, outputs)) return false;
  for (size_t i = 0; all && i < sequencer.carry_of.size(); ++i) {
    if (!sequencer.carry_of[i]) request->outputs.push_back({i});
  }
  request->source = nb::make_tuple(nb::steal(PyDict_Copy(inputs.ptr())),
                                   all ? nb::object(nb::none()) : nb::object(nb::tuple(outputs)),
                                   handle.h, answered);
  return enqueue_step(object, handle, answered, receiver, priority.value_or(front.p->priority),
                      front.p->max_queue, false);
} catch (const Error&) {
  return false;  // The long way says what is wrong.
}

void submit_step(Front&, nb::pointer_and_handle<PythonRequest> request, StepHandle handle,
                 uint64_t answered, nb::handle receiver, size_t priority, bool alone) {
  const nb::object source = request.p->source;
  request.p->source = nb::make_tuple(source[0], source[1], handle.h, answered);
  try {
    enqueue_step(request.h, handle, answered, receiver, priority, SIZE_MAX, alone);
  } catch (const Error& error) {
    const nb::object exception = to_exception(error, *request.p->executor);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
    throw nb::python_error();
  }
}

nb::object prepare(FrontHandle front, nb::dict inputs, nb::handle outputs,
                   std::optional<nb::dict> into) {
  const auto [object, request] = new_request(front);
  add_inputs(*request, *front.p, inputs, request->borrowed);
  add_outputs(*request, *front.p, outputs);
  for (Output& output : request->outputs) {
    const nb::object& name = front.p->output_names[output.index];
    if (!into || !into->contains(name)) continue;
    auto [array, direct] = nb::cast<std::pair<nb::object, bool>>((*into)[name]);
    output.target = to_value(array, request->borrowed);
    output.direct = direct;
    if (element_bits(output.target->type) < 8) {
      throw nb::type_error("into takes no type that is smaller than a byte");
    }
    request->targets.push_back(output.target->gpu ? nb::inst_ptr<GpuTensor>(array)->source : array);
  }
  front.p->executor->measure(*request, *request);
  request->source = nb::make_tuple(inputs, outputs, into);
  return object;
}

nb::object experiment(FrontHandle front, std::vector<nb::dict> members, nb::handle outputs,
                      int64_t length) {
  if (members.empty() || !front.p->executor->batcher()) throw nb::value_error("it has no batch");
  const auto [object, request] = new_request(front);
  for (const nb::dict& inputs : members) {
    Arguments& member = request->experiment.emplace_back();
    add_inputs(member, *front.p, inputs, request->borrowed);
    add_outputs(member, *front.p, outputs);
    Ticket extent;
    front.p->executor->measure(member, extent);
    request->size += extent.size;
  }
  request->length = length, request->urgent = true, request->counted = false;
  return object;
}

std::tuple<uint64_t, int64_t, int64_t> measure(Front& front, nb::dict inputs) {
  Arguments arguments;
  std::vector<nb::object> keep;
  add_inputs(arguments, front, inputs, keep);
  Ticket extent;
  front.executor->measure(arguments, extent);
  const auto has_strings = [](const Input& input) { return !input.value.strings.empty(); };
  if (std::ranges::any_of(arguments.inputs, has_strings)) without_gil([&] { arguments = {}; });
  return {extent.key, extent.rows, extent.length};
}

void watch(FrontHandle front, nb::handle receiver) {
  const auto [object, request] = new_request(front);
  request->watch = true, request->result = nb::none();
  request->executor->scheduler->watch(*request);
  hold(object, *request, receiver);
  ++front.p->watches;
}

}  // namespace

void drain(Scheduler& scheduler) {
  if (scheduler.inherited()) return;
  TicketList finished = scheduler.take_finished();
  while (Ticket* ticket = finished.first()) {
    finished.remove(*ticket);
    deliver(static_cast<PythonRequest&>(*ticket));
  }
}

void bind_requests(nb::module_& module, nb::class_<Front>& front) {
  outputs_type = nb::getattr(nb::module_::import_("opstage.values"), "Outputs").release().ptr();
  errors = nb::module_::import_("opstage.errors").release().ptr();
  misfit_type = PyErr_NewException("opstage._core.Misfit", nullptr, nullptr);
  module.attr("Misfit") = nb::borrow(misfit_type);
  auto name = PyUnicode_InternFromString;
  names = {name("version"),  name("resolve"),    name("reject"), name("will_poll"),
           name("deadline"), name("on_abandon"), name("poll")};

  nb::class_<PythonRequest> requests(module, "Request");
  request_type = requests.ptr();
  requests.def_ro("source", &PythonRequest::source)
      .def("ran",
           [](PythonRequest& request) {
             Scheduler& scheduler = *request.executor->scheduler;
             return scheduler.inherited() ? std::nullopt : scheduler.ran(request);
           })
      .def("poll",
           [](PythonRequest& request, bool patient) {
             Scheduler& scheduler = *request.executor->scheduler;
             if (!request.self || scheduler.inherited()) return false;
             if (scheduler.poll(request, patient)) return true;
             drain(scheduler);
             return false;
           })
      .def("__call__", [](PythonRequest& request) {
        Scheduler& scheduler = *request.executor->scheduler;
        if (request.self && !scheduler.inherited()) scheduler.cancel(request);
      });

  front.def("try_start", try_start, "inputs"_a.none(), "receiver"_a, "priority"_a.none())
      .def("prepare", prepare, "inputs"_a, "outputs"_a.none(), "into"_a.none())
      .def("submit", [](Front&, nb::pointer_and_handle<PythonRequest> request, nb::handle receiver,
                        size_t priority) { enqueue(request.h, receiver, priority, SIZE_MAX); })
      .def("experiment", experiment, "members"_a, "outputs"_a.none(), "length"_a)
      .def("try_step", try_step, "sequence"_a, "answered"_a, "inputs"_a.none(), "outputs"_a.none(),
           "receiver"_a, "priority"_a.none())
      .def("submit_step", submit_step)
      .def("measure", measure)
      .def("watch", watch);
}

}  // namespace opstage
