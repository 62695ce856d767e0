#pragma once

#include <memory>
#include <stdexcept>
#include <string>

namespace opstage {

// Why something failed. The kind picks the Python class that a failed request raises.
struct Error : std::exception {
  enum class Kind { run, memory, input, cancelled, lost, shortage };

  explicit Error(const std::string& message, Kind kind = Kind::run,
                 std::shared_ptr<void> cause = {})
      : kind(kind), cause(std::move(cause)), message_(std::make_shared<std::string>(message)) {}

  const char* what() const noexcept override { return message_ ? message_->c_str() : ""; }

  // The same failure, said of `subject`.
  Error of(const std::string& subject) const { return Error(subject + what(), kind, cause); }

  Kind kind;
  std::shared_ptr<void> cause;  // A Python exception, which only the bindings look into.

 private:
  // std::runtime_error shares its text too, but by a count that the Thread sanitizer cannot see.
  std::shared_ptr<const std::string> message_;
};

inline Error cancellation() { return Error("the request was cancelled", Error::Kind::cancelled); }

// The exception being handled, whatever its type.
inline Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return Error("the process is out of memory", Error::Kind::memory);
  } catch (const std::exception& error) {
    return Error(error.what());
  } catch (...) {
    return Error("an exception that is not a std::exception was thrown");
  }
}

}  // namespace opstage
