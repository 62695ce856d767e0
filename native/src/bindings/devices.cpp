// Back ends, streams, allocators and the scheduler.
#include "bindings/python.hpp"
#include "schedule/scheduler.hpp"

namespace opstage {
namespace {

// What a Python class derives from. The core calls such an object through a PythonBackend.
struct BackendObject {
  std::shared_ptr<Backend> native;
  Gpu* gpu = nullptr;
  Backend& get() const { return native ? *native : throw Error("the back end lacks this hook"); }
};

class PythonBackend final : public Backend {
 public:
  explicit PythonBackend(nb::handle object)
      : object_(share(object)), gpu_(nb::cast<BackendObject&>(object).gpu) {}

  uintptr_t create_stream() override { return hook<uintptr_t>("create_stream"); }
  void bind(uintptr_t stream) override { hook("bind", stream); }
  void synchronize(uintptr_t stream) override { hook("synchronize", stream); }
  void unbind(uintptr_t stream) override { hook("unbind", stream); }
  void destroy(uintptr_t stream) override { hook("destroy", stream); }
  uintptr_t allocate(size_t size) override { return hook<uintptr_t>("allocate", size); }
  void free(uintptr_t address, size_t size) override { hook("free", address, size); }
  bool gone() override { return hook<bool>("gone"); }
  Gpu* gpu() override { return gpu_; }

 private:
  template <class Result = void, class... Arguments>
  Result hook(const char* name, Arguments... arguments) {
    return with_gil([&] {
      const nb::object result = call_python(nb::getattr(shared(object_), name), arguments...);
      if constexpr (!std::is_void_v<Result>) return nb::cast<Result>(result);
    });
  }

