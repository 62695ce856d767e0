#pragma once

#include "bindings/python.hpp"
#include "ops/node.hpp"

namespace opstage {

// A node whose op is in Python. `infer` may be None.
std::shared_ptr<Node> make_python_node(const NodeSpec& spec, nb::handle execute, nb::handle infer,
                                       bool thread_safe);

}  // namespace opstage
