#include "ops/host.hpp"

#include <cstring>

#include "ops/call.hpp"
#include "ops/native_node.hpp"

struct opstage_status {
  std::string message;
};

namespace opstage {
namespace {

Call& real(opstage_context* p) { return *reinterpret_cast<Call*>(p); }
Shapes& real(opstage_shapes* p) { return *reinterpret_cast<Shapes*>(p); }
opstage_stream* opaque(Stream* p) { return reinterpret_cast<opstage_stream*>(p); }

Stream& real(opstage_stream* p) {
  if (!p) throw Error("it used a stream that it did not get; test what attached_stream gives");
  return *reinterpret_cast<Stream*>(p);
}

// No exception may cross into an op, so it fails the call instead, and the op gets a null.
template <class Service>
auto serve(opstage_context* context, Service service) -> decltype(service(real(context))) {
  try {
    return service(real(context));
  } catch (...) {
    real(context).fail(current_error());
    return {};
  }
}

std::function<void()> as_work(opstage_work work, opstage_cleanup cleanup, void* data) {
  std::shared_ptr<void> owned(data, cleanup ? cleanup : [](void*) {});
  if (!work) throw Error("it launched a null function");
  return [work, owned = std::move(owned)] { check(work(owned.get())); };
}

template <void (Call::*launch)(Stream&, std::function<void()>)>
int launch_by(opstage_context* context, opstage_stream* stream, opstage_work work,
              opstage_cleanup cleanup, void* data) {
  return serve(context, [&](Call& call) {
    auto owned = as_work(work, cleanup, data);
    (call.*launch)(real(stream), std::move(owned));
    return 1;
  });
}

const opstage_host kHost{
    .struct_size = sizeof(opstage_host),
    .abi_version = OPSTAGE_ABI_VERSION,
    .error =
        [](const char* message) {
          return std::make_unique<opstage_status>(opstage_status{message ? message : ""}).release();
        },
    .attribute =
        [](const opstage_attributes* attributes, const char* name, size_t index) {
          return reinterpret_cast<const Attributes*>(attributes)->find(name ? name : "", index);
        },
    .input_count = [](opstage_context* c) { return real(c).inputs().size(); },
    .input =
        [](opstage_context* c, size_t index) {
          auto inputs = real(c).inputs();
          return index < inputs.size() ? inputs[index].if_present() : nullptr;
        },
    .output_count = [](opstage_context* c) { return real(c).output_count(); },
    .output_type = [](opstage_context* c, size_t index) { return real(c).output_type(index); },
    .output =
        [](opstage_context* c, size_t index, const int64_t* shape, size_t rank) {
          return serve(c,
                       [&](Call& call) { return call.output(index, {shape, rank}).if_present(); });
        },
    .set_string =
        [](opstage_context* c, size_t index, size_t element, const char* data, size_t size) {
          return serve(c, [&](Call& call) {
            call.set_string(index, element, {data, size});
            return 1;
          });
        },
    .workspace =
        [](opstage_context* c, size_t size) {
          return serve(c, [&](Call& call) { return call.workspace(size); });
        },
    .persistent =
        [](opstage_context* c, const char* key, size_t size) {
          return serve(c, [&](Call& call) { return call.persistent(key ? key : "", size); });
        },
    .arguments =
        [](opstage_context* c, const void* data, size_t size) {
          return serve(c, [&](Call& call) { return call.arguments(data, size); });
        },
    .cancelled = [](opstage_context* c) { return int(real(c).cancelled()); },
    .shapes_input_count = [](opstage_shapes* s) { return real(s).inputs.size(); },
    .shapes_input = [](opstage_shapes* s, size_t index) -> const opstage_tensor* {
      auto& inputs = real(s).inputs;
      return index < inputs.size() && inputs[index].type ? &inputs[index] : nullptr;
    },
    .shapes_output_count = [](opstage_shapes* s) { return real(s).outputs.size(); },
    .shapes_set_output =
        [](opstage_shapes* s, size_t index, const int64_t* shape, size_t rank) {
          // A rank of -1, passed on from an input, says nothing.
          if (index >= real(s).outputs.size() || rank > INT32_MAX) return;
          real(s).outputs[index].emplace(shape, shape + rank);
        },
    .stream = [](opstage_context* c) { return opaque(&real(c).main_stream()); },
    .attached_stream =
        [](opstage_context* c, const char* key) {
          return serve(c, [&](Call& call) { return opaque(call.attached_stream(key ? key : "")); });
        },
    .stream_id = [](opstage_stream* s) { return s ? real(s).id : 0; },
    .launch = launch_by<&Call::launch>,
    .launch_background = launch_by<&Call::launch_background>,
    .join =
        [](opstage_context* c, opstage_stream* stream) {
          return serve(c, [&](Call& call) {
            call.join(stream ? &real(stream) : nullptr);
            return int(!call.failed());
          });
        },
    .record =
        [](opstage_context* c, opstage_stream* stream) {
          return serve(c, [&](Call& call) {
            return reinterpret_cast<opstage_event*>(&call.record(real(stream)));
          });
        },
    .wait =
        [](opstage_context* c, opstage_stream* stream, opstage_event* event) {
          return serve(c, [&](Call& call) {
            if (!event) throw Error("it waited for a null event");
            call.wait(real(stream), *reinterpret_cast<Event*>(event));
            return 1;
          });
        },
    .parallel_for =
        [](opstage_context* c, size_t count, opstage_range_work work, void* data) {
          return serve(c, [&](Call& call) {
            call.parallel_for(count, [&](size_t from, size_t to) { check(work(data, from, to)); });
            return 1;
          });
        },
    .write =
        [](opstage_writer* writer, const void* data, size_t size) {
          reinterpret_cast<std::string*>(writer)->append(static_cast<const char*>(data), size);
        },
    .stream_handle =
        [](opstage_stream* s) { return reinterpret_cast<void*>(s ? real(s).handle : 0); },
    .constant =
        [](const opstage_constants* constants, size_t index) {
          return reinterpret_cast<const Constants*>(constants)->find(index);
        },
    .release_persistent =
        [](opstage_context* c, const char* key) {
          return serve(c, [&](Call& call) {
            call.release_persistent(key ? key : "");
            return 1;
          });
        },
};

}  // namespace

const opstage_host& host() { return kHost; }

void check(opstage_status* status) {
  if (status) throw Error(std::unique_ptr<opstage_status>(status)->message);
}

}  // namespace opstage
