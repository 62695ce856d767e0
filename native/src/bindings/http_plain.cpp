// Short cuts for the commonest HTTP request: small, whole, and only numbers in JSON. Each gives
// None for anything else, errors included, and leaves that to the general code in
// `opstage.serving`.
#include "bindings/arrays.hpp"
#include "bindings/json_tensors.hpp"

namespace opstage {
namespace {

constexpr size_t kMostBytes = 64 << 10, kMostValues = 4096, kLongestName = 256;

constexpr std::pair<std::string_view, int> kDatatypes[] = {
    {"FP32", OPSTAGE_FLOAT32}, {"INT64", OPSTAGE_INT64},   {"INT32", OPSTAGE_INT32},
    {"FP64", OPSTAGE_FLOAT64}, {"FP16", OPSTAGE_FLOAT16},  {"BF16", OPSTAGE_BFLOAT16},
    {"BOOL", OPSTAGE_BOOL},    {"INT8", OPSTAGE_INT8},     {"INT16", OPSTAGE_INT16},
    {"UINT8", OPSTAGE_UINT8},  {"UINT16", OPSTAGE_UINT16}, {"UINT32", OPSTAGE_UINT32},
    {"UINT64", OPSTAGE_UINT64}};

bool is_word(char c) {
  return c == '-' || c == '_' || (c >= '0' && c <= '9') || ((c | 32) >= 'a' && (c | 32) <= 'z');
}

// All of it must be digits.
bool to_size(std::string_view text, size_t& size) {
  const auto read = std::from_chars(text.data(), text.data() + text.size(), size);
  return read.ec == std::errc() && read.ptr == text.data() + text.size();
}

nb::object split_plain(const nb::bytes& data) {
  constexpr std::string_view kBefore = "POST /", kAfter = " HTTP/1.1\r\n";
  std::string_view rest(data.c_str(), data.size());
  if (rest.size() > kMostBytes || !rest.starts_with(kBefore)) return nb::none();
  rest.remove_prefix(kBefore.size() - 1);
  const auto in_path = [](char c) { return is_word(c) || c == '/' || c == '.' || c == '%'; };
  const std::string_view url(rest.begin(), std::find_if_not(rest.begin(), rest.end(), in_path));
  if (!rest.substr(url.size()).starts_with(kAfter)) return nb::none();
  rest.remove_prefix(url.size() + kAfter.size());

  nb::dict headers;
  size_t hosts = 0, lengths = 0, length = 0;
  for (std::string name; !rest.starts_with("\r\n");) {
    name.assign(rest.begin(), std::find_if_not(rest.begin(), rest.end(), is_word));
    if (name.empty() || !rest.substr(name.size()).starts_with(": ")) return nb::none();
    rest.remove_prefix(name.size() + 2);
    const auto in_value = [](char c) { return c >= ' ' && c <= '~'; };
    const std::string_view value(rest.begin(),
                                 std::find_if_not(rest.begin(), rest.end(), in_value));
    if (!rest.substr(value.size()).starts_with("\r\n")) return nb::none();
    rest.remove_prefix(value.size() + 2);
    for (char& c : name) c = c >= 'A' && c <= 'Z' ? c | 32 : c;
    const std::string_view key = name;
    if (value.starts_with(' ') || value.ends_with(' ') || key == "transfer-encoding" ||
        key == "upgrade" || (key.ends_with("connection") && value != "keep-alive") ||
        (key == "content-length" && (++lengths, !to_size(value, length))))
      return nb::none();
    hosts += key == "host";
    headers[nb::bytes(key.data(), key.size())] = nb::bytes(value.data(), value.size());
  }
  rest.remove_prefix(2);
  if (hosts != 1 || lengths != 1 || length != rest.size()) return nb::none();
  return nb::make_tuple(nb::bytes(url.data(), url.size()), headers,
                        nb::bytearray(rest.data(), rest.size()));
}

// Null if it is long, or is not UTF-8.
nb::object read_name(json::Cursor& in) {
  std::string text;
  if (in.string(&text).size() > kLongestName) return {};
  nb::object name = nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), nullptr));
  if (!name) PyErr_Clear();
  return name;
}

