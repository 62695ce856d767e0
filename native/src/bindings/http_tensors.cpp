// Tensors to and from the bodies of HTTP requests. Large ones are worked on without the GIL.
#include "bindings/arrays.hpp"
#include "bindings/json_tensors.hpp"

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
      for (size_t start = 0; const size_t end : ends_) {
        PyObject* made = PyUnicode_DecodeUTF8(text.data() + start, end - start, nullptr);
        if (!made) {
          if (!PyErr_ExceptionMatches(PyExc_UnicodeError)) throw nb::python_error();
          PyErr_Clear();
          throw Error("string " + std::to_string(filled_) +
                      ", which is not UTF-8, as ONNX requires");
        }
        Py_XSETREF(slots_[filled_], made);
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

std::vector<std::string_view> some_strings(const Elements& array, size_t start) {
  std::vector<std::string_view> texts;
  const size_t end = std::min(array.count, start + kStringsATurn);
  for (size_t index = start, total = 0; index < end && total < kBytesATurn; ++index) {
    Py_ssize_t size = 0;
    const char* text = PyUnicode_AsUTF8AndSize(static_cast<PyObject**>(array.data)[index], &size);
    if (!text) throw nb::python_error();
    total += texts.emplace_back(text, size).size();
  }
  return texts;
}

nb::tuple write_piece(nb::handle from, int type, size_t start, bool binary, bool apart) {
  const Elements array(from, type);
  std::string text(!binary && !start, '[');
  size_t at = start;
  if (type == OPSTAGE_STRING) {
    const auto strings = some_strings(array, start);
    apart_if(apart, [&] {
      for (const std::string_view each : strings) {
        if (const uint32_t size = each.size(); binary) {
          text.append(reinterpret_cast<const char*>(&size), sizeof size).append(each);
        } else {
          json::append_string(text.append(at != 0, ','), each);
        }
        ++at;
      }
    });
  } else {
    at = std::min(array.count, start + kNumbersAPiece);
    apart_if(apart, [&] { json::append_numbers(text, type, array.data, start, at); });
  }
  if (!binary && at >= array.count) text += ']';
  return nb::make_tuple(nb::bytes(text.data(), text.size()), at < array.count ? at : 0);
}

}  // namespace

void bind_http_tensors(nb::module_& module) {
  module.def("outline_request", outline_request);
  module.def("read_json", read_json);
  module.def("read_strings", read_strings);
  module.def("write_piece", write_piece);
}

}  // namespace opstage
