#include <malloc.h>

#include "bindings/arrays.hpp"
#include "bindings/gpu_tensor.hpp"
#include "bindings/python.hpp"
#include "ort/prose.hpp"

namespace opstage {

std::shared_ptr<void> share(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* last) {
            try {
              with_gil([&] { or_hang([&] { Py_DECREF(last); }); });
            } catch (const Error&) {
              // The interpreter is exiting, so the object leaks.
            }
          }};
}

Error from_python(nb::python_error& error) {
  const nb::handle exception = error.value();
  if (error.traceback()) PyException_SetTraceback(exception.ptr(), error.traceback().ptr());
  std::string message = Py_TYPE(exception.ptr())->tp_name;
  const nb::object text = nb::steal(PyObject_Str(exception.ptr()));
  const char* utf8 = text ? PyUnicode_AsUTF8(text.ptr()) : nullptr;
  PyErr_Clear();
  if (utf8 && *utf8) message += std::string(": ") + utf8;
  const auto kind = error.matches(PyExc_MemoryError) ? Error::Kind::memory : Error::Kind::run;
  return Error(message, kind, share(exception));
}

nb::object lenient_text(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "backslashreplace"));
}

}  // namespace opstage

NB_MODULE(_core, module) {
  using namespace opstage;
  nb::set_leak_warnings(false);  // Quarantined work, and a forked child, leak on purpose.
  import_arrays();

  PyObject* error = PyErr_NewException("opstage._core.Error", nullptr, nullptr);
  module.attr("Error") = nb::borrow(error);
  for (const char* field : {"fault", "op"}) nb::setattr(error, field, nb::str(""));
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Error& failure) {
          // Memory is told apart so that it keeps its kind on the way through a Python op.
          const bool memory = failure.kind == Error::Kind::memory;
          const nb::handle kind = memory ? PyExc_MemoryError : static_cast<PyObject*>(type);
          const nb::object raised = kind(lenient_text(failure.what()));
          if (const auto* engines = dynamic_cast<const ort::prose::Failure*>(&failure)) {
            raised.attr("fault") = engines->fault;
            raised.attr("op") = lenient_text(engines->op);
          }
          if (failure.cause)
            PyException_SetCause(raised.ptr(), shared(failure.cause).inc_ref().ptr());
          PyErr_SetObject(kind.ptr(), raised.ptr());
        }
      },
      error);

  module.attr("ABI_VERSION") = OPSTAGE_ABI_VERSION;
  module.def("prepare_exit", process::prepare_exit);
  module.def("before_fork", [] { without_gil(process::before_fork); });
  module.def("after_fork_in_parent", process::after_fork_in_parent);
  module.def("trim_heap", [] { without_gil([] { malloc_trim(0); }); });
  bind_ops(module);
  bind_devices(module);
  bind_gpu_tensors(module);
  bind_python_ops(module);
  bind_sessions(module);
  bind_tuned(module);
  bind_executors(module);
  bind_http_tensors(module);
  bind_http_plain(module);
}
