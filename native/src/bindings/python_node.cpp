#include "bindings/python_node.hpp"

#include <cstring>

#include "bindings/arrays.hpp"
#include "ops/call.hpp"

namespace opstage {
namespace {

// Python may keep this for longer than the call lasts. The GIL guards it.
struct CallHandle {
  Call& get() const { return call ? *call : throw Error("this call of the op has ended"); }

  template <class Work>
  auto unlocked(Work work) {
    Call& live = get();
    const std::shared_ptr<void> use = uses;
    return without_gil([&] { return work(live); });
  }

  void end() {
    call = nullptr;
    while (uses.use_count() > 1) without_gil([] { usleep(100); });  // The op's own threads.
  }

  Call* call;
  std::shared_ptr<void> uses = std::make_shared<char>();
};

class PythonNode final : public Node {
 public:
  PythonNode(const NodeSpec& spec, nb::handle execute, nb::handle infer, bool thread_safe)
      : Node(spec, thread_safe),
        execute_(share(execute)),
        infer_(infer.is_none() ? nullptr : share(infer)) {}

  void execute(Call& call) override {
    with_gil([&] {
      const nb::object handle = nb::cast(CallHandle{&call});
      try {
        call_python(shared(execute_), handle);
      } catch (nb::python_error& error) {
        call.fail(from_python(error));
      }
      without_gil([&] { call.join(nullptr); });
      nb::cast<CallHandle&>(handle).end();
    });
  }

  void infer_shapes(Shapes& shapes) override {
    using List = std::vector<std::optional<Shape>>;
    List given(shapes.inputs.size());
    for (size_t slot = 0; slot < given.size(); ++slot) {
      if (shapes.inputs[slot].rank > 0) given[slot] = shapes.sizes[slot];
    }
    List found = with_gil([&] { return nb::cast<List>(call_python(shared(infer_), given)); });
    found.resize(shapes.outputs.size());
    shapes.outputs = std::move(found);
  }

  bool infers_shapes() const override { return infer_ != nullptr; }
  bool needs_gil() const override { return true; }
  void destroy() override {
    execute_.reset();
    infer_.reset();
  }

 private:
  std::shared_ptr<void> execute_, infer_;
};

void set_output(CallHandle& self, size_t slot, nb::handle array) {
  std::vector<nb::object> keep;
  const Value value = to_value(array, keep);
  self.unlocked([&](Call& call) {
    if (value.type != call.output_type(slot)) throw Error("an output has the wrong type");
    const TensorView& output = call.output(slot, value.shape);
    for (size_t i = 0; i < value.strings.size(); ++i) call.set_string(slot, i, value.strings[i]);
    const size_t size = byte_size(value.type, value.shape);
    if (size) std::memcpy(output.data, value.data, size);
  });
}

nb::object allocate(CallHandle& self, int type, const Shape& shape) {
  auto block = self.unlocked([&](Call& call) { return call.allocate(byte_size(type, shape)); });
  void* data = block->data;
  return to_python({Value::Kind::tensor, type, shape, data, std::move(block)});
}

void launch(CallHandle& self, Stream& stream, nb::handle function, bool background) {
  auto work = [function = share(function)] { with_gil([&] { call_python(shared(function)); }); };
  self.unlocked([&](Call& call) {
    background ? call.launch_background(stream, work) : call.launch(stream, work);
  });
}

void join(CallHandle& self, Stream* stream) {
  self.unlocked([&](Call& call) {
    call.join(stream);
    call.throw_if_failed();
  });
}

void parallel_for(CallHandle& self, size_t count, nb::handle work) {
  self.unlocked([&](Call& call) {
    try {
      call.parallel_for(
          count, [&](size_t from, size_t to) { with_gil([&] { call_python(work, from, to); }); });
    } catch (const Error& error) {
      call.fail(error);  // Before Python sees it, so that the cause is the op's own exception.
      throw;
    }
  });
}

}  // namespace

std::shared_ptr<Node> make_python_node(const NodeSpec& spec, nb::handle execute, nb::handle infer,
                                       bool thread_safe) {
  return process::make<PythonNode>(spec, execute, infer, thread_safe);
}

void bind_python_ops(nb::module_& module) {
  nb::class_<Event>(module, "Event");
  nb::class_<CallHandle>(module, "Call")
      .def("input_count", [](CallHandle& self) { return self.get().inputs().size(); })
      .def("input",
           [](CallHandle& self, size_t slot) {
             auto inputs = self.get().inputs();
             const bool present = slot < inputs.size() && inputs[slot].if_present();
             return present ? read_only_copy(inputs[slot]) : nb::none();
           })
      .def("output_types",
           [](CallHandle& self) {
             std::vector<int> types(self.get().output_count());
             for (size_t i = 0; i < types.size(); ++i) types[i] = self.get().output_type(i);
             return types;
           })
      .def("set_output", set_output)
      .def("allocate", allocate)
      .def("cancelled", [](CallHandle& self) { return self.get().cancelled(); })
      .def("stream", [](CallHandle& self) { return self.get().main_stream().shared_from_this(); })
      .def("attached_stream",
           [](CallHandle& self, const std::string& key) {
             Stream* stream = self.unlocked([&](Call& call) { return call.attached_stream(key); });
             return stream ? stream->shared_from_this() : nullptr;
           })
      .def("launch", launch)
      .def("join", join, "stream"_a.none())
      .def("record",
           [](CallHandle& self, Stream& stream) {
             return self.unlocked([&](Call& call) { return call.record(stream); });
           })
      .def("wait",
           [](CallHandle& self, Stream& stream, const Event& event) {
             self.unlocked([&](Call& call) { call.wait(stream, event); });
           })
      .def("parallel_for", parallel_for);
}

}  // namespace opstage
