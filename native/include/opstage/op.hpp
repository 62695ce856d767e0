// Ops in C++17: a header-only wrapper over op.h, which states each service's rules.
//
// Nothing here is a static object or starts a thread, so it never keeps a library from unloading.
#ifndef OPSTAGE_OP_HPP
#define OPSTAGE_OP_HPP

#include <opstage/op.h>
#include <pthread.h>

#include <cstring>
#include <initializer_list>
#include <opstage/signature.hpp>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __CUDACC__
#define OPSTAGE_ANYWHERE_ __host__ __device__
#else
#define OPSTAGE_ANYWHERE_
#endif

namespace opstage {

/// What this header throws. An op may throw anything: it fails that request alone.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Element types

namespace detail {
template <class To, class From>
OPSTAGE_ANYWHERE_ To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
}  // namespace detail

/// IEEE half precision. Arithmetic is done in float, and rounds to even on the way back.
struct float16 {
  uint16_t bits;

  float16() = default;
  OPSTAGE_ANYWHERE_ float16(float value) {
    const auto all = detail::bit_cast<uint32_t>(value);
    const uint32_t size = all & 0x7fffffff;
    uint32_t half;
    if (size >= 0x47800000) {
      half = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (size < 0x38800000) {  // Subnormal: floats just above 0.5 have the same spacing.
      half = detail::bit_cast<uint32_t>(detail::bit_cast<float>(size) + 0.5f) - 0x3f000000;
    } else {
      half = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    }
    bits = static_cast<uint16_t>((all >> 16 & 0x8000) | half);
  }
  OPSTAGE_ANYWHERE_ operator float() const {
    const uint32_t size = bits & 0x7fffu;
    const float value =
        size < 0x400
            ? static_cast<float>(size) / 16777216.0f
            : detail::bit_cast<float>((size << 13) + (size < 0x7c00 ? 0x38000000 : 0x70000000));
    return bits & 0x8000 ? -value : value;
  }
};

/// The upper half of a float, used in the same way.
struct bfloat16 {
  uint16_t bits;

  bfloat16() = default;
  OPSTAGE_ANYWHERE_ bfloat16(float value) {
    const auto all = detail::bit_cast<uint32_t>(value);
    const bool nan = (all & 0x7fffffff) > 0x7f800000;
    bits = static_cast<uint16_t>((nan ? all | 0x400000 : all + 0x7fff + (all >> 16 & 1)) >> 16);
  }
  OPSTAGE_ANYWHERE_ operator float() const { return detail::bit_cast<float>(uint32_t{bits} << 16); }
};

namespace detail {
template <class T>
constexpr bool is_text = std::is_same_v<std::remove_const_t<T>, std::string> ||
                         std::is_same_v<std::remove_const_t<T>, std::string_view>;

inline std::string decimal(unsigned long long number) {  // std::to_string has a static table.
  return (number > 9 ? decimal(number / 10) : "") + static_cast<char>('0' + number % 10);
}
}  // namespace detail

/// The OPSTAGE_ constant for a C++ type.
template <class Element>
constexpr int32_t type_of() {
  using T = std::remove_cv_t<Element>;
  constexpr size_t size = sizeof(T);
  if constexpr (std::is_same_v<T, bool>) {
    return OPSTAGE_BOOL;
  } else if constexpr (std::is_integral_v<T> && size <= 8) {
    constexpr bool sign = std::is_signed_v<T>;
    return size == 1   ? (sign ? OPSTAGE_INT8 : OPSTAGE_UINT8)
           : size == 2 ? (sign ? OPSTAGE_INT16 : OPSTAGE_UINT16)
           : size == 4 ? (sign ? OPSTAGE_INT32 : OPSTAGE_UINT32)
                       : (sign ? OPSTAGE_INT64 : OPSTAGE_UINT64);
  } else if constexpr (std::is_same_v<T, float> || std::is_same_v<T, double>) {
    return size == 4 ? OPSTAGE_FLOAT32 : OPSTAGE_FLOAT64;
  } else if constexpr (std::is_same_v<T, float16> || std::is_same_v<T, bfloat16>) {
    return std::is_same_v<T, float16> ? OPSTAGE_FLOAT16 : OPSTAGE_BFLOAT16;
  } else {
    static_assert(detail::is_text<T>, "no tensor has elements of this type");
    return OPSTAGE_STRING;
  }
}

namespace detail {
struct TypeInfo {
  const char* name;
  size_t size;
};

constexpr TypeInfo type_info(int32_t type) {
  // clang-format off
  constexpr TypeInfo all[] = {
      {"an unknown type", 0}, {"float32", 4}, {"uint8", 1}, {"int8", 1}, {"uint16", 2},
      {"int16", 2}, {"int32", 4}, {"int64", 8}, {"string", sizeof(opstage_string)}, {"bool", 1},
      {"float16", 2}, {"float64", 8}, {"uint32", 4}, {"uint64", 8}, {"complex64", 8},
      {"complex128", 16}, {"bfloat16", 2}, {"float8_e4m3fn", 1}, {"float8_e4m3fnuz", 1},
      {"float8_e5m2", 1}, {"float8_e5m2fnuz", 1}};
  // clang-format on
  return all[type > 0 && type <= OPSTAGE_FLOAT8_E5M2FNUZ ? type : 0];
}

/// Whether a tensor of this type may be viewed as T. Any may be viewed as void.
template <class T>
constexpr bool holds([[maybe_unused]] int32_t type) {
  if constexpr (std::is_void_v<T>) {
    return true;
  } else {
    return type == type_of<T>();
  }
}

template <class T>
std::string mismatch(int32_t type) {
  std::string text = std::string(" is ") + type_info(type).name + ", and the op asked for ";
  if constexpr (!std::is_void_v<T>) text += type_info(type_of<T>()).name;
  return text;
}
}  // namespace detail

/// A type as a signature spells it.
constexpr const char* type_name(int32_t type) { return detail::type_info(type).name; }

/// Calls `fn(T{})` for the one of `Ts` that `type` stands for:
/// `dispatch<float, double>(ctx.input(0).type(), [&](auto zero) { using T = decltype(zero); })`.
template <class... Ts, class Fn>
void dispatch(int32_t type, Fn&& fn) {
  if (!((type == type_of<Ts>() && (static_cast<void>(fn(Ts{})), true)) || ...)) {
    throw Error(std::string("the op has no code for ") + type_name(type));
  }
}

// Views. They own nothing and copy like pointers: a const view of floats can still write them.

/// Elements in a row. It converts to T*, which also gives it `[]`.
template <class T>
class Span {
 public:
  Span() = default;
  OPSTAGE_ANYWHERE_ Span(T* data, size_t size) : data_(data), size_(size) {}

