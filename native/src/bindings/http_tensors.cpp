// Tensors to and from the bodies of HTTP requests. Large ones are worked on without the GIL.
#include "bindings/arrays.hpp"
#include "bindings/json_tensors.hpp"
#include "bindings/strings.hpp"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/ndarraytypes.h>

#include <cstring>
#include <span>

namespace opstage {
namespace {

// Below this many bytes, giving up the GIL would cost more than the work.
constexpr size_t kBrief = 64 << 10;
// The most strings, and about the most of their bytes, that are handled with the GIL at a stretch.
constexpr size_t kStringsATurn = 2048, kBytesATurn = 256 << 10;
constexpr size_t kNumbersAPiece = 16384;

template <class Work>
auto apart_if(bool large, Work work) {
  return large ? without_gil(work) : work();
}

class Bytes {
 public:
  explicit Bytes(nb::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_SIMPLE)) throw nb::python_error();
  }
  Bytes(const Bytes&) = delete;
  ~Bytes() { PyBuffer_Release(&view_); }

  std::string_view part(size_t start, size_t end) const {
    if (start > end || end > size_t(view_.len)) throw nb::index_error("outside the body");
    return {static_cast<const char*>(view_.buf) + start, end - start};
  }

 private:
  Py_buffer view_;
};

// A plain, contiguous numpy array, whose caller keeps it.
struct Elements {
  Elements(nb::handle object, int type) {
    if (Value value; type != OPSTAGE_STRING && !try_borrow(object.ptr(), type, {}, value))
      throw nb::type_error("not a contiguous array of that type");
    auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
    if (type == OPSTAGE_STRING &&
        (std::strcmp(Py_TYPE(array)->tp_name, "numpy.ndarray") ||
         PyArray_TYPE(array) != NPY_OBJECT || !PyArray_IS_C_CONTIGUOUS(array)))
      throw nb::type_error("not a contiguous array of strings");
    data = PyArray_DATA(array);
    shape = {PyArray_DIMS(array), size_t(PyArray_NDIM(array))};
    count = element_count(shape);
  }
  void* data;
  std::span<const int64_t> shape;
  size_t count;
};

// Fills an array with strings, a few at a time. The caller need not have the GIL.
class StringSink {
 public:
  explicit StringSink(const Elements& array) : slots_(static_cast<PyObject**>(array.data)) {}

  // Takes what has been added to `text` since the last call.
  void end_string() {
    ends_.push_back(text.size());
    if (ends_.size() == kStringsATurn || text.size() > kBytesATurn) flush();
  }
  void flush() {
    with_gil([&] {
      Converter converter;
      for (size_t start = 0; const size_t end : ends_) {
        try {
          nb::object made = converter.decode(std::string_view(text).substr(start, end - start));
          Py_XSETREF(slots_[filled_], made.release().ptr());
        } catch (nb::python_error& error) {
          if (!error.matches(PyExc_UnicodeError)) throw;
          throw Error("string " + std::to_string(filled_) +
                      ", which is not UTF-8, as ONNX requires");
        }
        ++filled_, start = end;
      }
    });
    text.clear(), ends_.clear();
  }
  std::string text;

 private:
  PyObject** slots_;
  size_t filled_ = 0;
  std::vector<size_t> ends_;
};

nb::bytes outline_request(nb::handle body, size_t end, size_t limit) {
  const Bytes bytes(body);
  const std::string_view text = bytes.part(0, end);
  const std::string outline =
      apart_if(end > kBrief, [&] { return json::Outline(text, limit).make(); });
  return nb::bytes(outline.data(), outline.size());
}

void read_json(nb::handle body, size_t start, size_t end, nb::handle into, int type) {
  const Bytes bytes(body);
  const Elements array(into, type);
  json::Cursor in(bytes.part(start, end));
  apart_if(end > kBrief, [&] {
    if (type != OPSTAGE_STRING) return json::read_numbers(in, type, array.shape, array.data);
    StringSink sink(array);
    json::Walk(in, array.shape, [&](size_t) {
      if (in.peek() != '"') json::misfit(in.scalar(), "not a string");
      in.string(&sink.text);
      sink.end_string();
    }).all();
    sink.flush();
  });
}

void read_strings(nb::handle body, size_t start, size_t end, nb::handle into) {
  const Bytes bytes(body);
  const Elements array(into, OPSTAGE_STRING);
  std::string_view rest = bytes.part(start, end);
  apart_if(end > kBrief, [&] {
    StringSink sink(array);
    for (size_t index = 0; index < array.count; ++index) {
      uint32_t size = 0;
      rest.copy(reinterpret_cast<char*>(&size), sizeof size);
      if (rest.size() < sizeof size + size)
        throw Error("bytes that end inside string " + std::to_string(index) + " of " +
                    std::to_string(array.count));
      sink.text += rest.substr(sizeof size, size);
      sink.end_string();
      rest.remove_prefix(sizeof size + size);
    }
    sink.flush();
  });
  if (!rest.empty())
    throw Error(std::to_string(rest.size()) + " bytes after its " + std::to_string(array.count) +
                " strings");
}

void write_tensor(nb::handle from, int type, bool binary, bool apart, nb::handle extend) {
  const Elements array(from, type);
  std::string text(!binary, '[');
  const auto send_if_past = [&](size_t most) {
    if (text.size() <= most) return;
    call_python(extend, nb::bytes(text.data(), text.size()));
    text.clear();
  };
  if (type == OPSTAGE_STRING) {
    Converter converter;
    for (size_t at = 0; at < array.count; ++at) {
      const nb::object each = nb::borrow(static_cast<PyObject**>(array.data)[at]);
      if (binary) {
        const uint32_t size = converter.encoded_size(each);
        text.append(reinterpret_cast<const char*>(&size), sizeof size);
      } else {
        text.append(at != 0, ',') += '"';
      }
      converter.each_piece(each, [&](std::string_view piece) {
        binary ? void(text += piece) : json::append_escaped(text, piece);
        send_if_past(kBytesATurn);
      });
      text.append(!binary, '"');
    }
  } else {
    for (size_t at = 0; at < array.count; at += kNumbersAPiece) {
      send_if_past(kBrief);
      const size_t end = std::min(array.count, at + kNumbersAPiece);
      apart_if(apart, [&] { json::append_numbers(text, type, array.data, at, end); });
    }
  }
  text.append(!binary, ']');
  send_if_past(0);
}

}  // namespace

void bind_http_tensors(nb::module_& module) {
  module.def("outline_request", outline_request);
  module.def("read_json", read_json);
  module.def("read_strings", read_strings);
  module.def("write_tensor", write_tensor);
}

}  // namespace opstage