// `room` is how many more values the body could hold.
bool read_input(json::Cursor& in, nb::dict& inputs, size_t& room) {
  nb::object name, array;
  std::optional<Shape> shape;
  size_t count = 1;
  int type = 0;
  if (!in.take('{')) return false;
  do {
    const std::string_view key = in.string();
    if (!in.take(':')) return false;
    if (key == R"("name")") {
      if (!(name = read_name(in))) return false;
    } else if (key == R"("datatype")" && !type) {
      const std::string_view quoted = in.string();
      for (const auto& [datatype, code] : kDatatypes)
        if (quoted.substr(1, quoted.size() - 2) == datatype) type = code;
      if (!type) return false;
    } else if (key == R"("shape")" && !shape && in.take('[') && in.peek() != ']') {
      shape.emplace();
      do {
        size_t size = 0;
        if (!to_size(in.scalar(), size) || !size || size > room || (count *= size) > room)
          return false;
        shape->push_back(size);
      } while (shape->size() < 32 && in.take(','));
      if (!in.take(']')) return false;
    } else if (key == R"("data")" && shape && type && !array) {
      Value value;
      array = empty_array(type, *shape);
      if (!try_borrow(array.ptr(), type, {}, value)) return false;
      json::read_numbers(in, type, *shape, value.data);
    } else {
      return false;
    }
  } while (in.take(','));
  if (!in.take('}') || !name || !array || inputs.contains(name)) return false;
  room -= count;
  inputs[name] = array;
  return true;
}

nb::object read_plain(nb::handle body) try {
  std::string_view text;
  if (PyBytes_Check(body.ptr())) text = {PyBytes_AS_STRING(body.ptr()), nb::len(body)};
  if (PyByteArray_Check(body.ptr())) text = {PyByteArray_AS_STRING(body.ptr()), nb::len(body)};
  json::Cursor in(text);
  if (text.size() > kMostBytes || !in.take('{')) return nb::none();
  nb::object id = nb::none();
  nb::dict inputs;
  size_t room = text.size() / 2;
  do {
    const std::string_view key = in.string();
    if (!in.take(':')) return nb::none();
    if (key == R"("id")") {
      if (!(id = read_name(in))) return nb::none();
      continue;
    }
    if (key != R"("inputs")" || inputs.size() || !in.take('[')) return nb::none();
    do {
      if (!read_input(in, inputs, room)) return nb::none();
    } while (in.take(','));
    if (!in.take(']')) return nb::none();
  } while (in.take(','));
  if (!in.take('}') || !in.ended() || !inputs.size()) return nb::none();
  return nb::make_tuple(id, inputs);
} catch (const Error&) {
  return nb::none();
}

void append_text(std::string& to, nb::handle text) {
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (!data) throw nb::python_error();
  json::append_escaped(to += '"', {data, size_t(size)});
  to += '"';
}

nb::object write_plain(nb::handle model, int64_t version, nb::handle id, const nb::dict& outputs) {
  std::string text;
  text.reserve(512);
  append_text(text += R"({"model_name":)", model);
  json::append_element(text += R"(,"model_version":")", version);
  text += R"(","outputs":[)";
  size_t values = 0;
  for (const auto [name, array] : outputs) {
    Value value;
    const auto* kind = std::find_if(kDatatypes, std::end(kDatatypes), [&](const auto& each) {
      return try_borrow(array.ptr(), each.second, {}, value);
    });
    if (kind == std::end(kDatatypes)) return nb::none();
    const size_t count = element_count(value.shape);
    if ((values += count) > kMostValues) return nb::none();
    append_text(text += text.back() == '[' ? R"({"name":)" : R"(,{"name":)", name);
    text.append(R"(,"datatype":")").append(kind->first).append(R"(","shape":[)");
    json::append_numbers(text, OPSTAGE_INT64, value.shape.data(), 0, value.shape.size());
    json::append_numbers(text += R"(],"data":[)", kind->second, value.data, 0, count);
    text += "]}";
  }
  text += ']';
  if (!id.is_none()) append_text(text += R"(,"id":)", id);
  text += '}';
  return nb::bytes(text.data(), text.size());
}

}  // namespace

void bind_http_plain(nb::module_& module) {
  module.def("split_plain", split_plain);
  module.def("read_plain", read_plain);
  module.def("write_plain", write_plain, "name"_a, "version"_a, "id"_a.none(), "outputs"_a);
}

}  // namespace opstage
