// Libraries, their ops, and nodes.
#include "bindings/arrays.hpp"
#include "bindings/python_node.hpp"
#include "ops/host.hpp"
#include "ops/native_node.hpp"
#include "ort/weights.hpp"

namespace opstage {
namespace {

// Its texts are copies, so it can be read after its library has gone.
struct Op {
  std::shared_ptr<Library> library() const {
    auto open = weak.lock();
    return open ? open : throw Error("the op's library is closed");
  }
  std::weak_ptr<Library> weak;
  opstage_op hooks;
  std::string domain, name, signature;
};

using Tensors = std::vector<std::optional<std::pair<int, Shape>>>;

InputKey key_of(const Tensors& tensors) {
  InputKey key;
  for (auto& tensor : tensors) {
    key.insert(key.end(), {tensor ? tensor->first : 0, tensor ? std::ssize(tensor->second) : 0});
    if (tensor) key.insert(key.end(), tensor->second.begin(), tensor->second.end());
  }
  return key;
}

Tensors tensors_of(const InputKey& key) {
  Tensors tensors;
  for (auto at = key.begin(); at != key.end(); at += 2 + at[1]) {
    auto& tensor = tensors.emplace_back();
    if (at[0]) tensor.emplace(int(at[0]), Shape(at + 2, at + 2 + at[1]));
  }
  return tensors;
}

NativeNode& native(Node& node) {
  auto* found = dynamic_cast<NativeNode*>(&node);
  return found ? *found : throw Error("an op in Python has no native state");
}

std::shared_ptr<Node> make_native(const NodeSpec& spec, const Op& op, nb::dict given,
                                  std::shared_ptr<Turns> turns, nb::handle abandoned) {
  auto attributes = std::make_unique<Attributes>();
  for (auto [name, arrays] : given) {
    std::vector<nb::object> keep;
    for (nb::handle array : arrays) {
      attributes->add(nb::cast<std::string>(name), to_value(array, keep));
    }
  }
  const auto give_up = [abandoned = share(abandoned)] {
    return with_gil([&] { return nb::cast<bool>(call_python(shared(abandoned))); });
  };
  return without_gil([&] {
    return process::make<NativeNode>(spec, op.hooks, op.library(), std::move(attributes), turns,
                                     give_up);
  });
}

void prepare(Node& node, nb::dict arrays, nb::dict stored) {
  auto constants = std::make_unique<Constants>();
  for (auto [index, array] : arrays) {
    std::vector<nb::object> keep;
    constants->tensors.try_emplace(nb::cast<size_t>(index), to_value(array, keep));
  }
  for (auto [index, tensor] : stored) {
    const auto [type, shape, handle] = nb::cast<std::tuple<int, Shape, Handle<ort::Blob>*>>(tensor);
    const auto blob = handle->get();
    constants->tensors.try_emplace(nb::cast<size_t>(index), type, shape, blob->bytes(), blob);
  }
  without_gil([&] { native(node).prepare(std::move(constants)); });
}

void set_kernels(Node& node, const std::vector<std::pair<Tensors, Op>>& given) {
  without_gil([&] {
    std::vector<std::shared_ptr<const Kernel>> kernels;
    for (auto& [tensors, op] : given) {
      kernels.push_back(std::make_shared<Kernel>(Kernel{key_of(tensors), op.hooks, op.library()}));
    }
    node.set_kernels(std::move(kernels));
  });
}

void bind_libraries(nb::module_& module) {
  using Open = Handle<Library>;
  nb::class_<Open>(module, "Library")
      .def(nb::new_([](nb::handle path, bool pinned) {
             const nb::bytes name(nb::module_::import_("os").attr("fsencode")(path));
             return Open{without_gil([&] { return process::make<Library>(name.c_str(), pinned); })};
           }),
           "path"_a, "pinned"_a = false)
      .def("symbol",
           [](Open& self, const std::string& name) {
             auto library = self.get();
             return without_gil([&] { return uintptr_t(library->symbol(name.c_str())); });
           })
      .def("ops",
           [](Open& self) {
             auto library = self.get();
             std::vector<Op> ops;
             for (auto& op : without_gil([&] { return library->ops(host()); })) {
               ops.push_back({library, op, op.domain, op.name, op.signature});
             }
             return ops;
           })
      .def("close", &Open::close);

  nb::class_<Turns>(module, "Turns").def(nb::new_([] { return process::make<Turns>(); }));

  nb::class_<Op>(module, "Op")
      .def_prop_ro("domain", [](Op& op) { return lenient_text(op.domain); })
      .def_prop_ro("name", [](Op& op) { return lenient_text(op.name); })
      .def_prop_ro("signature", [](Op& op) { return lenient_text(op.signature); })
      .def_prop_ro("has_state", [](Op& op) { return op.hooks.serialize != nullptr; })
      .def_prop_ro("reads_constants", [](Op& op) { return op.hooks.prepare_constants != nullptr; })
      .def_prop_ro("row_wise", [](Op& op) { return (op.hooks.flags & OPSTAGE_ROW_WISE) != 0; })
      .def_prop_ro("layout", [](Op& op) {
        return std::pair(op.hooks.instance_size, op.hooks.instance_alignment);
      });
}

}  // namespace

void bind_ops(nb::module_& module) {
  bind_libraries(module);

  nb::class_<NodeSpec>(module, "NodeSpec")
      .def(nb::init<std::string, std::string, std::vector<bool>, std::vector<bool>,
                    std::vector<NodeSpec::Types>>(),
           "type"_a, "label"_a, "inputs"_a, "outputs"_a, "overloads"_a);

  nb::class_<Node>(module, "Node")
      .def_static("native", make_native)
      .def_static("python", make_python_node, "spec"_a, "execute"_a, "infer"_a.none(),
                  "thread_safe"_a)
      .def_prop_ro("infers_shapes", &Node::infers_shapes)
      .def("prepare", prepare)
      .def("serialize",
           [](Node& node) {
             const std::string state = without_gil([&] { return native(node).serialize(); });
             return nb::bytes(state.data(), state.size());
           })
      .def("deserialize",
           [](Node& node, nb::bytes state) {
             const std::string_view bytes(state.c_str(), state.size());
             without_gil([&] { native(node).deserialize(bytes); });
           })
      .def("profile",
           [](Node& node) {
             std::vector<std::pair<Tensors, uint64_t>> profile;
             for (auto& [key, count] : node.profile()) profile.emplace_back(tensors_of(key), count);
             return profile;
           })
      .def("set_kernels", set_kernels)
      .def("destroy", [](Node& node) { without_gil([&] { node.destroy(); }); });
}

}  // namespace opstage
