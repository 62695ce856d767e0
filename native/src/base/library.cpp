#include "base/library.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "base/error.hpp"

namespace opstage {

Library::Library(const std::string& path, bool pinned)
    : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | (pinned ? RTLD_NODELETE : 0))) {
  if (!handle_) throw Error(dlerror());
  query_ = symbol("opstage_query");
  register_with_ort = symbol("RegisterCustomOps");
}

Library::~Library() { dlclose(handle_); }

void* Library::symbol(const char* name) const { return dlsym(handle_, name); }

std::vector<opstage_op> Library::ops(const opstage_host& host) const {
  auto query = reinterpret_cast<void (*)(const opstage_host*, opstage_library*)>(query_);
  if (!query) return {};
  opstage_library library{sizeof library};
  {
    std::lock_guard lock(querying_);
    query(&host, &library);
  }
  if (library.abi_version > OPSTAGE_ABI_VERSION) {
    throw Error("it was built for op ABI version " + std::to_string(library.abi_version) +
                ", and this opstage has version " + std::to_string(OPSTAGE_ABI_VERSION));
  }
  std::vector<opstage_op> ops(library.op_count);
  for (size_t i = 0; i < ops.size(); ++i) {
    std::memcpy(&ops[i], library.ops[i], std::min(library.ops[i]->struct_size, sizeof ops[i]));
    if (!ops[i].domain || !ops[i].name || !ops[i].signature) {
      throw Error("one of its ops lacks a domain, a name or a signature");
    }
    if (!ops[i].execute && !ops[i].execute_cuda) {
      throw Error(std::string("op ") + ops[i].name + " has no execute function");
    }
  }
  return ops;
}

}  // namespace opstage
