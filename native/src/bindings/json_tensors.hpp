// A tensor's elements as JSON's lists. None of it needs the GIL.
#pragma once

#include <span>

#include "bindings/json_numbers.hpp"
#include "memory/value.hpp"

namespace opstage::json {

template <class Work>
void as_numbers(int type, void* data, Work work) {
  switch (type) {
    case OPSTAGE_BOOL:
      return work(static_cast<bool*>(data));
    case OPSTAGE_UINT8:
      return work(static_cast<uint8_t*>(data));
    case OPSTAGE_UINT16:
      return work(static_cast<uint16_t*>(data));
    case OPSTAGE_UINT32:
      return work(static_cast<uint32_t*>(data));
    case OPSTAGE_UINT64:
      return work(static_cast<uint64_t*>(data));
    case OPSTAGE_INT8:
      return work(static_cast<int8_t*>(data));
    case OPSTAGE_INT16:
      return work(static_cast<int16_t*>(data));
    case OPSTAGE_INT32:
      return work(static_cast<int32_t*>(data));
    case OPSTAGE_INT64:
      return work(static_cast<int64_t*>(data));
    case OPSTAGE_FLOAT16:
      return work(static_cast<Half*>(data));
    case OPSTAGE_BFLOAT16:
      return work(static_cast<Bfloat*>(data));
    case OPSTAGE_FLOAT32:
      return work(static_cast<float*>(data));
    case OPSTAGE_FLOAT64:
      return work(static_cast<double*>(data));
    default:
      throw Error("a type that the protocol cannot carry");
  }
}

// Calls `read(index)` at each value of JSON that is flat, or nested as the shape says.
template <class Read>
class Walk {
 public:
  Walk(Cursor& in, std::span<const int64_t> shape, Read read)
      : in_(in), shape_(shape), count_(element_count(shape)), read_(read) {}

  void all() {
    Cursor ahead = in_;
    if (!ahead.take('[')) {
      value();
    } else if (ahead.peek() == '[') {
      nested(shape_);
    } else if (in_.take('[') && !in_.take(']')) {
      do value();
      while (in_.take(','));
      in_.expect(']', "',' or ']'");
    }
    if (seen_ != count_)
      throw Error(std::to_string(seen_) + (seen_ == 1 ? " value" : " values") +
                  ", and its shape needs " + std::to_string(count_));
  }

 private:
  void value() {
    const char first = in_.peek();
    if (first == '{') throw Error("an object among its values");
    require(first != '[' && first != ']');
    if (seen_ < count_) {
      read_(seen_);
    } else {
      first == '"' ? in_.string() : in_.scalar();
    }
    ++seen_;
  }
  void nested(std::span<const int64_t> shape) {
    if (shape.empty()) return value();
    require(in_.take('['));
    for (int64_t row = 0; row < shape[0]; ++row) {
      require(!row || in_.take(','));
      nested(shape.subspan(1));
    }
    require(in_.take(']'));
  }
  static void require(bool holds) {
    if (!holds) throw Error("lists that are neither flat nor nested as its shape says");
  }

  Cursor& in_;
  std::span<const int64_t> shape_;
  size_t count_;
  Read read_;
  size_t seen_ = 0;
};

inline void read_numbers(Cursor& in, int type, std::span<const int64_t> shape, void* data) {
  as_numbers(type, data, [&]<class T>(T* numbers) {
    Walk(in, shape, [&](size_t index) {
      numbers[index] = to_element<T>(in.peek() == '"' ? in.string() : in.scalar());
    }).all();
  });
}

// With a comma before each but the tensor's first.
inline void append_numbers(std::string& to, int type, void* data, size_t start, size_t end) {
  as_numbers(type, data, [&](const auto* numbers) {
    for (size_t at = start; at < end; ++at) {
      if (at) to += ',';
      append_element(to, numbers[at]);
    }
  });
}

}  // namespace opstage::json