  OPSTAGE_ANYWHERE_ T* data() const { return data_; }
  OPSTAGE_ANYWHERE_ size_t size() const { return size_; }
  OPSTAGE_ANYWHERE_ bool empty() const { return size_ == 0; }
  OPSTAGE_ANYWHERE_ T* begin() const { return data_; }
  OPSTAGE_ANYWHERE_ T* end() const { return data_ + size_; }
  OPSTAGE_ANYWHERE_ operator T*() const { return data_; }

 private:
  T* data_ = nullptr;
  size_t size_ = 0;
};

/// A tensor's sizes. To change them, copy: `std::vector<int64_t> sizes = x.shape();`.
class Shape {
 public:
  Shape() = default;
  Shape(const int64_t* sizes, size_t rank) : sizes_(sizes), rank_(rank) {}
  Shape(const std::vector<int64_t>& sizes) : Shape(sizes.data(), sizes.size()) {}

  const int64_t* data() const { return sizes_; }
  size_t size() const { return rank_; }
  bool empty() const { return rank_ == 0; }
  const int64_t* begin() const { return sizes_; }
  const int64_t* end() const { return sizes_ + rank_; }
  /// Throws past the last axis.
  int64_t operator[](size_t axis) const {
    if (axis < rank_) return sizes_[axis];
    throw Error("the op needs more axes than a tensor of rank " + detail::decimal(rank_) + " has");
  }
  int64_t back() const { return (*this)[rank_ - 1]; }
  operator std::vector<int64_t>() const { return {begin(), end()}; }

  friend bool operator==(Shape a, Shape b) {
    return a.rank_ == b.rank_ && (a.empty() || !memcmp(a.sizes_, b.sizes_, a.rank_ * 8));
  }
  friend bool operator!=(Shape a, Shape b) { return !(a == b); }

 private:
  const int64_t* sizes_ = nullptr;
  size_t rank_ = 0;
};

namespace detail {
/// One size between braces, where any mix of integer types may stand.
struct Size {
  template <class T, class = std::enable_if_t<std::is_integral_v<T> || std::is_enum_v<T>>>
  Size(T size) : value(static_cast<int64_t>(size)) {}
  int64_t value;
};
using Sizes = std::initializer_list<Size>;
inline Shape shape_of(Sizes sizes) {
  return {reinterpret_cast<const int64_t*>(sizes.begin()), sizes.size()};
}

class TensorBase {
 public:
  TensorBase() = default;
  explicit TensorBase(const opstage_tensor& tensor) : tensor_(tensor) {}

  /// False for an optional input that the node leaves out.
  OPSTAGE_ANYWHERE_ explicit operator bool() const { return tensor_.type != 0; }
  OPSTAGE_ANYWHERE_ int32_t type() const { return tensor_.type; }
  /// The number of elements.
  OPSTAGE_ANYWHERE_ size_t size() const { return tensor_.count; }
  OPSTAGE_ANYWHERE_ bool empty() const { return size() == 0; }
  OPSTAGE_ANYWHERE_ size_t rank() const { return static_cast<size_t>(tensor_.rank); }
  Shape shape() const { return {tensor_.shape, rank()}; }
  size_t bytes() const { return size() * type_info(type()).size; }

 protected:
  opstage_tensor tensor_{};
};
}  // namespace detail

/// A dense, row-major tensor. Inputs are `Tensor<const T>`; with `void` it is of any type.
template <class T, class = void>
class Tensor : public detail::TensorBase {
 public:
  using TensorBase::TensorBase;

  OPSTAGE_ANYWHERE_ T* data() const { return static_cast<T*>(tensor_.data); }
  OPSTAGE_ANYWHERE_ T* begin() const { return data(); }
  OPSTAGE_ANYWHERE_ T* end() const { return data() + size(); }
  OPSTAGE_ANYWHERE_ auto& operator[](size_t index) const { return data()[index]; }
};

/// Strings to read, each as a std::string_view.
template <class T>
class Tensor<const T, std::enable_if_t<detail::is_text<T>>> : public detail::TensorBase {
 public:
  using TensorBase::TensorBase;

