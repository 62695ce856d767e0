// ONNX Runtime's environment and sessions.
#include <nanobind/stl/variant.h>

#include "bindings/python.hpp"
#include "ort/session.hpp"

namespace opstage {
namespace {

using ort::Session;
using Environment = Handle<ort::Environment>;

std::string path_of(nb::handle path) {
  return nb::bytes(nb::module_::import_("os").attr("fsencode")(path)).c_str();
}

std::shared_ptr<Session> make_session(Environment& environment, nb::handle model, int threads,
                                      int optimization, ort::Entries config,
                                      std::vector<std::pair<std::string, ort::Entries>> providers,
                                      bool plan_memory, nb::handle save_to,
                                      std::vector<std::shared_ptr<Node>> nodes,
                                      const std::vector<Handle<Library>*>& libraries,
                                      uintptr_t gpu_stream) {
  ort::SessionSettings settings{threads, optimization, std::move(config), std::move(providers),
                                plan_memory};
  if (!save_to.is_none()) settings.save_to = path_of(save_to);
  settings.gpu_stream = gpu_stream;
  settings.nodes = std::move(nodes);
  for (auto* library : libraries) settings.libraries.push_back(library->get());
  const bool is_path = !nb::isinstance<nb::bytes>(model);
  const std::string path = is_path ? path_of(model) : "";
  const std::string_view source =
      is_path ? path : std::string_view(PyBytes_AS_STRING(model.ptr()), nb::len(model));
  auto shared = environment.get();
  return without_gil([&] {
    return process::make<Session>(std::move(shared), source, is_path, std::move(settings));
  });
}

nb::object to_tuple(const ort::Type& type) {
  return nb::make_tuple(type.kind, type.element, type.shape,
                        type.item ? to_tuple(*type.item) : nb::none());
}

template <Session::Side side>
nb::list describe(Session& session) {
  nb::list values;
  for (auto& [name, type] : session.describe(side)) {
    values.append(nb::make_tuple(lenient_text(name), to_tuple(type)));
  }
  return values;
}

nb::tuple metadata(Session& session) {
  const ort::Metadata metadata = session.metadata();
  nb::dict pairs;
  nb::list texts;
  for (auto& [key, value] : metadata.pairs) pairs[lenient_text(key)] = lenient_text(value);
  for (auto& text : metadata.texts) texts.append(lenient_text(text));
  return nb::make_tuple(pairs, texts, metadata.version);
}

}  // namespace

void bind_sessions(nb::module_& module) {
  nb::class_<Environment>(module, "Environment")
      .def(nb::new_([](nb::handle path, int threads) {
             const std::string library = path_of(path);
             return Environment{
                 without_gil([&] { return process::make<ort::Environment>(library, threads); })};
           }),
           "path"_a, "threads"_a)
      .def_prop_ro("threads", [](Environment& self) { return self.get()->threads; })
      .def("providers", [](Environment& self) { return self.get()->providers(); })
      .def("serve_memory",
           [](Environment& self, int ordinal) { self.get()->serve_memory(ordinal); })
      .def("close", &Environment::close);

  nb::class_<Session>(module, "Session")
      .def(nb::new_(&make_session), "environment"_a, "model"_a, "threads"_a, "optimization"_a,
           "config"_a, "providers"_a, "plan_memory"_a, "save_to"_a.none(), "nodes"_a, "libraries"_a,
           "gpu_stream"_a = 0)
      .def("inputs", describe<Session::Side::inputs>)
      .def("defaults", describe<Session::Side::defaults>)
      .def("outputs", describe<Session::Side::outputs>)
      .def("metadata", metadata)
      .def("close", [](Session& session) { without_gil([&] { session.close(); }); });
}

}  // namespace opstage
