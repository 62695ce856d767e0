// The C interface that ops call, over the core's classes.
#pragma once

#include <opstage/op.h>

#include <string>

namespace opstage {

class Attributes;
class Call;
class Constants;
struct Shapes;

const opstage_host& host();

// Takes a status from an op, and throws it as an Error if there is one.
void check(opstage_status* status);

inline auto opaque(const Attributes* p) { return reinterpret_cast<const opstage_attributes*>(p); }
inline auto opaque(const Constants* p) { return reinterpret_cast<const opstage_constants*>(p); }
inline auto opaque(Call* p) { return reinterpret_cast<opstage_context*>(p); }
inline auto opaque(Shapes* p) { return reinterpret_cast<opstage_shapes*>(p); }
inline auto opaque(std::string* p) { return reinterpret_cast<opstage_writer*>(p); }

}  // namespace opstage