  struct Iterator {
    const opstage_string* at;
    std::string_view operator*() const { return {at->data, at->size}; }
    Iterator& operator++() { return ++at, *this; }
    bool operator!=(Iterator other) const { return at != other.at; }
  };
  Iterator begin() const { return {static_cast<const opstage_string*>(tensor_.data)}; }
  Iterator end() const { return {begin().at + size()}; }
  std::string_view operator[](size_t index) const { return *Iterator{begin().at + index}; }
};

// Attributes

namespace detail {
template <class T>
constexpr bool is_vector = false;
template <class T>
constexpr bool is_vector<std::vector<T>> = true;
}  // namespace detail

/// A node's attributes. A copy of this, and the views that it gives, last as long as the op.
class Attributes {
 public:
  explicit Attributes(const opstage_attributes* handle) : handle_(handle) {}

  bool has(const std::string& name) const { return find(name, 0); }

  /// T is a number, bool, std::string, Tensor<const U>, or a std::vector of one of those.
  template <class T>
  T get(const std::string& name) const {
    const opstage_tensor* found = find(name, 0);
    if (!found) refuse(name, " is required, and the node does not have it");
    if constexpr (detail::is_vector<T>) {
      return list<typename T::value_type>(name, *found);
    } else if constexpr (std::is_base_of_v<detail::TensorBase, T>) {
      if (find(name, 1)) refuse(name, " is a list of tensors, and the op asked for one");
      return view(name, *found, static_cast<T*>(nullptr));
    } else {
      if (found->rank != 0) refuse(name, " is a list or a tensor, and the op asked for one value");
      return element<T>(name, *found, 0);
    }
  }

  template <class T>
  T get(const std::string& name, T otherwise) const {
    return has(name) ? get<T>(name) : std::move(otherwise);
  }

 private:
  const opstage_tensor* find(const std::string& name, size_t index) const {
    return opstage_api->attribute(handle_, name.c_str(), index);
  }

  [[noreturn]] static void refuse(const std::string& name, const std::string& why) {
    throw Error("attribute '" + name + "'" + why);
  }

  template <class T>
  std::vector<T> list(const std::string& name, const opstage_tensor& first) const {
    std::vector<T> values;
    if constexpr (std::is_base_of_v<detail::TensorBase, T>) {
      if (first.count == 0 && first.rank == 1 && first.type == OPSTAGE_INT64 && !find(name, 1)) {
        return values;  // An empty list has no type of its own.
      }
      while (const opstage_tensor* next = find(name, values.size())) {
        values.push_back(view(name, *next, static_cast<T*>(nullptr)));
      }
    } else {
      if (first.rank != 1 || find(name, 1)) refuse(name, " is no list, and the op asked for one");
      for (size_t i = 0; i < first.count; ++i) values.push_back(element<T>(name, first, i));
    }
    return values;
  }

  template <class T>
  static Tensor<T> view(const std::string& name, const opstage_tensor& tensor, Tensor<T>*) {
    static_assert(std::is_const_v<T>, "attributes are read-only: ask for Tensor<const T>");
    if (!detail::holds<T>(tensor.type)) refuse(name, detail::mismatch<T>(tensor.type));
    return Tensor<T>(tensor);
  }

  template <class T>
  static T element(const std::string& name, const opstage_tensor& tensor, size_t index) {
    static_assert(std::is_arithmetic_v<T> || detail::is_text<T>, "no attribute has this type");
    if constexpr (detail::is_text<T>) {
      if (tensor.type == OPSTAGE_STRING) return T(Tensor<const T>(tensor)[index]);
    } else if (tensor.type == type_of<T>()) {
      return Tensor<const T>(tensor)[index];
    } else if (tensor.type == OPSTAGE_FLOAT32 && std::is_floating_point_v<T>) {
      return static_cast<T>(Tensor<const float>(tensor)[index]);
    } else if (tensor.type == OPSTAGE_INT64) {
      const int64_t number = Tensor<const int64_t>(tensor)[index];
      const T value = static_cast<T>(number);
      if (std::is_floating_point_v<T>) return value;
      if (static_cast<int64_t>(value) == number && (std::is_signed_v<T> || number >= 0)) {
        return value;
      }
      refuse(name, std::string(" is out of range for ") + type_name(type_of<T>()));
    }
    refuse(name, detail::mismatch<T>(tensor.type));
  }

  const opstage_attributes* handle_;
};

/// The inputs of a node that its graph fixes, for `prepare`. They are in the host's memory. A copy
/// of this, and the views that it gives, last as long as the op.
class Constants {
 public:
  explicit Constants(const opstage_constants* handle) : handle_(handle) {}

  /// False if the node leaves this input out, or if it is computed or a caller can give it.
  bool has(size_t index) const { return opstage_api->constant(handle_, index); }

  template <class T = void>
  Tensor<const T> get(size_t index) const {
    const opstage_tensor* tensor = opstage_api->constant(handle_, index);
    if (tensor && detail::holds<T>(tensor->type)) return Tensor<const T>(*tensor);
    throw Error("input " + detail::decimal(index) +
                (tensor ? detail::mismatch<T>(tensor->type)
                        : " is not a constant; make it an initializer that is not also an input "
                          "of the graph"));
  }

