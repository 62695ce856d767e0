// Crossing between Python and the core's threads.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "base/error.hpp"
#include "base/library.hpp"
#include "base/process.hpp"

namespace opstage {

namespace nb = nanobind;
using namespace nb::literals;

// Once the interpreter finalizes, it ends any other thread that wants the GIL by unwinding it. That
// would abort in a destructor or in ONNX Runtime, so such a thread stops here until the process
// ends.
template <class Step>
auto or_hang(Step step) {
  try {
    return step();
  } catch (abi::__forced_unwind&) {
    for (;;) pause();
  }
}

template <class Work>
auto without_gil(Work work) {
  struct Released {
    PyThreadState* state = PyEval_SaveThread();
    ~Released() {
      or_hang([this] { PyEval_RestoreThread(state); });
    }
  } released;
  const process::Busy busy;
  return work();
}

// A reference that any thread may drop.
std::shared_ptr<void> share(nb::handle object);
inline nb::handle shared(const std::shared_ptr<void>& object) {
  return static_cast<PyObject*>(object.get());
}
Error from_python(nb::python_error& error);

// From any thread. A Python exception comes out as an Error with that cause.
template <class Work>
auto with_gil(Work work) {
  if (process::exiting()) throw Error("the interpreter is exiting");
  struct Held {
    PyGILState_STATE state = or_hang(PyGILState_Ensure);
    ~Held() {
      or_hang([this] { PyGILState_Release(state); });
    }
  } held;
  try {
    return work();
  } catch (nb::python_error& error) {
    throw from_python(error);
  }
}

template <class... Arguments>
nb::object call_python(nb::handle function, Arguments&&... arguments) {
  const nb::tuple tuple = nb::make_tuple(std::forward<Arguments>(arguments)...);
  PyObject* result = or_hang([&] { return PyObject_CallObject(function.ptr(), tuple.ptr()); });
  return result ? nb::steal(result) : throw nb::python_error();
}

// Text from an op or a model, which need not be valid UTF-8.
nb::object lenient_text(std::string_view text);
inline nb::object lenient_key(const std::optional<std::string>& key) {
  return key ? lenient_text(*key) : nb::none();
}

// A reference that Python can drop at a time of its choosing, and away from the GIL.
template <class T>
struct Handle {
  std::shared_ptr<T> get() const { return object ? object : throw Error("it has been closed"); }
  void close() {
    auto last = std::move(object);
    without_gil([&] { last.reset(); });
  }
  std::shared_ptr<T> object;
};

void bind_devices(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_python_ops(nb::module_& module);
void bind_sessions(nb::module_& module);
void bind_tuned(nb::module_& module);
void bind_executors(nb::module_& module);
void bind_http_plain(nb::module_& module);
void bind_http_tensors(nb::module_& module);
void drain(class Scheduler& scheduler);

}  // namespace opstage