  std::shared_ptr<void> object_;
  Gpu* const gpu_;
};

struct CpuObject : BackendObject {
  CpuObject() : BackendObject{std::make_shared<CpuBackend>()} {}
};

struct CudaObject : BackendObject {
  explicit CudaObject(int ordinal) {
    native = without_gil([&] { return Gpu::open(ordinal); });
    gpu = native->gpu();
  }
};

template <class Result, class... Arguments>
auto forward(Result (Backend::*hook)(Arguments...)) {
  return [hook](BackendObject& self, Arguments... arguments) {
    return without_gil([&] { return (self.get().*hook)(arguments...); });
  };
}

std::shared_ptr<Backend> backend_of(nb::handle object) {
  const auto& native = nb::cast<BackendObject&>(object).native;
  const bool derived = nb::inst_python_derived(object);
  return native && !derived ? native : std::make_shared<PythonBackend>(object);
}

template <class Result>
auto unlocked(Result (Allocator::*method)()) {
  return [method](Handle<Allocator>& self) {
    auto allocator = self.get();
    return without_gil([&] { return (*std::exchange(allocator, nullptr).*method)(); });
  };
}

Handle<Allocator> make_allocator(nb::handle backend, Handle<Library>* library,
                                 std::vector<uintptr_t> hooks) {
  Allocator::Plugin plugin{library ? library->get() : nullptr};
  hooks.resize(5);
  auto take = [next = hooks.begin()]<class F>(F& hook) mutable {
    hook = reinterpret_cast<F>(*next++);
  };
  take(plugin.alloc), take(plugin.free), take(plugin.stats);
  take(plugin.reset_peak), take(plugin.empty_cache);
  return {Allocator::open(backend_of(backend), std::move(plugin))};
}

nb::list notices(Scheduler& scheduler) {
  nb::list list;
  for (const Notice& n : scheduler.device->reports.take_notices()) {
    list.append(nb::make_tuple(n.kind, n.of.model, n.of.version, n.stream, lenient_key(n.key),
                               lenient_text(n.failure)));
  }
  return list;
}

nb::tuple stop_trace(Scheduler& scheduler) {
  auto [spans, dropped] = scheduler.device->reports.stop_trace();
  nb::list list;
  for (const Traced& s : spans) {
    // Let the loop run meanwhile: a trace can be long.
    if (nb::len(list) % 4096 == 4095) without_gil([] {});
    list.append(nb::make_tuple(lenient_text(s.name), s.model, s.stream, lenient_key(s.key), s.start,
                               s.end));
  }
  return nb::make_tuple(list, dropped);
}

}  // namespace

void bind_devices(nb::module_& module) {
  nb::class_<BackendObject>(module, "Backend")
      .def(
          "__init__",
          [](BackendObject* self, BackendObject* inner) {
            std::construct_at(self)->gpu = inner ? inner->gpu : nullptr;
          },
          "inner"_a.none() = nb::none())
      .def_prop_ro("ordinal",
                   [](BackendObject& self) {
                     return self.gpu ? std::optional(self.gpu->ordinal) : std::nullopt;
                   })
      .def("attach_thread",
           [](BackendObject& self) {
             if (self.gpu) self.gpu->attach_thread();
           })
      .def("call_in_context",
           [](BackendObject& self, nb::callable function) {
             const Gpu::Current current(self.gpu);
             return function();
           })
      .def("probe",
           [](BackendObject& self, uintptr_t stream) {
             if (self.gpu) without_gil([&] { self.gpu->record(stream); });
           })
      .def("create_stream", forward(&Backend::create_stream))
      .def("bind", forward(&Backend::bind))
      .def("synchronize", forward(&Backend::synchronize))
      .def("unbind", forward(&Backend::unbind))
      .def("destroy", forward(&Backend::destroy))
      .def("allocate", forward(&Backend::allocate))
      .def("free", forward(&Backend::free))
      .def("gone", forward(&Backend::gone));
  nb::class_<CpuObject, BackendObject>(module, "CpuBackend").def(nb::init<>());
  nb::class_<CudaObject, BackendObject>(module, "CudaBackend").def(nb::init<int>(), "ordinal"_a);

  nb::class_<Stream>(module, "Stream")
      .def_ro("id", &Stream::id)
      .def_prop_ro("key", [](Stream& stream) { return lenient_key(stream.key); })
      .def_ro("handle", &Stream::handle)
      .def_ro("bound", &Stream::bound)
      .def("join", [](Stream& stream) { without_gil([&] { stream.join(stream.last()); }); });

  nb::class_<Handle<Allocator>>(module, "Allocator")
      .def(nb::new_(&make_allocator), "backend"_a, "library"_a.none() = nb::none(),
           "hooks"_a = std::vector<uintptr_t>())
      .def("stats", unlocked(&Allocator::stats))
      .def("reset_peak", unlocked(&Allocator::reset_peak))
      .def("empty_cache", unlocked(&Allocator::empty_cache))
      .def("close", &Handle<Allocator>::close);

  nb::class_<Scheduler>(module, "Scheduler")
      .def(nb::new_([](nb::handle backend, size_t threads, bool spin, int eventfd) {
             auto device = process::make<Device>(backend_of(backend), spin, eventfd);
             return process::make<Scheduler>(std::move(device), threads);
           }),
           "backend"_a, "threads"_a, "spin"_a, "eventfd"_a)
      .def("drain", drain)
      .def("notices", notices)
      .def("pause", &Scheduler::pause)
      .def("wait_idle",
           [](Scheduler& self, double timeout) {
             return without_gil([&] { return self.wait_idle(timeout); });
           })
      .def("resume", &Scheduler::resume)
      .def("at_rest", &Scheduler::at_rest)
      .def("start_trace", [](Scheduler& self, size_t limit,
                             bool nodes) { self.device->reports.start_trace(limit, nodes); })
      .def("stop_trace", stop_trace)
      .def("close", [](Scheduler& self) { without_gil([&] { self.close(); }); });

  nb::list bounds;
  for (size_t i = 0; i < Histogram::kBounds; ++i) bounds.append(Histogram::bound_ns(i) / 1e9);
  module.attr("LATENCY_BOUNDS") = bounds;
}

}  // namespace opstage
