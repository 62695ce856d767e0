"""A one-node model, to try an op or to put it in front of a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from opstage.loader.ops.signature import OP_TYPES, OpSignature
from opstage.options import as_list, whole_number
from opstage.values import DTYPES

_IR_VERSION = 10
_OPSET = 21


Ends = Sequence[str] | Mapping[str, Sequence[int | str | None] | None]
"""Names; or for each name a shape, of sizes and names of dimensions."""


def op_model(
    domain: str,
    name: str,
    signature: str,
    attrs: Mapping[str, Any] | None = None,
    *,
    inputs: Ends | None = None,
    outputs: Ends | None = None,
    initializers: Mapping[str, Any] | None = None,
) -> bytes:
    """The bytes of a model that is one node of this op.

    `signature` gives the types, as in "float32, int64 -> float32". A type variable takes the type
    of an initializer, or else its first. `inputs` and `outputs` list the node's names, or map them
    to shapes; "" leaves an optional one out. By default each appears once, takes any shape, and is
    named `x` or `y`, or `x0`, `x1`... if there are several. An initializer is a constant. It takes
    the place of the input of its name, or else comes after the inputs.
    """
    parsed = OpSignature.of_op(domain, name, signature)
    for what, given in ("attrs", attrs), ("initializers", initializers):
        if not isinstance(given, Mapping | None):
            raise TypeError(f"{what} maps names to values, not {given!r:.200}")
    constants = dict(initializers or {})
    extra = constants.keys() - dict(_ends("inputs", None, len(parsed.inputs))).keys()
    count = max(len(parsed.inputs) - len(extra), 0)
    taken, made = _ends("inputs", inputs, count), _ends("outputs", outputs, len(parsed.outputs))
    taken += [(key, None) for key in constants if key not in dict(taken)]
    names = [key for key, _ in (*taken, *made) if key]
    for key in (key for key in names if names.count(key) > 1 or not isinstance(key, str)):
        raise ValueError(f"each input, initializer and output needs a name of its own; got {key!r}")
    slots = parsed.filled("input", [bool(key) for key, _ in taken])
    slots += parsed.filled("output", [bool(key) for key, _ in made])
    slot_of, types = dict(zip(names, slots, strict=True)), dict[str, str]()
    tensors = [_constant(key, constants[key], slot_of[key], parsed, types) for key in constants]

    def declare(ends: list[tuple[str, Any]]) -> list[ValueInfoProto]:
        return [
            helper.make_tensor_value_info(
                key, OP_TYPES[types.get(slot_of[key], parsed.choices(slot_of[key])[0])], shape
            )
            for key, shape in ends
            if key and key not in constants
        ]

    node = helper.make_node(name, [x for x, _ in taken], [y for y, _ in made], name, domain=domain)
    node.attribute.extend(_attribute(key, value) for key, value in sorted((attrs or {}).items()))
    opsets = {domain: 1} | {"": _OPSET}
    model = helper.make_model(
        helper.make_graph([node], name, declare(taken), declare(made), tensors),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        producer_name="opstage",
    )
    return bytes(model.SerializeToString())


def _ends(side: str, given: Ends | None, count: int) -> list[tuple[str, Any]]:
    """Each name with its shape, or with None for any."""
    if given is None:
        letter = "x" if side == "inputs" else "y"
        return [(letter if count == 1 else f"{letter}{index}", None) for index in range(count)]
    if not isinstance(given, Mapping):
        return [(name, None) for name in as_list(side, given)]
    return [(name, _shape(f"{side}[{name!r}]", shape)) for name, shape in given.items()]


def _shape(what: str, given: Any) -> list[int | str | None] | None:
    if given is None:
        return None
    return [
        size if isinstance(size, str | None) else whole_number(f"each size in {what}", size, 0)
        for size in as_list(what, given)
    ]


def _constant(
    name: str, value: Any, slot: str, signature: OpSignature, types: dict[str, str]
) -> TensorProto:
    """Lists and numbers take the slot's type. An array must have it, and binds a variable."""
    allowed = [types[slot]] if slot in types else signature.choices(slot)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"initializer {name!r} is not an array: {error}") from None
    found = "string" if array.dtype.kind in "OSUT" else array.dtype.newbyteorder("=").name
    first = allowed[0]
    kinds = "biuf" if "float" in first else {"bool": "b", "string": ""}.get(first, "biu")
    loose = not hasattr(value, "dtype") and (array.dtype.kind in kinds or not array.size)
    if (element := first if loose else found) not in allowed:
        raise TypeError(
            f"initializer {name!r} is {found}, and the op takes {' or '.join(allowed)} there; "
            "convert it with .astype()"
        )
    types[slot] = element
    try:
        with np.errstate(over="raise"):
            return numpy_helper.from_array(np.asarray(value, DTYPES[element]), name)
    except (ArithmeticError, NotImplementedError) as error:
        raise ValueError(f"initializer {name!r} does not fit {element}: {error}") from None


def _attribute(key: str, value: Any) -> AttributeProto:
    try:
        if not isinstance(value, list | tuple):
            return helper.make_attribute(key, _plain(value))
        items = [_plain(item) for item in value]
        return helper.make_attribute(key, items, attr_type=None if items else AttributeProto.INTS)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise TypeError(
            f"attribute {key!r} must be a number, a string, an array or a list of one of those, "
            f"got {value!r}"
        ) from error


def _plain(value: Any) -> Any | TensorProto:
    if isinstance(value, np.ndarray):
        return numpy_helper.from_array(value.astype(value.dtype.newbyteorder("="), copy=False))
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float | str | bytes):
        raise TypeError(type(value).__name__)
    return int(value) if isinstance(value, bool) else value
