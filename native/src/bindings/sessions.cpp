// ONNX Runtime's environment and sessions.
#include <nanobind/stl/set.h>
#include <nanobind/stl/variant.h>

#include <system_error>

#include "bindings/arrays.hpp"
#include "ort/direct.hpp"
#include "ort/profile.hpp"
#include "ort/session.hpp"

namespace opstage {
namespace {

using ort::Session;
using Environment = Handle<ort::Environment>;
using Blob = Handle<ort::Blob>;
using Packs = Handle<ort::Packs>;
using Weight = std::tuple<std::string, int, std::vector<int64_t>, Blob*, bool, bool>;

std::string path_of(nb::handle path) {
  return nb::bytes(nb::module_::import_("os").attr("fsencode")(path)).c_str();
}

std::shared_ptr<Session> make_session(Environment& environment, nb::handle model, int threads,
                                      int optimization, ort::Entries config,
                                      std::vector<std::pair<std::string, ort::Entries>> providers,
                                      bool plan_memory, nb::handle save_to,
                                      std::vector<std::shared_ptr<Node>> nodes,
                                      const std::vector<Handle<Library>*>& libraries,
                                      uintptr_t gpu_stream, const std::vector<Weight>& weights,
                                      Packs* packs, bool on_demand) {
  ort::SessionSettings settings{threads, optimization, std::move(config), std::move(providers),
                                plan_memory};
  if (!save_to.is_none()) settings.save_to = path_of(save_to);
  settings.gpu_stream = gpu_stream;
  settings.nodes = std::move(nodes);
  for (auto* library : libraries) settings.libraries.push_back(library->get());
  for (auto& [name, type, shape, blob, packed, apart] : weights) {
    settings.weights.push_back({name, type, shape, blob->get(), packed, apart});
  }
  if (packs) settings.packs = packs->get();
  settings.on_demand = on_demand;
  ort::ModelBytes source;
  if (nb::isinstance<nb::bytes>(model)) {
    source = std::string_view(PyBytes_AS_STRING(model.ptr()), nb::len(model));
  } else if (nb::isinstance<Blob>(model)) {
    source = nb::cast<Blob&>(model).get();
  } else {
    source = path_of(model);
  }
  auto shared = environment.get();
  return without_gil([&] {
    return process::make<Session>(std::move(shared), std::move(source), std::move(settings));
  });
}

Blob open_blob(nb::handle path) try {
  const std::string name = path_of(path);
  return {without_gil([&] { return process::make<ort::Blob>(name); })};
} catch (const std::system_error& error) {
  errno = error.code().value();
  PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, path.ptr());
  throw nb::python_error();
}

nb::object view_of(Blob& blob) {
  const std::string_view bytes = blob.get()->bytes();
  return nb::steal(
      PyMemoryView_FromMemory(const_cast<char*>(bytes.data()), bytes.size(), PyBUF_READ));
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

nb::list run(Session& session, nb::dict inputs, const std::vector<std::string>& outputs) {
  std::vector<nb::object> keep;
  std::map<std::string, Value> given;
  for (auto [name, value] : inputs) given[nb::cast<std::string>(name)] = to_value(value, keep);
  nb::list made;
  for (Value& value : without_gil([&] { return ort::run_directly(session, given, outputs); })) {
    made.append(to_python(std::move(value)));
  }
  return made;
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
      .def_prop_ro("profiles_runs", [](Environment&) { return ort::can_profile_runs(); })
      .def("providers", [](Environment& self) { return self.get()->providers(); })
      .def("build",
           [](Environment&) {
             return ort::api_base->GetVersionString() + std::string(" ") +
                    ort::api.GetBuildInfoString();
           })
      .def("serve_memory",
           [](Environment& self, int ordinal) { self.get()->serve_memory(ordinal); })
      .def("close", &Environment::close);

  module.attr("MOST_MAPPED") = ort::kMostMapped;
  nb::class_<Blob>(module, "Blob")
      .def(nb::new_(&open_blob), "path"_a)
      .def("view", view_of)
      .def("page_out", [](Blob& self) { without_gil([blob = self.get()] { blob->page_out(); }); })
      .def("close", &Blob::close);

  nb::class_<Packs>(module, "Packs")
      .def(nb::new_([](Environment&) { return Packs{process::make<ort::Packs>()}; }),
           "environment"_a)
      .def("close", &Packs::close);

  nb::class_<Session>(module, "Session")
      .def(nb::new_(&make_session), "environment"_a, "model"_a, "threads"_a, "optimization"_a,
           "config"_a, "providers"_a, "plan_memory"_a, "save_to"_a.none(), "nodes"_a, "libraries"_a,
           "gpu_stream"_a = 0, "weights"_a = nb::tuple(), "packs"_a.none() = nb::none(),
           "on_demand"_a = false)
      .def("run", run)
      .def("inferred", &Session::inferred)
      .def("inputs", describe<Session::Side::inputs>)
      .def("defaults", describe<Session::Side::defaults>)
      .def("outputs", describe<Session::Side::outputs>)
      .def("metadata", metadata)
      .def("close", [](Session& session) { without_gil([&] { session.close(); }); });
}

}  // namespace opstage