 private:
  const opstage_constants* handle_;
};

// Shape inference

namespace detail {
struct UnknownRank {};
}  // namespace detail

/// What `infer_shapes` reads and reports. A negative size is one known only at run time: pass it
/// on unchanged, and report `Shapes::unknown` for anything computed from it.
class Shapes {
 public:
  enum : int64_t { unknown = -1 };

  explicit Shapes(opstage_shapes* handle) : handle_(handle) {}

  size_t input_count() const { return opstage_api->shapes_input_count(handle_); }
  size_t output_count() const { return opstage_api->shapes_output_count(handle_); }
  bool has_input(size_t index) const { return opstage_api->shapes_input(handle_, index); }

  /// If the input's rank is unknown, this quietly ends the inference.
  Shape input(size_t index) const {
    const opstage_tensor* tensor = opstage_api->shapes_input(handle_, index);
    if (!tensor) throw Error("the node has no input " + detail::decimal(index));
    if (tensor->rank < 0) throw detail::UnknownRank();
    return detail::TensorBase(*tensor).shape();
  }

  void set_output(size_t index, Shape shape) {
    opstage_api->shapes_set_output(handle_, index, shape.data(), shape.size());
  }
  void set_output(size_t index, detail::Sizes sizes) { set_output(index, detail::shape_of(sizes)); }

 private:
  opstage_shapes* handle_;
};

// Execution

/// An in-order queue of work, which the host owns. False where none could be had.
class Stream {
 public:
  Stream() = default;
  explicit Stream(opstage_stream* stream) : stream_(stream) {}

  explicit operator bool() const { return stream_; }
  /// Unique in the process; 0 for a false stream.
  uint64_t id() const { return stream_ ? opstage_api->stream_id(stream_) : 0; }
  /// The back end's own handle: on CUDA, a cudaStream_t.
  void* handle() const { return stream_ ? opstage_api->stream_handle(stream_) : nullptr; }

  friend bool operator==(Stream a, Stream b) { return a.stream_ == b.stream_; }
  friend bool operator!=(Stream a, Stream b) { return !(a == b); }

 private:
  friend class Context;
  opstage_stream* stream_ = nullptr;
};

/// A point in a stream's queue. Valid as long as the context that recorded it.
class Event {
  friend class Context;
  opstage_event* event_ = nullptr;
};

namespace detail {
/// Runs `fn`, and turns what it throws into a status.
template <class Fn>
opstage_status* guard(Fn&& fn) noexcept {
  try {
    fn();
    return nullptr;
  } catch (const std::exception& error) {
    return opstage_api->error(error.what());
  } catch (...) {
    return opstage_api->error("it threw something that is not a std::exception");
  }
}

template <class T>
void destroy(void* object) noexcept {
  guard([&] { delete static_cast<T*>(object); });
}
}  // namespace detail

/// One call of `execute`. Work that the call launches may use it too.
class Context {
 public:
  explicit Context(opstage_context* handle) : handle_(handle) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context() { settle(); }

  /// For calling `opstage_api` directly.
  opstage_context* handle() const { return handle_; }

  size_t input_count() const { return opstage_api->input_count(handle_); }
  bool has_input(size_t index) const { return opstage_api->input(handle_, index); }

  /// A false, empty view if the node leaves this input out.
  template <class T = void>
  Tensor<const T> optional_input(size_t index) const {
    const opstage_tensor* tensor = opstage_api->input(handle_, index);
    if (!tensor) return {};
#ifdef OPSTAGE_STATIC
    const opstage_tensor* form = opstage_static_input(index);
    if (!form) return {};
    const opstage_tensor fixed{sizeof fixed, tensor->data, form->shape,
                               form->count,  form->rank,   form->type};
    tensor = &fixed;
#endif
    if (!detail::holds<T>(tensor->type)) wrong_type<T>("input ", index, tensor->type);
    return Tensor<const T>(*tensor);
  }

  template <class T = void>
  Tensor<const T> input(size_t index) const {
    const Tensor<const T> tensor = optional_input<T>(index);
    if (!tensor) missing("input ", index);
    return tensor;
  }

  /// The variadic inputs, which begin at `first`.
  template <class T = void>
  std::vector<Tensor<const T>> inputs(size_t first = 0) const {
    std::vector<Tensor<const T>> all;
    for (size_t i = first; i < input_count(); ++i) all.push_back(input<T>(i));
    return all;
  }

  size_t output_count() const { return opstage_api->output_count(handle_); }
  bool has_output(size_t index) const { return output_type(index) != 0; }
  int32_t output_type(size_t index) const { return opstage_api->output_type(handle_, index); }

  /// Strings to write: `y[i] = text` copies the text.
  class StringOutput : public detail::TensorBase {
   public:
    struct Element {
      const Context* context;
      size_t output, index;
      void operator=(const Element&) const = delete;
      void operator=(std::string_view text) const {
        context->check(
            opstage_api->set_string(context->handle_, output, index, text.data(), text.size()));
      }
    };
    StringOutput(const opstage_tensor& tensor, const Context* context, size_t output)
        : TensorBase(tensor), context_(context), output_(output) {}
    Element operator[](size_t index) const { return {context_, output_, index}; }

