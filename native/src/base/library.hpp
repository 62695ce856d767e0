#pragma once

#include <opstage/op.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace opstage {

// One `dlopen`. Whatever may run the library's code holds a reference. Making and destroying one
// runs that code, and takes glibc's load lock.
class Library {
 public:
  Library(const std::string& path, bool pinned);
  ~Library();
  Library(const Library&) = delete;

  // Null unless the library or one of its dependencies defines it.
  void* symbol(const char* name) const;
  // Copies in this host's layout, with the members that an older library lacks left null.
  std::vector<opstage_op> ops(const opstage_host& host) const;

  void* register_with_ort = nullptr;  // Its RegisterCustomOps, if it has one.

 private:
  void* handle_;
  void* query_ = nullptr;
  mutable std::mutex querying_;
};

}  // namespace opstage
