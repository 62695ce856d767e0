// A run on the calling thread that the scheduler does not know of, for checks during a load.
#pragma once

#include "memory/value.hpp"
#include "ort/session.hpp"

namespace opstage::ort {

// An output that is not a tensor of numbers comes back empty.
std::vector<Value> run_directly(const Session& session, const std::map<std::string, Value>& inputs,
                                const std::vector<std::string>& outputs);

}  // namespace opstage::ort