   private:
    const Context* context_;
    size_t output_;
  };

  /// Allocates an output, uninitialised: a Tensor<T>, or a StringOutput for std::string.
  template <class T = void>
  auto output(size_t index, Shape shape) {
    const int32_t type = output_type(index);
    if (type == 0) missing("output ", index);
    if (!detail::holds<T>(type)) wrong_type<T>("output ", index, type);
    const auto* tensor = check(opstage_api->output(handle_, index, shape.data(), shape.size()));
    if constexpr (detail::is_text<T>) {
      return StringOutput(*tensor, this, index);
    } else {
      return Tensor<T>(*tensor);
    }
  }
  template <class T = void>
  auto output(size_t index, detail::Sizes sizes) {
    return output<T>(index, detail::shape_of(sizes));
  }

  /// Uninitialised memory, valid for this call and the work that it launches.
  template <class T>
  Span<T> workspace(size_t count) {
    return {static_cast<T*>(check(opstage_api->workspace(handle_, bytes<T>(count)))), count};
  }

  /// Zeroed at first, and the same for this node and key until it is released or the executor
  /// stops.
  template <class T>
  Span<T> persistent(const std::string& key, size_t count) {
    void* memory = opstage_api->persistent(handle_, key.c_str(), bytes<T>(count));
    return {static_cast<T*>(check(memory)), count};
  }

  /// Forgets a key, so that `persistent` makes new memory for it, of any size. The old memory stays
  /// valid for the calls that have begun, this one too, and for the work that they launch.
  void release_persistent(const std::string& key) {
    check(opstage_api->release_persistent(handle_, key.c_str()));
  }

  /// A read-only copy, where launched work can read it. Valid as long as a workspace.
  template <class T>
  Span<const T> arguments(const T* values, size_t count) {
    static_assert(std::is_trivially_copyable_v<T>, "an argument block is copied as bytes");
    if (count == 0) return {};
    const void* copy = opstage_api->arguments(handle_, values, bytes<T>(count));
    return {static_cast<const T*>(check(copy)), count};
  }
  template <class T>
  const T* arguments(const T& value) {
    return arguments(&value, 1);
  }

  /// Whether nobody wants this run's answer any more.
  bool cancelled() const { return opstage_api->cancelled(handle_) != 0; }

  /// The current run's main stream.
  Stream stream() const { return Stream(opstage_api->stream(handle_)); }
  /// The executor's stream for this key. False if the key is null or empty, or none can be had.
  Stream attached_stream(const char* key) {
    return Stream(opstage_api->attached_stream(handle_, key));
  }
  Stream attached_stream(const std::string& key) { return attached_stream(key.c_str()); }

  /// Queues `fn()`, which is joined before the node's outputs are used. That may be after
  /// `execute` has returned, so capture its variables by value.
  template <class Fn>
  void launch(Stream stream, Fn fn) {
    __atomic_store_n(&launched_, true, __ATOMIC_RELAXED);
    submit(opstage_api->launch, stream, [this, fn = std::move(fn)]() mutable {
      const Nested nested(*this);
      fn();
    });
  }

  /// Queues `fn()`, which may outlive the run: it may touch only the op and persistent memory.
  template <class Fn>
  void launch_background(Stream stream, Fn fn) {
    submit(opstage_api->launch_background, stream, [fn = std::move(fn)]() mutable { fn(); });
  }

  /// Waits for what this call launched on a stream, or on all. Throws if the request has failed.
  void join(Stream stream = {}) { check(opstage_api->join(handle_, stream.stream_)); }

  /// Marks all that is queued on a stream so far.
  Event record(Stream stream) {
    Event event;
    event.event_ = check(opstage_api->record(handle_, stream.stream_));
    return event;
  }
  /// Holds a stream's later work until the event is reached.
  void wait(Stream stream, Event event) {
    check(opstage_api->wait(handle_, stream.stream_, event.event_));
  }

  /// Covers [0, count) with `fn(i)` or `fn(begin, end)`, on the threads that this run has.
  template <class Fn>
  void parallel_for(size_t count, Fn fn) {
    const auto work = [](void* data, size_t begin, size_t end) {
      return detail::guard([&] {
        Fn& body = *static_cast<Fn*>(data);
        if constexpr (std::is_invocable_v<Fn&, size_t, size_t>) {
          body(begin, end);
        } else {
          for (size_t i = begin; i < end; ++i) body(i);
        }
      });
    };
    check(opstage_api->parallel_for(handle_, count, work, &fn));
  }

  /// Throws, but first waits for launched work, which may be using the caller's variables.
  [[noreturn]] void fail(const std::string& message) const {
    settle();
    throw Error(message);
  }

 private:
  /// Launched work can run on the thread of `execute`, and must not wait there for itself.
  struct Nested {
    explicit Nested(Context& context) : depth(context.on_own_thread() ? &context.depth_ : nullptr) {
      if (depth) ++*depth;
    }
    ~Nested() {
      if (depth) --*depth;
    }
    int* depth;
  };

  bool on_own_thread() const { return pthread_equal(thread_, pthread_self()); }

  void settle() const {
    if (__atomic_load_n(&launched_, __ATOMIC_RELAXED) && on_own_thread() && depth_ == 0) {
      opstage_api->join(handle_, nullptr);
    }
  }

