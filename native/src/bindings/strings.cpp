#include "bindings/strings.hpp"

#include <sys/mman.h>

#include <cstring>
#include <thread>

namespace opstage {
namespace {

// A thread that only dropped the GIL would have it back before a waiting one had woken.
constexpr std::chrono::microseconds kPause{20};

nb::object checked(PyObject* made) { return made ? nb::steal(made) : throw nb::python_error(); }

// Whoever frees a string holds the GIL, and huge pages are freed many times as quickly. They are
// touched without it, since a fault may wait for the kernel to compact memory.
void ask_for_huge_pages(nb::handle text) {
  const uintptr_t page = getpagesize(), start = uintptr_t(PyUnicode_DATA(text.ptr()));
  const size_t size = PyUnicode_GET_LENGTH(text.ptr()) * PyUnicode_KIND(text.ptr());
  if (size < 4 << 20) return;
  without_gil([&] {
    madvise(reinterpret_cast<void*>(start - start % page), size, MADV_HUGEPAGE);
    std::memset(reinterpret_cast<void*>(start), 0, size);
  });
}

}  // namespace

void Converter::count(size_t bytes) {
  if ((work_ += bytes + kBytesAnObject) <= kPiece) return;
  work_ = 0;
  without_gil([] { std::this_thread::sleep_for(kPause); });
}

nb::object Converter::decode_piece(std::string_view& rest) {
  Py_ssize_t used = std::min(rest.size(), kPiece);
  Py_ssize_t* const unless_last = rest.size() > kPiece ? &used : nullptr;
  nb::object piece = checked(PyUnicode_DecodeUTF8Stateful(rest.data(), used, nullptr, unless_last));
  rest.remove_prefix(used);
  count(used);
  return piece;
}

// A string's length and its widest character must be known first, so a long one is read twice.
nb::object Converter::decode(std::string_view text) {
  if (text.size() <= kPiece) return decode_piece(text);
  Py_ssize_t length = 0;
  Py_UCS4 widest = 0;
  for (std::string_view rest = text; !rest.empty();) {
    const nb::object piece = decode_piece(rest);
    length += PyUnicode_GET_LENGTH(piece.ptr());
    widest = std::max<Py_UCS4>(widest, PyUnicode_MAX_CHAR_VALUE(piece.ptr()));
  }
  nb::object whole = checked(PyUnicode_New(length, widest));
  ask_for_huge_pages(whole);
  for (Py_ssize_t at = 0; !text.empty();) {
    const nb::object piece = decode_piece(text);
    const Py_ssize_t size = PyUnicode_GET_LENGTH(piece.ptr());
    if (PyUnicode_CopyCharacters(whole.ptr(), at, piece.ptr(), 0, size) < 0) {
      throw nb::python_error();
    }
    at += size;
  }
  return whole;
}

void Converter::each_piece(nb::handle text, const std::function<void(std::string_view)>& take) {
  if (PyBytes_Check(text.ptr())) {
    const std::string_view bytes(PyBytes_AS_STRING(text.ptr()), PyBytes_GET_SIZE(text.ptr()));
    for (size_t at = 0; at < bytes.size(); at += kPiece) {
      take(bytes.substr(at, kPiece));
      count(std::min(bytes.size() - at, kPiece));
    }
    return;
  }
  if (!PyUnicode_Check(text.ptr())) throw nb::type_error("a string tensor holds something else");
  const size_t length = PyUnicode_GET_LENGTH(text.ptr());
  size_t at = 0;
  do {
    const nb::object piece = checked(PyUnicode_Substring(text.ptr(), at, at + kPiece));
    Py_ssize_t size = 0;
    const char* data = PyUnicode_AsUTF8AndSize(piece.ptr(), &size);
    if (!data) throw nb::python_error();
    take({data, size_t(size)});
    count(size);
  } while ((at += kPiece) < length);
}

size_t Converter::encoded_size(nb::handle text) {
  if (PyUnicode_Check(text.ptr()) && PyUnicode_IS_ASCII(text.ptr())) {
    return PyUnicode_GET_LENGTH(text.ptr());
  }
  size_t size = 0;
  each_piece(text, [&](std::string_view piece) { size += piece.size(); });
  return size;
}

std::string Converter::encode(nb::handle text) {
  std::string whole;
  const bool is_short =
      PyUnicode_Check(text.ptr()) && size_t(PyUnicode_GET_LENGTH(text.ptr())) <= kPiece;
  if (!is_short) whole.reserve(encoded_size(text));
  each_piece(text, [&](std::string_view piece) { whole += piece; });
  return whole;
}

}  // namespace opstage
