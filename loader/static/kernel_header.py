"""The header that makes a call shape constant. Users' text reaches it only as octal escapes."""

import math
from collections.abc import Iterable

from opstage.loader.static.profile import Constant, Input, OpCall
from opstage.values import TYPE_CODES

# C gets macros alone: an include would come before the source's own `#define _GNU_SOURCE`.
_TEMPLATE = """\
#pragma GCC system_header
#define OPSTAGE_STATIC 1
#define OPSTAGE_STATIC_DIM(input, axis) ({dims}-1)
#ifdef __cplusplus
#include <opstage/op.h>
struct opstage_static_values {{
  size_t count;
  const int64_t* integers;
  const double* floats;
  const opstage_string* strings;
}};
{arrays}
static constexpr opstage_tensor opstage_static_inputs[] = {{{inputs}}};
[[gnu::always_inline]]
static constexpr const opstage_tensor* opstage_static_input(size_t index) {{
  if (index >= {count} || !opstage_static_inputs[index].type) return nullptr;
  return &opstage_static_inputs[index];
}}
[[gnu::always_inline]]
static constexpr opstage_static_values opstage_static_attribute(const char* name) {{
{lookups}
  return {{}};
}}
#endif
"""


def kernel_header(call: OpCall) -> str:
    present = [(index, each) for index, each in enumerate(call.inputs) if each]
    arrays = [_array("int64_t", f"shape_{i}", map(_integer, each.shape)) for i, each in present]
    lookups = []
    for index, (name, constant) in enumerate(sorted(call.attributes.items())):
        if "\0" in name or (found := _values(constant)) is None:
            continue
        kind, values = found
        arrays.append(_array(kind, f"values_{index}", values))
        kinds = ("int64_t", "double", "opstage_string")
        slots = ", ".join(
            f"opstage_static_values_{index}" if k == kind else "nullptr" for k in kinds
        )
        test = f"!__builtin_strcmp(name, {_literal(name.encode())})"
        lookups.append(f"  if ({test}) return {{{len(values)}, {slots}}};")
    return _TEMPLATE.format(
        dims="".join(
            f"(input) == {index} && (axis) == {axis} ? {_integer(size)} : "
            for index, each in present
            for axis, size in enumerate(each.shape)
        ),
        arrays="\n".join(arrays),
        inputs=", ".join(_tensor(index, each) for index, each in enumerate((*call.inputs, None))),
        count=len(call.inputs),
        lookups="\n".join(lookups),
    )


def _tensor(index: int, given: Input | None) -> str:
    if given is None:
        return "{}"
    numbers = f"{math.prod(given.shape)}u, {len(given.shape)}, {TYPE_CODES[given.type]}"
    return f"{{sizeof(opstage_tensor), nullptr, opstage_static_shape_{index}, {numbers}}}"


def _values(constant: Constant) -> tuple[str, list[str]] | None:
    """None where the op is better left with its own copy: for a digest, a NaN or an infinity."""
    values, items = constant.values, constant.items()
    if not values:
        return None
    if constant.type in ("string", "bytes"):
        texts = [item for item in items if isinstance(item, bytes)]
        return "opstage_string", [f"{{{_literal(text)}, {len(text)}}}" for text in texts]
    if any(isinstance(value, str) for value in values):
        return None
    if isinstance(values[0], float):
        return "double", [float(value).hex() for value in values]
    return "int64_t", [_integer(int(value)) for value in values]


def _array(kind: str, name: str, values: Iterable[str]) -> str:
    return f"static constexpr {kind} opstage_static_{name}[] = {{{', '.join([*values, '{}'])}}};"


def _integer(value: int) -> str:
    return f"{value}LL" if value >= 0 else f"({value + 1}LL - 1)"  # The least has no literal.


def _literal(data: bytes) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in data) + '"'