  /// The host already has the reason, and reports that.
  template <class T>
  T check(T result) const {
    if (!result) fail("the request has failed");
    return result;
  }

  [[noreturn]] void missing(const char* what, size_t index) const {
    fail("the node has no " + (what + detail::decimal(index)));
  }

  template <class T>
  [[noreturn]] void wrong_type(const char* what, size_t index, int32_t type) const {
    fail(what + detail::decimal(index) + detail::mismatch<T>(type));
  }

  template <class T>
  size_t bytes(size_t count) const {
    static_assert(alignof(T) <= 64, "the host aligns memory to 64 bytes");
    static_assert(std::is_trivially_destructible_v<T>, "the host runs no destructors");
    if (count > PTRDIFF_MAX / sizeof(T))
      fail("no memory holds " + detail::decimal(count) + " items");
    return count ? count * sizeof(T) : 1;
  }

  template <class Launch, class Work>
  void submit(Launch launch, Stream stream, Work work) {
    const auto run = [](void* data) { return detail::guard(*static_cast<Work*>(data)); };
    // The host owns the copy from here on, even if it refuses the launch.
    check(launch(handle_, stream.stream_, run, detail::destroy<Work>, new Work(std::move(work))));
  }

  opstage_context* handle_;
  pthread_t thread_ = pthread_self();
  bool launched_ = false;
  int depth_ = 0;
};

// Registration

namespace detail {
// An optional member is used if it is public and has the right form. Any other member of its name
// fails the build, so these also find the members that cannot be used.

template <class Op>
constexpr bool can_derive = std::is_class_v<Op> && !std::is_final_v<Op>;

/// Overload resolution ignores access, so even a private constructor wins over a conversion.
template <class Op>
struct Heir : Op {
  using Op::Op;
  struct Converted {
    Converted(const Attributes&);
  };
  explicit Heir(Converted);
};

/// Name lookup ignores access too: a name in both bases is ambiguous, whatever it stands for.
template <class Op, class Rival>
struct Both : Op, Rival {};

/// Asks a question afresh, where the compiler would repeat the answer that it gave before.
struct Again;

// `has_x` is whether the member can be used as the expression uses it. `names_x` is whether the
// class has one at all, which takes a derived class to know. `finds_x` serves for a final class.
#define OPSTAGE_DETECT_(member, ...)                                                      \
  template <class Op, class = void>                                                       \
  auto uses_##member(int) -> decltype(static_cast<void>(__VA_ARGS__), std::true_type());  \
  template <class Op, class = void>                                                       \
  std::false_type uses_##member(...);                                                     \
  template <class Op>                                                                     \
  constexpr bool has_##member = decltype(uses_##member<Op>(0))::value;                    \
  template <class Op>                                                                     \
  auto finds_##member(int) -> decltype(static_cast<void>(&Op::member), std::true_type()); \
  template <class Op>                                                                     \
  auto finds_##member(...) -> decltype(uses_##member<Op, Again>(0));                      \
  struct Rival_##member {                                                                 \
    int member;                                                                           \
  };                                                                                      \
  template <class Op, class = void>                                                       \
  constexpr bool names_##member = can_derive<Op>;                                         \
  template <class Op>                                                                     \
  constexpr bool names_##member<                                                          \
      Op, decltype(static_cast<void>(                                                     \
              &std::enable_if_t<can_derive<Op>, Both<Op, Rival_##member>>::member))> = false
// GCC reports the use of a member that is not static, so that is ruled out first.
#define OPSTAGE_DETECT_FLAG_(member)                                                            \
  template <class Op>                                                                           \
  auto owns_##member(int) -> std::is_member_pointer<decltype(&Op::member)>;                     \
  template <class Op>                                                                           \
  std::false_type owns_##member(...);                                                           \
  template <class Op>                                                                           \
  using Sharing_##member = std::enable_if_t<!decltype(owns_##member<Op>(0))::value, Op>;        \
  OPSTAGE_DETECT_(member,                                                                       \
                  std::enable_if_t<!std::is_function_v<decltype(Sharing_##member<Op>::member)>, \
                                   std::bool_constant<bool(Sharing_##member<Op>::member)>>())
OPSTAGE_DETECT_(infer_shapes,
                Op::infer_shapes(std::declval<const Attributes&>(), std::declval<Shapes&>()));
OPSTAGE_DETECT_(prepare, std::declval<Op&>().prepare());
OPSTAGE_DETECT_(serialize, std::string(std::declval<const Op&>().serialize()));
OPSTAGE_DETECT_(deserialize,
                std::declval<Op&>().deserialize(std::declval<const std::string_view&>()));
OPSTAGE_DETECT_(execute_cuda, std::declval<Op&>().execute_cuda(std::declval<Context&>()));
OPSTAGE_DETECT_FLAG_(thread_safe);
OPSTAGE_DETECT_FLAG_(row_wise);
#undef OPSTAGE_DETECT_FLAG_
#undef OPSTAGE_DETECT_

template <class Op, class = void>
constexpr bool has_execute = false;
template <class Op>
constexpr bool has_execute<Op, decltype(static_cast<void>(
                                   std::declval<Op&>().execute(std::declval<Context&>())))> = true;

/// The braces keep a template of that name, which would take anything, from being called.
template <class Op, class = void>
constexpr bool reads_constants = false;
template <class Op>
constexpr bool reads_constants<Op, decltype(static_cast<void>(std::declval<Op&>().prepare(
                                       {std::declval<Constants&>()})))> = true;

/// Converts to a pointer to Attributes, and not, as such a pointer would, to bool or void*.
struct AttributesPointer {
  template <class T, class = std::enable_if_t<std::is_same_v<const T, const Attributes>>>
  operator T*() const;
};

template <class Op, class Argument>
auto constructs(int)
    -> decltype(static_cast<void>(new Op(std::declval<Argument>())), std::true_type());
template <class Op, class Argument>
std::false_type constructs(...);

template <class Op>
auto finds_constructor()
    -> std::bool_constant<decltype(constructs<Op, Attributes&>(0))::value ||
                          decltype(constructs<Op, Attributes>(0))::value ||
                          decltype(constructs<Op, AttributesPointer>(0))::value>;

template <class Op>
constexpr bool has_constructor =
    std::is_constructible_v<Op, const Attributes&> || std::is_constructible_v<Op, Attributes&> ||
    std::is_constructible_v<Op, Attributes>;

template <class Op>
constexpr bool hides_constructor() {
  if constexpr (can_derive<Op>) {
    return !std::is_constructible_v<Heir<Op>, Attributes&> ||
           !std::is_constructible_v<Heir<Op>, Attributes>;
  } else {
    return false;
  }
}

/// Fails the build for each member that would be skipped. The flags are what `finds_x` says.
template <class Op, bool constructor, bool infer_shapes, bool prepare, bool serialize,
          bool deserialize, bool execute_cuda, bool thread_safe, bool row_wise>
struct Members {
#ifdef __clang__
  static_assert(!std::is_final_v<Op>,
                "remove final from the op's class: with it, Clang would skip a member that is "
                "private by mistake");
#endif
  static_assert(has_execute<Op>, "an op's execute must be public: void execute(opstage::Context&)");
  static_assert(has_constructor<Op> || (std::is_default_constructible_v<Op> &&
                                        !(constructor || hides_constructor<Op>())),
                "an op's constructor must be public: explicit Op(const opstage::Attributes&)");
#define OPSTAGE_REQUIRE_(member, form)                               \
  static_assert(has_##member<Op> || !(member || names_##member<Op>), \
                "an op's " #member " must be public: " form          \
                "; rename a member that is meant for something else")
  OPSTAGE_REQUIRE_(infer_shapes,
                   "static void infer_shapes(const opstage::Attributes&, opstage::Shapes&)");
  static_assert(reads_constants<Op> || has_prepare<Op> || !(prepare || names_prepare<Op>),
                "an op's prepare must be public: void prepare() or void prepare(const "
                "opstage::Constants&); rename a member that is meant for something else");
  OPSTAGE_REQUIRE_(serialize, "std::string serialize() const");
  OPSTAGE_REQUIRE_(deserialize, "void deserialize(std::string_view)");
  OPSTAGE_REQUIRE_(execute_cuda, "void execute_cuda(opstage::Context&)");
  OPSTAGE_REQUIRE_(thread_safe, "static constexpr bool thread_safe");
  OPSTAGE_REQUIRE_(row_wise, "static constexpr bool row_wise");
#undef OPSTAGE_REQUIRE_
  static_assert((has_serialize<Op> || serialize || names_serialize<Op> || !has_deserialize<Op>) &&
                    (has_deserialize<Op> || deserialize || names_deserialize<Op> ||
                     !has_serialize<Op>),
                "serialize and deserialize go together: std::string serialize() const and void "
                "deserialize(std::string_view)");
};

/// OPSTAGE_OP asks for this in an explicit instantiation, where GCC checks no access. That is how
/// the private members of a final class are found.
template <class Op>
auto members()
    -> Members<Op, decltype(finds_constructor<Op>())::value,
               decltype(finds_infer_shapes<Op>(0))::value, decltype(finds_prepare<Op>(0))::value,
               decltype(finds_serialize<Op>(0))::value, decltype(finds_deserialize<Op>(0))::value,
               decltype(finds_execute_cuda<Op>(0))::value,
               decltype(finds_thread_safe<Op>(0))::value, decltype(finds_row_wise<Op>(0))::value>;

/// Runs `fn(Context&)` as one call of an op, and joins what it launched.
template <class Fn>
opstage_status* with_context(opstage_context* handle, Fn&& fn) noexcept {
  Context context(handle);
  return guard([&] { fn(context); });
}

// Nothing would read a status that a member returned, so a failure would pass for an answer.
#define OPSTAGE_CALL_(member, ...)                                                    \
  static_assert(std::is_void_v<decltype(__VA_ARGS__)>,                                \
                "an op's " #member " must return void; to fail, throw an exception"); \
  __VA_ARGS__

/// The C entry points of the class `Op`.
template <class Op>
struct Adapter {
  static opstage_status* create(const opstage_attributes* handle, void** self) {
    return guard([&] {
      [[maybe_unused]] Attributes attributes(handle);
      if constexpr (std::is_constructible_v<Op, const Attributes&>) {
        *self = new Op(std::as_const(attributes));
      } else if constexpr (std::is_constructible_v<Op, Attributes&>) {
        *self = new Op(attributes);
      } else if constexpr (std::is_constructible_v<Op, Attributes>) {
        *self = new Op(std::move(attributes));
      } else if constexpr (std::is_default_constructible_v<Op>) {
        *self = new Op();
      }
    });
  }

#ifdef OPSTAGE_STATIC
  [[gnu::flatten]]  // Carries the constants into the op's helpers.
#endif
  static opstage_status* execute(void* self, opstage_context* handle) {
    return with_context(handle, [&](Context& ctx) {
      OPSTAGE_CALL_(execute, static_cast<Op*>(self)->execute(ctx));
    });
  }

  static opstage_status* execute_cuda(void* self, opstage_context* handle) {
    return with_context(handle, [&](Context& ctx) {
      OPSTAGE_CALL_(execute_cuda, static_cast<Op*>(self)->execute_cuda(ctx));
    });
  }

  static opstage_status* infer_shapes(const opstage_attributes* attributes,
                                      opstage_shapes* handle) {
    return guard([&] {
      Shapes shapes(handle);
      try {
        const Attributes given(attributes);
        OPSTAGE_CALL_(infer_shapes, Op::infer_shapes(given, shapes));
      } catch (UnknownRank) {
      }
    });
  }

  static opstage_status* prepare(void* self) {
    return guard([&] { OPSTAGE_CALL_(prepare, static_cast<Op*>(self)->prepare()); });
  }

  static opstage_status* prepare_constants(void* self, const opstage_constants* handle) {
    Constants constants(handle);
    return guard([&] { OPSTAGE_CALL_(prepare, static_cast<Op*>(self)->prepare({constants})); });
  }

  static opstage_status* serialize(const void* self, opstage_writer* writer) {
    return guard([&] {
      const std::string state(static_cast<const Op*>(self)->serialize());
      opstage_api->write(writer, state.data(), state.size());
    });
  }

  static opstage_status* deserialize(void* self, const void* data, size_t size) {
    const std::string_view state(static_cast<const char*>(data), size);
    return guard([&] { OPSTAGE_CALL_(deserialize, static_cast<Op*>(self)->deserialize(state)); });
  }
};
#undef OPSTAGE_CALL_

template <class Op>
constexpr opstage_op describe(const char* domain, const char* name, const char* signature) {
  opstage_op op{};
  op.struct_size = sizeof op;
  op.domain = domain;
  op.name = name;
  op.signature = signature;
  op.instance_size = sizeof(Op);
  op.instance_alignment = alignof(Op);
  op.create = Adapter<Op>::create;
  op.destroy = destroy<Op>;
  if constexpr (has_execute<Op>) op.execute = Adapter<Op>::execute;
  if constexpr (has_thread_safe<Op>) op.flags = Op::thread_safe ? OPSTAGE_THREAD_SAFE : 0;
  if constexpr (has_row_wise<Op>) op.flags |= Op::row_wise ? OPSTAGE_ROW_WISE : 0;
  if constexpr (has_execute_cuda<Op>) op.execute_cuda = Adapter<Op>::execute_cuda;
  if constexpr (has_infer_shapes<Op>) op.infer_shapes = Adapter<Op>::infer_shapes;
  if constexpr (reads_constants<Op>) {
    op.prepare_constants = Adapter<Op>::prepare_constants;
  } else if constexpr (has_prepare<Op>) {
    op.prepare = Adapter<Op>::prepare;
  }
  if constexpr (has_serialize<Op> && has_deserialize<Op>) {
    op.serialize = Adapter<Op>::serialize;
    op.deserialize = Adapter<Op>::deserialize;
  }
  return op;
}
}  // namespace detail
}  // namespace opstage

/// Lists the class `Op` in this library. The three texts are string literals. The class has
///
///   void execute(opstage::Context&);
///
/// and any of these, which must be public:
///
///   explicit Op(const opstage::Attributes&);
///   static void infer_shapes(const opstage::Attributes&, opstage::Shapes&);
///   void prepare();  or  void prepare(const opstage::Constants&);
///   std::string serialize() const;  with  void deserialize(std::string_view);
///   void execute_cuda(opstage::Context&);
///   static constexpr bool thread_safe = true;
///   static constexpr bool row_wise = true;
#define OPSTAGE_OP(Op, domain, name, signature) \
  OPSTAGE_OP_(__COUNTER__, domain, name, signature, Op)
#define OPSTAGE_OP_(number, ...) OPSTAGE_OP_NUMBERED_(number, __VA_ARGS__)
#define OPSTAGE_OP_NUMBERED_(number, domain, name, text, ...)                                  \
  static constexpr opstage_op opstage_op_##number =                                            \
      ::opstage::detail::describe<__VA_ARGS__>(domain, name, text);                            \
  extern "C++" {                                                                               \
  namespace {                                                                                  \
  template <class Members>                                                                     \
  struct opstage_check_##number                                                                \
      : Members,                                                                               \
        ::opstage::detail::signature::Require<opstage_check_##number<Members>,                 \
                                              ::opstage::detail::signature::check(text)> {};   \
  template struct opstage_check_##number<decltype(::opstage::detail::members<__VA_ARGS__>())>; \
  }                                                                                            \
  }                                                                                            \
  OPSTAGE_REGISTER(opstage_op_##number, domain, name, text)

#endif
