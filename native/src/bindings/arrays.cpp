#include "bindings/arrays.hpp"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <cstring>

#include "bindings/gpu_tensor.hpp"
#include "bindings/strings.hpp"

namespace opstage {
namespace {

std::vector<PyArray_Descr*> dtypes;  // By ONNX's type number.

PyArrayObject* as_array(nb::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

bool has_type(PyArrayObject* array, int type) {
  PyArray_Descr* dtype = PyArray_DESCR(array);
  // `long long` and `long` are distinct types to numpy, and the same to us.
  return dtype == dtypes[type] ||
         (dtype->kind == dtypes[type]->kind &&
          (dtype->kind != 'V' || dtype->typeobj == dtypes[type]->typeobj) &&
          PyArray_EquivTypes(dtype, dtypes[type]));
}

Value borrowed(PyArrayObject* array, int type) {
  const npy_intp* sizes = PyArray_DIMS(array);
  return {Value::Kind::tensor, type, Shape(sizes, sizes + PyArray_NDIM(array)),
          PyArray_DATA(array)};
}

// numpy gives each element a byte, where ONNX packs the small ones from the low bits up.
nb::object packed(const Value& value, size_t count, size_t bits) {
  nb::object bytes = nb::steal(PyBytes_FromStringAndSize(nullptr, (count * bits + 7) / 8 + 1));
  if (!bytes) throw nb::python_error();
  auto* to = reinterpret_cast<uint8_t*>(PyBytes_AS_STRING(bytes.ptr()));
  std::memset(to, 0, PyBytes_GET_SIZE(bytes.ptr()));
  for (size_t i = 0; i < count; ++i) {
    to[i * bits / 8] |= (static_cast<uint8_t*>(value.data)[i] & ((1 << bits) - 1)) << i * bits % 8;
  }
  return bytes;
}

nb::object new_array(int type, std::span<const int64_t> shape, void* data) {
  element_bits(type);  // Refuses a type that we do not know.
  Py_INCREF(dtypes[type]);
  PyObject* array =
      PyArray_NewFromDescr(&PyArray_Type, dtypes[type], int(shape.size()), shape.data(), nullptr,
                           data, data ? NPY_ARRAY_CARRAY : 0, nullptr);
  return array ? nb::steal(array) : throw nb::python_error();
}

nb::object copied(int type, std::span<const int64_t> shape, const void* data,
                  const std::vector<std::string>& strings) {
  nb::object array = new_array(type, shape, nullptr);
  void* to = PyArray_DATA(as_array(array));
  const size_t count = element_count(shape), bits = element_bits(type);
  if (type == OPSTAGE_STRING) {
    Converter converter;
    for (size_t i = 0; i < count; ++i) {
      Py_XSETREF(static_cast<PyObject**>(to)[i], converter.decode(strings[i]).release().ptr());
    }
  } else if (bits < 8) {
    for (size_t i = 0; i < count; ++i) {
      const uint8_t byte = static_cast<const uint8_t*>(data)[i * bits / 8];
      static_cast<uint8_t*>(to)[i] = (byte >> i * bits % 8) & ((1 << bits) - 1);
    }
  } else if (count) {
    std::memcpy(to, data, count * bits / 8);
  }
  return array;
}

}  // namespace

void import_arrays() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  const nb::object values = nb::module_::import_("opstage.values");
  dtypes.resize(nb::dict(values.attr("TYPE_NAMES")).size() + 1);
  for (auto [code, name] : nb::dict(values.attr("TYPE_NAMES"))) {
    nb::object dtype = values.attr("DTYPES")[name];
    dtypes.at(nb::cast<size_t>(code)) = reinterpret_cast<PyArray_Descr*>(dtype.release().ptr());
  }
}

bool try_borrow(PyObject* object, int type, const std::optional<Shape>& shape, Value& value) {
  if (!type || !PyArray_CheckExact(object) || element_bits(type) < 8) return false;
  PyArrayObject* array = as_array(object);
  if (!has_type(array, type) || !PyArray_ISCARRAY_RO(array)) return false;
  if (shape) {
    if (size_t(PyArray_NDIM(array)) != shape->size()) return false;
    for (size_t axis = 0; axis < shape->size(); ++axis) {
      if ((*shape)[axis] >= 0 && (*shape)[axis] != PyArray_DIM(array, int(axis))) return false;
    }
  }
  value = borrowed(array, type);
  return true;
}

Value to_value(nb::handle object, std::vector<nb::object>& keep) {
  if (PyList_Check(object.ptr()) || PyTuple_Check(object.ptr())) {
    Value value{PyList_Check(object.ptr()) ? Value::Kind::sequence : Value::Kind::map};
    for (nb::handle item : object) value.items.push_back(to_value(item, keep));
    return value;
  }
  if (nb::isinstance<GpuTensor>(object)) {
    return nb::inst_ptr<GpuTensor>(keep.emplace_back(nb::borrow(object)))->value;
  }
  PyArrayObject* array = as_array(object);
  if (!PyArray_Check(object.ptr()) || !PyArray_ISCARRAY_RO(array)) {
    throw nb::type_error("expected a contiguous, aligned numpy array");
  }
  int type = 1;
  while (size_t(type) < dtypes.size() && !has_type(array, type)) ++type;
  if (size_t(type) == dtypes.size()) throw nb::type_error("ONNX has no such element type");
  Value value = borrowed(array, type);
  const size_t count = PyArray_SIZE(array);
  if (type == OPSTAGE_STRING) {
    value.strings.reserve(count);
    Converter converter;
    for (size_t i = 0; i < count; ++i) {
      // Held, since another thread may change the array meanwhile.
      value.strings.push_back(converter.encode(nb::borrow(static_cast<PyObject**>(value.data)[i])));
    }
  } else if (const size_t bits = element_bits(type); bits < 8) {
    value.data = PyBytes_AS_STRING(keep.emplace_back(packed(value, count, bits)).ptr());
  } else {
    keep.push_back(nb::borrow(object));
  }
  return value;
}

size_t conversion_cost(const Value& value) {
  if (value.kind == Value::Kind::tensor) {
    const bool packed = value.type != OPSTAGE_STRING && element_bits(value.type) < 8;
    size_t cost = 1 + (packed ? element_count(value.shape) / 64 : 0);
    for (const std::string& text : value.strings)
      cost += 1 + text.size() / Converter::kBytesAnObject;
    return cost;
  }
  size_t cost = value.kind == Value::Kind::map ? element_count(value.items[0].shape) : 0;
  for (const Value& item : value.items) cost += conversion_cost(item);
  return cost;
}

nb::object to_python(Value&& value) {
  if (value.kind == Value::Kind::none) return nb::none();
  if (value.kind != Value::Kind::tensor) {
    nb::list items;
    Converter converter;
    for (Value& item : value.items) {
      converter.count((64 + conversion_cost(item)) * Converter::kBytesAnObject);
      items.append(to_python(std::move(item)));
    }
    if (value.kind == Value::Kind::sequence) return items;
    const nb::object keys = items[0].attr("tolist")(), values = items[1].attr("tolist")();
    nb::dict map;
    for (size_t i = 0; i < nb::len(keys); ++i) map[nb::object(keys[i])] = values[i];
    return map;
  }
  if (!(value.block || value.heap) || element_bits(value.type) < 8) {
    return copied(value.type, value.shape, value.data, value.strings);
  }
  using Reference = std::shared_ptr<void>;
  Reference memory = value.block ? Reference(std::move(value.block)) : std::move(value.heap);
  nb::object array = new_array(value.type, value.shape, value.data);
  nb::capsule owner(std::make_unique<Reference>(std::move(memory)).release(),
                    [](void* reference) noexcept {
                      std::default_delete<Reference>()(static_cast<Reference*>(reference));
                    });
  PyArray_SetBaseObject(as_array(array), owner.release().ptr());
  return array;
}

nb::object empty_array(int type, std::span<const int64_t> shape) {
  return new_array(type, shape, nullptr);
}

nb::object read_only_copy(const TensorView& tensor) {
  nb::object array = copied(tensor.type, tensor.sizes(), tensor.data, tensor.strings);
  PyArray_CLEARFLAGS(as_array(array), NPY_ARRAY_WRITEABLE);
  return array;
}

}  // namespace opstage
